class SecurityError(Exception):
    """A file of keys or settings cannot be used, or a port would be left open."""
