"""Turns a refusal that came over gRPC back into the router's error, so that a row gets what HTTP would give it."""

import re

from google.protobuf.message import Message

from ropeway.router import errors
from ropeway.router.api.http.failures import Refusal


def as_the_router_raised(message: str, request: Message | type[Message]) -> errors.InvalidRequest:
    """A gRPC status has only the message, which starts with the path of the request's field at fault if one is."""
    code = errors.CONTEXT_LENGTH_EXCEEDED if "maximum context length" in message else None
    field, _, problem = message.partition(" ")
    if re.split(r"[.\[]", field)[0] in request.DESCRIPTOR.fields_by_name:
        return errors.InvalidRequest(problem, field=field, code=code)
    return Refusal(message, code=code)
