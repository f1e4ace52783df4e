"""Decides which weights are quantized, and rounds them."""
