"""Schedules the work of a vision tower, and the chunks of the prompts that wait for it."""
