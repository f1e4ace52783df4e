"""Quantized weights: reading their forms, lowering them, and making them from float ones."""
