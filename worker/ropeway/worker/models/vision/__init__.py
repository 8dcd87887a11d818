"""Vision towers, which turn an image's pixels into embeddings for a decoder."""
