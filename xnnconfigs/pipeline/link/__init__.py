"""Joins the instructions of lowered regions into methods, with jumps between them."""
