"""Saved runs: reading them back, and setting them side by side."""
