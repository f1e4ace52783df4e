"""Speculative decoding: each drafter guesses the next tokens, and one run checks them all."""
