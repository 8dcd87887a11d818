"""The ways a call can fail, and which of them a gRPC status means."""

import math
import re

import grpc


class RopewayError(Exception):
    """A call failed, after any retries that could help."""


class InvalidRequest(RopewayError):
    """It can never run. The message names the field."""


class AccessDenied(RopewayError):
    """The API key is missing or unknown, or belongs to another tenant."""


class Overloaded(RopewayError):
    """The queue is full, or the tenant is over a quota."""

    retry_after: float | None = None
    """The seconds that the server asked for, if it did. Infinite if it asked not to be tried again."""


class Unavailable(RopewayError):
    """No router could start the call, or go on with it."""


class DeadlineExceeded(RopewayError):
    """The call outlasted its `timeout`."""


class ServerError(RopewayError):
    """A fault of the server, or an answer that breaks the protocol."""


class InvalidAnswer(RopewayError):
    """An answer is no instance of the type that was asked for, as when `max_tokens` has cut it short."""


def from_status(error: grpc.RpcError, target: str) -> RopewayError:
    code, details, codes = error.code(), error.details() or "", grpc.StatusCode
    if code in (codes.INVALID_ARGUMENT, codes.NOT_FOUND):
        return InvalidRequest(details)
    if code in (codes.UNAUTHENTICATED, codes.PERMISSION_DENIED):
        return AccessDenied(details)
    if code == codes.DEADLINE_EXCEEDED:
        return DeadlineExceeded(f"{target} did not finish in time")
    if code == codes.RESOURCE_EXHAUSTED:
        return _exhausted(error, details)
    # A proxy that loses its router resets the stream, which gRPC reports under one of these.
    reset = code in (codes.CANCELLED, codes.UNKNOWN) or (code == codes.INTERNAL and "RST_STREAM" in details)
    if code == codes.UNAVAILABLE or reset:
        cause = re.sub(r"^.*last error: (\w+: )?(ipv[46]:\S+ )?", "", details)
        return Unavailable(f"{target} is unavailable: {cause or code.name}")
    return ServerError(f"{target} gave {code.name}: {details}")


def _exhausted(error: grpc.RpcError, details: str) -> RopewayError:
    if "message larger than max" in details:  # gRPC's own refusal, which no wait will change.
        return InvalidRequest(f"the request is too large: {details}")
    overloaded = Overloaded(details)
    for name, value in tuple(error.trailing_metadata() or ()):  # type: ignore[misc]
        if name == "grpc-retry-pushback-ms":  # type: ignore[has-type]
            overloaded.retry_after = float(value) / 1000 if str(value).isdecimal() else math.inf  # type: ignore[has-type]
    return overloaded
