"""Attention: its forms, its masks, its caches, and the two ops that all of them become."""
