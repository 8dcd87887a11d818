"""Runs the plans of a model that embeds or scores."""
