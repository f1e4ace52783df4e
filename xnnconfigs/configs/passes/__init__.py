"""Rewrites that simplify a graph, whatever model it is from."""
