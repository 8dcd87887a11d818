"""Starts the other ranks of a tensor-parallel worker, and keeps them in step with rank 0."""
