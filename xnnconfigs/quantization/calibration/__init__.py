"""Runs the samples through the model, and gathers statistics of its activations."""
