"""Measures what quantizing has lost."""
