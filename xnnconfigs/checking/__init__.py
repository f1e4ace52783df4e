"""Runs a finished file, and compares it with eager PyTorch."""
