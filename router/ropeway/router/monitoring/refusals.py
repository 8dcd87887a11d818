"""Tells the log why a request failed, without the words of its caller."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ropeway.router.errors import InvalidRequest, RequestError

_log = logging.getLogger("ropeway.usage.refusals")
_MAX_CHARACTERS = 300
_CAUSE_OR_VALUE = r": | [\[{]"


def cause_of(error: RequestError) -> str:
    """Return an error's message, less whatever may repeat a part of the request.

    Only an `InvalidRequest` does that: in double quotes, as a JSON value, or after a colon, where the words of a
    template or a library go.
    """
    message = str(error)
    if isinstance(error, InvalidRequest):
        if re.search(_CAUSE_OR_VALUE, message) or message.count('"') % 2:
            message = re.split(f'{_CAUSE_OR_VALUE}|"', message, maxsplit=1)[0] + " …"
        else:
            message = re.sub('(?s)".*"', '"…"', message)
    return message[:_MAX_CHARACTERS]


def log_refusal(method: str, request_id: str, error: RequestError) -> None:
    """Log the failure of a request that has no usage record."""
    fields = {"request_id": request_id, "method": method[:100], "outcome": error.reason, "error": cause_of(error)}
    _log.info("Request refused", extra={"fields": fields})


@contextmanager
def logging_refusals(method: str, request_id: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        log_refusal(method, request_id, error)
        raise
