"""The ways a request can fail. A message goes to the caller, so it says what to change and nothing else."""


class RequestError(Exception):
    pass


class InvalidRequest(RequestError):
    """It can never run."""


class Overloaded(RequestError):
    """It may run later."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unavailable(RequestError):
    """It may run elsewhere."""


class InternalError(RequestError):
    """A fault of ours."""


class StartupError(Exception):
    """The router cannot serve this model with these settings."""
