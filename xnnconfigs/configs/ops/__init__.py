"""The lowerings, one file for each family of ops."""
