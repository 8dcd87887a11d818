"""Looks for leaks and broken streams, under a long load with cancels and killed workers."""
