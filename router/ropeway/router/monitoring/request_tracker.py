"""Authenticates each call and, however it ends, records its metrics, its usage and its spans."""

import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ropeway.protos import inference_pb2 as api
from ropeway.router.auth.access import Access
from ropeway.router.auth.callers import Headers
from ropeway.router.errors import InternalError, RequestError
from ropeway.router.monitoring.call_metrics import CallMetrics
from ropeway.router.monitoring.refusals import cause_of
from ropeway.router.requests.call import Call
from ropeway.telemetry.traces import Traces, nanoseconds

_log = logging.getLogger(__name__)
_usage_log = logging.getLogger("ropeway.usage")
_FINISHES = {
    api.FINISH_REASON_EOS: "eos",
    api.FINISH_REASON_STOP: "stop",
    api.FINISH_REASON_LENGTH: "length",
    api.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_NO_FAULT = {*_FINISHES.values(), "complete", "cancelled"}  # Any other outcome marks the span as failed.
_DEADLINE_SLACK_SECONDS = 0.05  # A caller cancels at its deadline by its own count, which started before ours.


class RequestTracker:
    def __init__(self, access: Access, traces: Traces | None, models: Sequence[str] = ()) -> None:
        """`models` has each model's first name. Calls that end before their model is known count under no name."""
        self._only_model = models[0] if len(models) == 1 else ""  # With one model, every call is that model's.
        self.metrics = {name: CallMetrics(access.is_listed) for name in (*models, self._only_model)}
        self._access = access
        self._traces = traces

    @contextmanager
    def call(
        self,
        method: str,
        headers: Headers,
        seconds_left: float | None = None,
        request_id: str = "",
        certified: bool = True,
    ) -> Iterator[Call]:
        """Authenticate the caller, and track its call for the length of the block.

        The only errors that leave the block are `RequestError`s that the caller may see. A call that ends with no
        error and no finish counts as cancelled.
        """
        deadline = None if seconds_left is None else time.monotonic() + seconds_left
        call = Call(method, deadline, request_id or secrets.token_hex(16), model=self._only_model)
        if self._traces:
            carried = {name: str(value) for name, value in headers if name in ("traceparent", "tracestate")}
            call.span = self._traces.continue_from(carried, method, call.arrived, server=True)
        try:
            with hiding_faults(call.id):
                call.tenant = self._access.tenant_of(headers, certified)
                yield call
        except RequestError as error:
            call.refused = not call.started and not isinstance(error, InternalError)
            call.outcome = "worker_lost" if call.started and error.reason == "no_worker" else error.reason
            call.error = cause_of(error)
            raise
        finally:
            self._close(call, time.monotonic())

    def traceparent(self, call: Call) -> str:
        """Return the trace context to send to the worker, or an empty string if the call is not sampled."""
        return self._traces.traceparent(call.span) if self._traces and call.span.is_recording() else ""

    def sending(self, call: Call, response: api.GenerateResponse) -> None:
        """Count a response before it is written: a caller may leave on its last one before the write returns."""
        if tokens := len(response.token_ids):
            now = time.monotonic()
            self.metrics[call.model].sending(call, tokens, now)
            call.first_sent = call.first_sent or now
            call.last_sent = now
            call.output_tokens += tokens
        if response.HasField("finish"):
            call.outcome = _FINISHES[response.finish.reason]

    def _close(self, call: Call, now: float) -> None:
        late = call.deadline is not None and now > call.deadline - _DEADLINE_SLACK_SECONDS
        if not call.outcome:
            call.outcome = "deadline" if late else "cancelled"
            call.refused = late and not call.started
        self.metrics[call.model].ended(call, now)
        fields = _usage_record(call, now)
        if self._traces and call.span.is_recording():
            _end_spans(self._traces, call, fields, now)
            fields["trace_id"] = f"{call.span.get_span_context().trace_id:032x}"
        _usage_log.info("Request ended", extra={"fields": fields})


@contextmanager
def hiding_faults(request_id: str) -> Iterator[None]:
    """Log the cause of any internal error in the block, and give the caller only the id to find it by."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RequestError) and not isinstance(error, InternalError):
            raise
        _log.exception("Request %s failed", request_id, extra={"fields": {"request_id": request_id}})
        raise InternalError(f"request {request_id} failed: see the server's log") from None


def drop_tracebacks(error: BaseException) -> None:
    """Free the frames that an error and its causes passed through, once it is known that none will be logged.

    They hold the request, and often the error itself. That cycle would keep megabytes until a garbage collection.
    """
    cause: BaseException | None = error
    while cause is not None:
        cause.__traceback__ = None
        cause = cause.__context__


def _usage_record(call: Call, now: float) -> dict[str, Any]:
    times = {"queue_seconds": call.started, "first_token_seconds": call.first_sent, "seconds": now}
    images = call.stream.request.image_tokens if call.stream else ()
    return {
        "request_id": call.id,
        "tenant": call.tenant,
        "method": call.method,
        **({"model": call.model} if call.model else {}),
        **({"adapter": call.stream.request.adapter} if call.stream and call.stream.request.adapter else {}),
        "outcome": call.outcome,
        **({"error": call.error} if call.error else {}),
        **({"inputs": call.parts.inputs} if call.parts else {}),
        **({"images": len(images), "image_tokens": sum(images)} if images else {}),
        "prompt_tokens": call.prompt_tokens,
        "cached_tokens": call.cached_tokens,
        "resumed_tokens": call.resumed_tokens,
        "output_tokens": call.output_tokens,
        "preemptions": call.stream.preemptions if call.stream else 0,
        "migrations": len(call.moves),
        **{name: round(at - call.arrived, 4) for name, at in times.items() if at},
    }


def _end_spans(traces: Traces, call: Call, fields: dict[str, Any], now: float) -> None:
    span = call.span
    span.set_attributes({f"ropeway.{name}": value for name, value in fields.items() if not name.endswith("seconds")})
    if call.stream or call.parts:
        traces.child(span, "queue", call.arrived).end(nanoseconds(call.started or now))
        for at, worker in call.moves:
            span.add_event("migration", {"ropeway.from_worker": worker}, nanoseconds(at))
    if call.outcome not in _NO_FAULT:
        traces.fail(span, call.outcome)
    span.end(nanoseconds(now))
