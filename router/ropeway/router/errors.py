"""The ways a request can fail. A message goes to the caller, so it says what to change and nothing else."""


class RequestError(Exception):
    """Its `reason` is a label of the metrics, and the outcome in the log."""

    reason = "internal"

    def __init__(self, message: str, *, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or self.reason


class InvalidRequest(RequestError):
    """It can never run."""

    reason = "invalid"


class Unauthenticated(RequestError):
    """The caller is not known."""

    reason = "unauthenticated"


class Forbidden(RequestError):
    """The caller is known, and claims to be another."""

    reason = "forbidden"


class Overloaded(RequestError):
    """It may run later."""

    reason = "queue_full"

    def __init__(self, message: str, retry_after: float = 1.0, *, reason: str | None = None) -> None:
        super().__init__(message, reason=reason)
        self.retry_after = retry_after


class Unavailable(RequestError):
    """It may run elsewhere."""

    reason = "no_worker"


class InternalError(RequestError):
    """A fault of ours."""
