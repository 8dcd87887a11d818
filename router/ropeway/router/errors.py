"""The ways a request can fail. A message goes to the caller, so it says what to change and nothing else."""

from collections.abc import Sequence

# The codes of an InvalidRequest. They are public: the HTTP front end sends them in its error bodies.
INVALID_VALUE = "invalid_value"
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


class RequestError(Exception):
    """A request failed. Its `reason` is a label of the metrics, and the outcome in the usage log."""

    reason = "internal"

    def __init__(self, message: str, *, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or self.reason


class InvalidRequest(RequestError):
    """The request can never run as it is.

    If one field is at fault, `field` is its path in the gRPC request, such as `stopping.stop[2]`, and the message is
    that path followed by `problem`. The two are kept apart so that the HTTP front end can use its own name for the
    field. Text from the request goes only in double quotes or after a colon, where the log leaves it out.

    `code` tells a program what is wrong with the field; it is `INVALID_VALUE` unless another is given.
    """

    reason = "invalid"

    def __init__(
        self, problem: str, *, field: str | None = None, code: str | None = None, reason: str | None = None
    ) -> None:
        super().__init__(f"{field} {problem}" if field else problem, reason=reason)
        self.problem = problem
        self.field = field
        self.code = code or (INVALID_VALUE if field else None)


class UnknownAdapter(InvalidRequest):
    """No worker has an adapter of that name, or the tenant may not use it. The caller is not told which."""


class UnknownModel(InvalidRequest):
    """The request's `model` names nothing that is served, or nothing that the tenant may use."""

    def __init__(self, name: str, served: Sequence[str], has_adapters: bool) -> None:
        problem = f'is "{name[:60]}", which is not served; {names_to_ask_for(served, has_adapters)}'
        super().__init__(problem, field="model", code="model_not_found")


def names_to_ask_for(served: Sequence[str], has_adapters: bool) -> str:
    if not served:
        return "this tenant may use no model"
    return f"the names are {', '.join(served)}" + (", and the adapters that /v1/models lists" if has_adapters else "")


class Unauthenticated(RequestError):
    """The caller is not known."""

    reason = "unauthenticated"


class Forbidden(RequestError):
    """The caller is known, and claims to be another."""

    reason = "forbidden"


class Overloaded(RequestError):
    """There is no room for the request now, but it may run after `retry_after` seconds."""

    reason = "queue_full"

    def __init__(self, message: str, retry_after: float = 1.0, *, reason: str | None = None) -> None:
        super().__init__(message, reason=reason)
        self.retry_after = retry_after


class Unavailable(RequestError):
    """This router cannot run the request, but another may."""

    reason = "no_worker"


class InternalError(RequestError):
    """The server itself is at fault."""
