"""Reads a JSON Schema into the shapes that its values may have, in time that is linear in its size."""
