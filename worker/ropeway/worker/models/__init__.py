"""Checkpoints, and the forward pass of each model family."""
