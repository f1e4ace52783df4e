"""Chooses the calls with which a file is checked."""
