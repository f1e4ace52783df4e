"""Cuts a method with branches and loops into straight-line regions."""
