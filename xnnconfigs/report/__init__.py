"""What was delegated, what was not, why, and at what cost."""
