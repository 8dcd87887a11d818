"""Turns the router's errors into error responses, with the HTTP parameters' names for the fields."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from aiohttp import web

from ropeway.router import errors
from ropeway.router.text.overflow import overflow

BODY_TOO_LARGE = "body_too_large"
MAX_QUOTED = 60  # How many characters of a caller's own text an error repeats.


class _Kind(NamedTuple):
    status: int
    type: str
    code: str | None


_KINDS: dict[type[errors.RequestError], _Kind] = {
    errors.UnknownAdapter: _Kind(404, "invalid_request_error", "model_not_found"),
    errors.UnknownModel: _Kind(404, "invalid_request_error", "model_not_found"),
    errors.InvalidRequest: _Kind(400, "invalid_request_error", None),
    errors.Unauthenticated: _Kind(401, "authentication_error", "invalid_api_key"),
    errors.Forbidden: _Kind(403, "permission_error", None),
    errors.Overloaded: _Kind(429, "rate_limit_error", "rate_limit_exceeded"),
    errors.Unavailable: _Kind(503, "server_error", "service_unavailable"),
    errors.InternalError: _Kind(500, "server_error", "internal_error"),
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_GROUPS = "chat", "sampling", "stopping"  # The fields of these messages are parameters in their own right.


class Refusal(errors.InvalidRequest):
    """An invalid request, described in the HTTP API's own words. `param` is the parameter at fault, if one is."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message, code=code)
        self.param = param
        self.status = status


class TooLong(Refusal):
    """A prompt is over one of the front end's own limits on size. To its caller, that is an overflow of the context."""

    def __init__(self, message: str, param: str, code: str = errors.CONTEXT_LENGTH_EXCEEDED) -> None:
        super().__init__(message, param, code)

    def as_overflow(self, context_tokens: int) -> Refusal:
        return Refusal(str(overflow(self.problem, None, context_tokens)), self.param, self.code)


def missing(param: str) -> Refusal:
    return Refusal(f"{param} is required", param, "missing_required_parameter")


@contextmanager
def renaming(parameters: Mapping[str, str]) -> Iterator[None]:
    """Restate an error about a gRPC field as one about the HTTP parameter that set the field.

    `parameters` gives the name for a field, or for the start of its path. Any other field loses the name of the
    message that holds it. So an error about `stopping.stop[2]` becomes one about the parameter `stop`, and its message
    starts with `stop[2]`.
    """
    try:
        yield
    except errors.InvalidRequest as error:
        if error.field is None:
            raise
        name, rest = _renamed(error.field, parameters)
        param = name if rest.startswith("[") else name + rest
        raise Refusal(f"{name}{rest} {error.problem}", param, error.code) from None


def _renamed(field: str, parameters: Mapping[str, str]) -> tuple[str, str]:
    """Return the parameter for the longest start of a field's path that has one, and the rest of the path."""
    ends = [match.start() for match in re.finditer(r"[.\[]|$", field)]
    if len(ends) > 1 and field[: ends[0]] in _GROUPS:
        del ends[0]
    for end in reversed(ends):
        if field[:end] in parameters:
            return parameters[field[:end]], field[end:]
    return field[: ends[0]].rpartition(".")[2], field[ends[0] :]


def openai_error(error: errors.RequestError) -> dict[str, Any]:
    kind = _kind_of(error)
    body = {"message": str(error), "type": kind.type, "param": None, "code": kind.code}
    if isinstance(error, errors.InvalidRequest):
        body["code"] = error.code
        body["param"] = error.param if isinstance(error, Refusal) else error.field
    return {"error": body}


def anthropic_error(error: errors.RequestError, request_id: str) -> dict[str, Any]:
    message = str(error)
    if isinstance(error, errors.InvalidRequest) and error.code in (errors.CONTEXT_LENGTH_EXCEEDED, BODY_TOO_LARGE):
        # This form has no code, so agents look for these words at the start.
        message = "prompt is too long: " + message.replace(" The prompt is too long.", "")
    cause: dict[str, Any] = {"type": _ANTHROPIC_TYPES.get(status_of(error), "invalid_request_error")}
    if isinstance(error, Refusal) and error.param == "thread":
        # Anthropic's tool runner asks for stored state by default. On this code, it sends the whole history instead.
        cause["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": cause | {"message": message}, "request_id": request_id}


def error_response(error: errors.RequestError, body: dict[str, Any]) -> web.Response:
    status = status_of(error)
    response = web.Response(status=status, body=json.dumps(body).encode(), content_type="application/json")
    if isinstance(error, errors.Overloaded):
        response.headers["Retry-After"] = str(math.ceil(error.retry_after))
        response.headers["retry-after-ms"] = str(math.ceil(1000 * error.retry_after))
    elif isinstance(error, errors.Unauthenticated):
        response.headers["WWW-Authenticate"] = "Bearer"
    elif status in (408, 503):
        response.force_close()  # A retry then makes a new connection, which may reach another router.
    return response


def status_of(error: errors.RequestError) -> int:
    return error.status if isinstance(error, Refusal) else _kind_of(error).status


def _kind_of(error: errors.RequestError) -> _Kind:
    return next(kind for base, kind in _KINDS.items() if isinstance(error, base))
