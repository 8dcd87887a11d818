"""What both clients are made from: their targets, credentials and defaults."""

import re
import reprlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import grpc

from ropeway.client._errors import InvalidRequest, RopewayError, from_status
from ropeway.client._policy import Answer, Attempts
from ropeway.client._requests import PRIORITIES, CallOptions, Options, Priority, Prompt, check_names, generate_request
from ropeway.protos.caller_tls import File, read_caller_tls

Channel = TypeVar("Channel")
Metadata: TypeAlias = tuple[tuple[str, str], ...]

CHANNEL_OPTIONS = {
    # A router that freezes closes nothing, so only an unanswered ping shows it.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,  # Or pings would stop while a request waits in the queue.
    "grpc.min_reconnect_backoff_ms": 10_000,  # Despite its name, the time that connecting may take.
    # Calls fail at once while gRPC waits to reconnect, which by default can be for two minutes.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.max_receive_message_length": 64 << 20,
}
_TARGET = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\]):(\d{1,5})", re.ASCII)
_LOOPBACK = re.compile(r"(?:(?:.+\.)?localhost\.?|127(?:\.\d+){3}|0\.0\.0\.0|\[::1?\]):\d+", re.IGNORECASE)


class BaseClient(Generic[Channel]):
    def __init__(
        self,
        target: str | Sequence[str] = "127.0.0.1:50051",
        *,
        model: str | None = None,
        api_key: str | None = None,
        tenant: str | None = None,
        priority: Priority | None = None,
        timeout: float | None = None,
        retries: int = 5,
        headers: Mapping[str, str] | None = None,
        tls: bool = False,
        ca_cert: File | None = None,
        client_cert: File | None = None,
        client_key: File | None = None,
    ) -> None:
        """Connects at the first call. `target` is HOST:PORT, or several routers of one fleet.

        `model` chooses among a server's models, for calls that name none. `timeout` is the seconds that a call may
        take, retries included. Any of the three PEM files turns `tls` on.
        """
        self._targets = _targets(target)
        if priority is not None and priority not in PRIORITIES:
            raise ValueError(f"priority is {priority!r}; it takes {', '.join(PRIORITIES)}")
        if retries < 0:
            raise ValueError(f"retries is {retries}; it takes 0 or more")
        self._model = model
        self._priority, self._timeout, self._retries = priority, _timeout(timeout), retries
        self._headers = _headers(headers, tenant, api_key)
        secure = tls or ca_cert or client_cert or client_key
        self._credentials = read_caller_tls(ca_cert, client_cert, client_key).for_grpc if secure else None
        self._channels: dict[str, Channel] = {}
        self._preferred, self._closed = self._targets[0], False

    def _begin(self, options: CallOptions, kind: Any = CallOptions) -> tuple[Attempts, Metadata]:
        check_names(options, kind)
        try:
            headers = self._headers | _headers(options.get("headers"), options.get("tenant"))
            timeout = _timeout(options.get("timeout")) or self._timeout
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
        first = self._targets.index(self._preferred)
        targets = self._targets[first:] + self._targets[:first]
        return Attempts(targets, self._retries, timeout, time.monotonic), tuple(headers.items())

    def _begin_answer(self, prompt: Prompt, options: Options) -> tuple[Answer, Attempts, Metadata]:
        attempts, metadata = self._begin(options, Options)
        request = generate_request(prompt, options, self._priority)
        self._name_model(request, options)
        return Answer(request, attempts), attempts, metadata

    def _name_model(self, request: Any, options: CallOptions) -> None:
        """Put the call's model, or else the client's, in a request that is about one."""
        model = options.get("model") or self._model
        if model and hasattr(request, "model"):
            try:
                request.model = model
            except (TypeError, ValueError):
                raise InvalidRequest(f"model cannot be {reprlib.repr(model)}") from None

    def _channel(self, target: str, library: Any) -> Channel:
        """`library` is grpc or grpc.aio."""
        self._check_open()
        if target not in self._channels:
            options = list(CHANNEL_OPTIONS.items())
            if _LOOPBACK.fullmatch(target):  # A proxy's loopback is not this machine's.
                options.append(("grpc.enable_http_proxy", 0))
            if self._credentials:
                self._channels.setdefault(target, library.secure_channel(target, self._credentials, options))
            else:
                self._channels.setdefault(target, library.insecure_channel(target, options))
        return self._channels[target]

    def _pause_after(self, error: grpc.RpcError | RopewayError, attempts: Attempts) -> float:
        self._check_open()
        return attempts.pause_after(error if isinstance(error, RopewayError) else from_status(error, attempts.target))

    def _check_open(self) -> None:
        if self._closed:
            raise RopewayError("the client is closed") from None


def _targets(target: str | Sequence[str]) -> list[str]:
    targets = list(dict.fromkeys([target] if isinstance(target, str) else target))
    if not targets:
        raise ValueError("there is no target")
    for each in targets:
        if not ((match := _TARGET.fullmatch(each)) and 0 < int(match[1]) < 2**16):
            raise ValueError(f"the target {each!r} is not of the form HOST:PORT")
    return targets


def _timeout(seconds: float | None) -> float | None:
    if seconds is not None and not seconds > 0:
        raise ValueError(f"timeout is {seconds}; it takes seconds above 0")
    return seconds


def _headers(extra: Mapping[str, str] | None, tenant: str | None, api_key: str | None = None) -> dict[str, str]:
    headers = {name.lower(): value for name, value in (extra or {}).items()}
    if tenant:
        headers["x-tenant"] = tenant
    if api_key:
        headers["authorization"] = f"Bearer {api_key.strip()}"
    for name, value in headers.items():
        if not re.fullmatch(r"(?!grpc-)[a-z0-9_.-]+(?<!-bin)", name):
            raise ValueError(f"{name!r} cannot be the name of a header")
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            what = {"x-tenant": "the tenant", "authorization": "the API key"}.get(name, f"the header {name}")
            raise ValueError(f"{what} must be printable ASCII")
    return headers
