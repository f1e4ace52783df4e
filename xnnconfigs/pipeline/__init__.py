"""From exported programs to a checked file. `run.lowered` is the one way through."""
