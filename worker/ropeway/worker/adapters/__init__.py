"""Finds, reads and follows the LoRA adapters that a worker serves."""
