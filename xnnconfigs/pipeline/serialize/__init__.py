"""Turns each delegate's nodes into the flatbuffer that the stock runtime loads."""
