"""Decides which blocks are saved to the host and the disk, and which are loaded from them."""
