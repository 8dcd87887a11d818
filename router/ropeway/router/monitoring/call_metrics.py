"""Counts requests and tokens, by tenant and by outcome, and measures callers' latencies."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ropeway.router.requests.call import Call
from ropeway.telemetry.metrics import COUNTS, SECONDS, Histogram, Page

# Callers can make up tenants, so only this many that the operator did not list get a label of their own.
MAX_UNLISTED_TENANTS = 100
OTHER_TENANTS = "…"  # The label of the rest. It cannot be a tenant's name, since those are ASCII.
_FINISHES = "eos stop length tool_calls complete cancelled deadline slow_reader too_large worker_lost shutdown internal"
_REFUSALS = "invalid unauthenticated forbidden quota queue_full queue_timeout deadline no_worker quarantined shutdown"
_ENDED = "Requests that have ended, in any way."
_FINISHED = "Requests that ended, other than by refusal."
_REFUSED = "Requests turned down before they started."


@dataclass(slots=True)
class _Usage:
    """One tenant's totals. The last four count tokens."""

    requests: int = 0
    refusals: int = 0
    prompt: int = 0
    cached: int = 0
    resumed: int = 0
    output: int = 0


class CallMetrics:
    def __init__(self, is_listed: Callable[[str], bool]) -> None:
        self._is_listed = is_listed
        self._unlisted_tenants = 0
        self._usage: dict[str, _Usage] = {}
        # Every outcome starts at zero, so that its series exists before it first happens.
        self._finishes = Counter(dict.fromkeys(_FINISHES.split(), 0))
        self._refusals = Counter(dict.fromkeys(_REFUSALS.split(), 0))
        self._first_token = Histogram(SECONDS)
        self._gap = Histogram(SECONDS)
        self._queue = Histogram(SECONDS)
        self._duration = Histogram(SECONDS)
        self._prompt = Histogram(COUNTS)
        self._output = Histogram(COUNTS)

    def sending(self, call: Call, tokens: int, now: float) -> None:
        """Count a response that is about to be sent. Its tokens share the gap since the last one equally."""
        if call.first_sent is None:
            self._count_prompt(call)
            self._first_token.observe(now - call.arrived)
            self._gap.observe(0.0, tokens - 1)
        else:
            self._gap.observe((now - call.last_sent) / tokens, tokens)
        self._usage_of(call.tenant).output += tokens

    def ended(self, call: Call, now: float) -> None:
        outcomes = self._refusals if call.refused else self._finishes
        outcomes[call.outcome] += 1
        if call.tenant:
            usage = self._usage_of(call.tenant)
            usage.requests += 1
            if call.refused:
                usage.refusals += 1
        if call.started:
            if call.first_sent is None:
                self._count_prompt(call)
            self._duration.observe(now - call.arrived)
            self._output.observe(call.output_tokens)

    def write(self, page: Page, **labels: str) -> None:
        for kind, name, text in (
            ("prompt", "prompt_tokens", "Prompt tokens of the requests that started."),
            ("cached", "cached_prompt_tokens", "Prompt tokens that were found in a prefix cache."),
            ("resumed", "resumed_tokens", "Tokens that callers brought back, to resume an answer."),
            ("output", "output_tokens", "Tokens sent to callers."),
        ):
            page.counter(name, text, sum(getattr(usage, kind) for usage in self._usage.values()), **labels)
            for tenant, usage in self._usage.items():
                tokens = getattr(usage, kind)
                page.counter("tenant_tokens", "Tokens by tenant.", tokens, tenant=tenant, kind=kind, **labels)
        self.write_outcomes(page, **labels)
        for name, text, histogram in (
            ("time_to_first_token_seconds", "From arrival to sending the first token.", self._first_token),
            ("inter_token_latency_seconds", "The gap before each later token.", self._gap),
            ("queue_time_seconds", "From arrival to the first iteration.", self._queue),
            ("request_duration_seconds", "From arrival to the end, if it started.", self._duration),
            ("request_prompt_tokens", "The length of a prompt.", self._prompt),
            ("request_output_tokens", "The length of an answer, as far as it was sent.", self._output),
        ):
            page.histogram(name, text, histogram, **labels)

    def write_outcomes(self, page: Page, **labels: str) -> None:
        for tenant, usage in self._usage.items():
            page.counter("tenant_requests", _ENDED, usage.requests, tenant=tenant, **labels)
            page.counter("tenant_refusals", "Requests that were refused.", usage.refusals, tenant=tenant, **labels)
        for reason, count in self._finishes.items():
            page.counter("requests_finished", _FINISHED, count, reason=reason, **labels)
        for reason, count in self._refusals.items():
            page.counter("requests_refused", _REFUSED, count, reason=reason, **labels)

    def _count_prompt(self, call: Call) -> None:
        usage = self._usage_of(call.tenant)
        usage.prompt += call.prompt_tokens
        usage.cached += call.cached_tokens
        usage.resumed += call.resumed_tokens
        self._prompt.observe(call.prompt_tokens)
        self._queue.observe((call.started or call.arrived) - call.arrived)

    def _usage_of(self, tenant: str) -> _Usage:
        if usage := self._usage.get(tenant):
            return usage
        if not self._is_listed(tenant):
            if self._unlisted_tenants < MAX_UNLISTED_TENANTS:
                self._unlisted_tenants += 1
            else:
                tenant = OTHER_TENANTS
        return self._usage.setdefault(tenant, _Usage())
