"""Internal: the error that routers and workers share."""


class StartupError(Exception):
    """A process cannot start with these files and settings. The message says what to change."""
