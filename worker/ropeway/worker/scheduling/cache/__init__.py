"""Tracks where each sequence's keys, values and recurrent state are."""
