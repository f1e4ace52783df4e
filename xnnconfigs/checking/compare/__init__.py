"""Compares each output of each call with eager PyTorch's."""
