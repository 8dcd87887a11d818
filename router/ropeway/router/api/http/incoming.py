"""What is known of an HTTP request before its body is read."""

import secrets
from dataclasses import dataclass
from typing import Self

from aiohttp import web

from ropeway.router.auth.callers import Headers, callers_request_id


@dataclass(frozen=True)
class Incoming:
    request: web.Request
    path: str  # With no slash at its end.
    headers: Headers
    certified: bool  # It came with a client certificate. The handshake would have failed on one that it cannot verify.
    id: str  # The caller's x-request-id, or else `answer_id`.
    answer_id: str  # Always our own, because clients merge messages that have the same id.
    speculate: bool  # False if it asks for no drafts. It does so in a header, which any other server would ignore.
    response_headers: dict[str, str]  # Those that any response to it has.

    @classmethod
    def of(cls, request: web.Request, origin_headers: dict[str, str]) -> Self:
        headers = [(name.lower(), value) for name, value in request.headers.items()]
        answer_id = secrets.token_hex(16)
        request_id = callers_request_id(headers) or answer_id
        return cls(
            request=request,
            path=request.path.rstrip("/"),
            headers=headers,
            certified=bool(request.get_extra_info("peercert")),
            id=request_id,
            answer_id=answer_id,
            speculate=request.headers.get("x-speculate", "").lower() != "false",
            # OpenAI's clients read the first, and Anthropic's the second.
            response_headers={"x-request-id": request_id, "request-id": request_id, **origin_headers},
        )
