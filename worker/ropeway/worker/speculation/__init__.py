"""Speculative decoding: guesses of a sequence's next tokens are checked in the iteration that samples the first."""
