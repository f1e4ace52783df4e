"""Exports the models that answer in one call."""
