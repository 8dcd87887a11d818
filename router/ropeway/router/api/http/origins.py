"""Decides which web pages a browser lets call the API (CORS)."""

import re
from collections.abc import Iterable

from aiohttp import web

from ropeway.router.errors import Forbidden

_EXPOSED = "x-request-id, request-id, Retry-After, retry-after-ms, x-ignored-fields, x-unenforced-keywords"
_PREFLIGHT_HEADERS = {"Access-Control-Allow-Methods": "GET, HEAD, POST", "Access-Control-Max-Age": "600"}


class Origins:
    """The origins of `--allow-origin`, among which `*` stands for all."""

    def __init__(self, allowed: Iterable[str]) -> None:
        self._allowed = {_as_browsers_spell(origin) for origin in allowed}

    def headers(self, request: web.Request) -> dict[str, str]:
        """Return the headers that let an allowed page read the response to this request."""
        if not self._allowed:
            return {}
        headers = {"Vary": "Origin"}
        if grant := self._grant(request):
            headers |= {"Access-Control-Allow-Origin": grant, "Access-Control-Expose-Headers": _EXPOSED}
        return headers

    def preflight(self, request: web.Request) -> web.Response:
        """Tell a browser whether its page may send a request. Any header is allowed, since SDKs add their own."""
        if not self._grant(request):
            raise Forbidden("this page's origin may not call the server: name it with --allow-origin")
        response = web.Response(headers=_PREFLIGHT_HEADERS)
        wanted = request.headers.get("Access-Control-Request-Headers", "")
        if wanted and wanted.isascii() and wanted.isprintable():
            response.headers["Access-Control-Allow-Headers"] = wanted
        return response

    def check_post(self, request: web.Request) -> None:
        """Refuse what any page can make a browser post unasked. JSON needs a preflight, so it has been allowed."""
        if "Origin" in request.headers and request.content_type != "application/json" and not self._grant(request):
            raise Forbidden("a request with an Origin header needs Content-Type: application/json, or --allow-origin")

    def _grant(self, request: web.Request) -> str | None:
        """Return the value of Access-Control-Allow-Origin, or None if the request's origin is not allowed."""
        origin = request.headers.get("Origin")
        if origin is None:
            return None
        if "*" in self._allowed:
            return "*"
        return origin if origin in self._allowed else None


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def _as_browsers_spell(origin: str) -> str:
    """A browser sends an origin in lower case, with no slash at its end and no default port."""
    origin = origin.lower().removesuffix("/")
    return origin.rpartition(":")[0] if re.fullmatch(r"http://.+:80|https://.+:443", origin) else origin
