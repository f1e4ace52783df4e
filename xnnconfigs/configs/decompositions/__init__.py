"""Rewrites that turn an op into others that XNNPACK or the runtime has."""
