"""Turns plans into tensors and runs them."""
