"""Rewrites for sizes that are dynamic, or that depend on the data (unbacked sizes)."""
