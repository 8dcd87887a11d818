"""Writes the terminals that match strings and numbers, however a model spells them."""
