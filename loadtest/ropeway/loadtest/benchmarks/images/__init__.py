"""Asks about the same images with ropeway over HTTP and with transformers, in turn."""
