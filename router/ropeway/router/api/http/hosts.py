"""Refuses requests that were meant for another site's name.

A web page can point its own name at 127.0.0.1, and then call a server there as its own origin. Only the Host header
shows this DNS rebinding.
"""

import ipaddress
import re
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from ropeway.router.api.http.failures import error_response, openai_error
from ropeway.router.errors import Forbidden
from ropeway.router.monitoring.refusals import log_refusal
from ropeway.security.exposure import is_local

_HOST = re.compile(r"(?P<name>\[[^\]]+\]|[^:]+)(:\d*)?")


def host_check(listening_on: str, further_names: Collection[str]) -> list[Middleware]:
    """Return the middleware, if any, that answers only to loopback's names and to these.

    Beyond loopback, a server does not know its names unless it is given some. There it also answers to any address,
    as probes and scrapers use, since only a name can be rebound.
    """
    local = is_local(listening_on)
    allowed = {_name_of(each) for each in (listening_on, *further_names)} - {""}

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        name = _name_of(request.headers.get("Host", "localhost"))  # A request with no Host is no browser's.
        if name in allowed or _is_own(name, local):
            return await handler(request)
        error = Forbidden(f"the Host header, {name[:100]!a}, is not a name of loopback: add it with --allow-host")
        log_refusal(request.path, "", error)
        return error_response(error, openai_error(error))

    return [check] if local or further_names else []


def _name_of(host: str) -> str:
    """Return a host's name in lower case with no port, or an empty string if it is malformed."""
    match = _HOST.fullmatch(host)
    return match["name"].lower().strip("[]").removesuffix(".") if match else ""


def _is_own(name: str, local: bool) -> bool:
    """The name is not looked up, since an attacker's does resolve to loopback."""
    try:
        return ipaddress.ip_address(name).is_loopback or not local
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
