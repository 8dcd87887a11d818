"""Checkpoints, the families that they belong to, and the one forward pass that runs them all."""
