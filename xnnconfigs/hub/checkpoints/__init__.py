"""Reads a checkpoint's weights, adapters and tokenizer."""
