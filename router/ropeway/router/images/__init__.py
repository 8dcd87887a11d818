"""Turns the image files of a request into the pixels that a vision tower takes."""
