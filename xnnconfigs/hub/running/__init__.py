"""Runs an exported file."""
