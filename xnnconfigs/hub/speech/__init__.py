"""`transcribe`: from the samples of a sound to its tokens, in one call of the file."""
