"""Decides which requests a model's queue takes on, and which it sheds when too many wait."""

from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

from ropeway.fairness.queue import PRIORITIES, SchedulingInfo
from ropeway.fairness.ranking import Ranking
from ropeway.router.errors import Overloaded
from ropeway.router.scheduling.quotas import Quotas, TenantUsage

Item = TypeVar("Item", bound=Hashable)

# The time between starts is estimated from this many recent ones.
_MIN_STARTS = 8
_MAX_STARTS = 64


class _Tenant(Generic[Item]):
    """A tenant's live requests for this model. Its `usage` covers every model."""

    def __init__(self, usage: TenantUsage) -> None:
        self.usage = usage
        self.live = 0
        # For each priority class, the queued requests and their prompt tokens, oldest first.
        self.queued: list[dict[Item, int]] = [{} for _ in PRIORITIES]
        self.queued_requests = 0
        self.queued_tokens = 0

    @property
    def weight(self) -> float:
        return self.usage.limits.weight


class Admission(Generic[Item]):
    """Enforces the limits of one model's queue, and the `quotas` that all models share.

    A request is live from `enter` to `leave`. It is queued from `enqueue` to `dequeue`: for as long as it has no slot,
    whether it waits in the router or in a worker.
    """

    def __init__(self, quotas: Quotas, max_requests: int, max_tokens: int) -> None:
        self.live = 0
        self.quotas = quotas
        self.charge = quotas.charge
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._tenants: dict[str, _Tenant[Item]] = {}
        self._queued_requests = 0
        self._queued_tokens = 0
        # The least in each ranking is the tenant that has the most queued for its weight.
        self._by_requests: Ranking[_Tenant[Item]] = Ranking(lambda each: -each.queued_requests / each.weight)
        self._by_tokens: Ranking[_Tenant[Item]] = Ranking(lambda each: -each.queued_tokens / each.weight)
        self._start_times: deque[float] = deque(maxlen=_MAX_STARTS)  # Only those since the queue was last empty.

    def weights_changed(self) -> None:
        for tenant in self._tenants.values():
            self._rank(tenant)

    def enter(self, name: str, priority: int, now: float) -> SchedulingInfo:
        """Count a new request of this tenant as live, or refuse it if the model or the tenant is at a limit."""
        if self.live >= self.quotas.max_live_per_model:
            raise Overloaded(f"the router has {self.live} live requests for this model")
        scheduling = self.quotas.enter(name, priority, now)
        if name not in self._tenants:
            self._tenants[name] = _Tenant(self.quotas.usage_of(name))
        self._tenants[name].live += 1
        self.live += 1
        return scheduling

    def leave(self, scheduling: SchedulingInfo, now: float) -> None:
        tenant = self._tenants[scheduling.tenant]
        tenant.live -= 1
        self.live -= 1
        if not tenant.live:
            del self._tenants[scheduling.tenant]
        self.quotas.leave(scheduling, now)

    def check_wait(self, scheduling: SchedulingInfo, ahead: int, seconds_left: float | None) -> None:
        """Refuse a request that has to wait, before it is tokenized, if it is sure to be shed or to be too late."""
        tenant = self._tenants[scheduling.tenant]
        # If its tenant has a request of a lower class queued, that one would be shed in its place.
        has_lower_class = any(tenant.queued[: scheduling.priority])
        if not has_lower_class and (overflow := self._overflow(tenant, extra=1)):
            victim, error = overflow
            if victim is tenant:
                raise error
        if seconds_left is None:
            return
        wait = ahead * self._seconds_per_start()
        if wait > 2 * seconds_left:  # The wait is an estimate, so only twice the time left counts as certain.
            message = f"the wait is about {wait:.1f} s, but the deadline is in {seconds_left:.1f} s"
            raise Overloaded(message, retry_after=wait - seconds_left, reason="deadline")

    def max_queued_tokens(self, name: str) -> int:
        """Return the most tokens that a tenant with a live request may have queued."""
        quota = self._tenants[name].usage.limits.max_queued_tokens
        return self._max_tokens if quota is None else min(quota, self._max_tokens)

    def enqueue(self, scheduling: SchedulingInfo, item: Item, tokens: int) -> list[tuple[Item, Overloaded]]:
        """Count a request as queued. Return those that are shed to keep within the limits, perhaps this one."""
        tenant = self._tenants[scheduling.tenant]
        quota = tenant.usage.limits.max_queued_tokens
        limit = self.max_queued_tokens(scheduling.tenant)
        if tokens > limit:
            message = f"no slot is free, and a prompt of {tokens} tokens is over max-queued-tokens, {limit}"
            return [(item, Overloaded(message, reason="quota" if limit == quota else "queue_full"))]
        tenant.queued[scheduling.priority][item] = tokens
        self._add_queued(tenant, 1, tokens)
        shed = []
        while overflow := self._overflow(tenant):
            victim, error = overflow
            lowest_class = next(requests for requests in victim.queued if requests)
            newest, freed_tokens = lowest_class.popitem()
            self._add_queued(victim, -1, -freed_tokens)
            shed.append((newest, error))
        return shed

    def dequeue(self, scheduling: SchedulingInfo, item: Item, started_at: float | None = None) -> None:
        """Stop counting a request as queued, if it was. `started_at` is given if it left the queue for a slot."""
        tenant = self._tenants[scheduling.tenant]
        tokens = tenant.queued[scheduling.priority].pop(item, None)
        if tokens is None:
            return
        if started_at is not None:
            self._start_times.append(started_at)
        self._add_queued(tenant, -1, -tokens)

    def _add_queued(self, tenant: _Tenant[Item], requests: int, tokens: int) -> None:
        tenant.queued_requests += requests
        tenant.queued_tokens += tokens
        self._queued_requests += requests
        self._queued_tokens += tokens
        self.quotas.add_queued(tenant.usage, requests, tokens)
        self._rank(tenant)
        if not self._queued_requests:
            self._start_times.clear()

    def _rank(self, tenant: _Tenant[Item]) -> None:
        for ranking in self._by_requests, self._by_tokens:
            if tenant.queued_requests:
                ranking.add(tenant)
            else:
                ranking.discard(tenant)

    def _overflow(self, tenant: _Tenant[Item], extra: int = 0) -> tuple[_Tenant[Item], Overloaded] | None:
        """If a limit is broken with `extra` more requests from `tenant`, return who must shed a request, and why.

        For a limit of the whole queue, that is whoever has the most queued for its weight. In a tie it is `tenant`.
        """
        requests = tenant.queued_requests + extra
        # A tenant that has nothing in this queue has nothing to shed.
        if requests and (quota := tenant.usage.broken_queue_quota(extra)):
            return tenant, self._full(quota, "quota")
        if self._queued_requests + extra > self._max_requests:
            largest = self._by_requests.least() if self._queued_requests else tenant
            victim = largest if largest.queued_requests / largest.weight > requests / tenant.weight else tenant
            return victim, self._full(f"--max-queued-requests is {self._max_requests}", "queue_full")
        if self._queued_tokens > self._max_tokens:
            victim = max(tenant, self._by_tokens.least(), key=lambda each: each.queued_tokens / each.weight)
            return victim, self._full(f"--max-queued-tokens is {self._max_tokens}", "queue_full")
        return None

    def _full(self, limit: str, reason: str) -> Overloaded:
        """Build the error for a shed request. It asks the caller to wait until a tenth of the queue has started."""
        retry_after = 1.0
        if self._start_times:
            seconds = self._seconds_per_start() * self._queued_requests / 10
            retry_after = min(max(seconds, 0.1), 30)
        return Overloaded(f"the queue is full: {limit}", retry_after, reason=reason)

    def _seconds_per_start(self) -> float:
        """Return the mean time between the starts of queued requests, or 0 until enough have been seen."""
        times = self._start_times
        if len(times) < _MIN_STARTS:
            return 0.0
        return (times[-1] - times[0]) / (len(times) - 1)
