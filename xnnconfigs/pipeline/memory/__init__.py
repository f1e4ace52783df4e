"""Plans memory so that caches are written in place, and read without a copy."""
