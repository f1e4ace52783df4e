"""Reads a finished .pte, and runs it as a phone does: here, or on an emulated Arm."""
