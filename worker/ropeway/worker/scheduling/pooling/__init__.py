"""Schedules the inputs of a model that embeds or scores."""
