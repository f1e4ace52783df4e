"""Estimates what each layer loses, and chooses its format under a size budget."""
