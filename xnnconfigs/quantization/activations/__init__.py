"""Decides which activations have fixed 8-bit ranges, and which are float16."""
