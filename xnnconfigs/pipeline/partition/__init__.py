"""Decides which config takes each node, or why none does, and groups the taken into delegates."""
