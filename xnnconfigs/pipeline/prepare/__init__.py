"""Runs the rewrites on a copy of the ATen program."""
