"""Measures speculative decoding on real text, against the same server without it and against llama.cpp."""
