"""Attention over a KV cache, and the writes to that cache."""
