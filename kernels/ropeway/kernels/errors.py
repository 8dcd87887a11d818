"""Apart from the interface, so that a configuration can be read and refused without importing torch."""


class UnsupportedError(Exception):
    """The model, device or setting cannot be served. The message names the cause."""
