"""The command line, and what only it and `verify` need."""
