"""Decides which requests a router takes on, and which it sheds when too many wait."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Generic, TypeVar

from ropeway.fairness.queue import PRIORITIES, SchedulingInfo
from ropeway.fairness.ranking import Ranking
from ropeway.router.auth.tenants import TenantLimits, Tenants
from ropeway.router.errors import Overloaded
from ropeway.router.scheduling.shared_usage import SharedUsage, Usage

Item = TypeVar("Item", bound=Hashable)

MAX_LIVE_REQUESTS = 65_536
MAX_IDLE_TENANTS = 10_000  # How many idle tenants have their use of a token rate remembered.
# The time between starts is estimated from this many recent ones.
_MIN_STARTS = 8
_MAX_STARTS = 64
_SHARE_SECONDS = 0.01  # How often the router's other processes are told of the tokens charged to a tenant's rate.


class _Tenant(Generic[Item]):
    """What a tenant with live requests is using."""

    def __init__(self, name: str, limits: TenantLimits, paid_until: float) -> None:
        self.name = name
        self.limits = limits
        self.live = 0
        self.paid_until = paid_until  # When its token rate will have covered all that it has used.
        # For each priority class, the queued requests and their prompt tokens, oldest first.
        self.queued: list[dict[Item, int]] = [{} for _ in PRIORITIES]
        self.queued_requests = 0
        self.queued_tokens = 0
        # These matter only in a router of several processes.
        self.elsewhere = Usage()
        self.shared_at: float | None = None
        self.unshared_seconds = 0.0  # What it has been charged since then.


class Admission(Generic[Item]):
    """Enforces tenants' quotas and the limits of the queue.

    A request is live from `enter` to `leave`. It is queued from `enqueue` to `dequeue`: for as long as it has no slot,
    whether it waits in the router or in a worker.
    """

    def __init__(self, tenants: Tenants, max_requests: int, max_tokens: int, shared: SharedUsage | None = None) -> None:
        self.live = 0
        self._shared = shared
        self._now = 0.0  # The latest time that it has been given.
        self.limits_of = tenants.limits_of
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._tenants: dict[str, _Tenant[Item]] = {}
        self._idle_paid_until: OrderedDict[str, float] = OrderedDict()  # Idle tenants whose rate has yet to catch up.
        self._queued_requests = 0
        self._queued_tokens = 0
        # The least in each ranking is the tenant that has the most queued for its weight.
        self._by_requests: Ranking[_Tenant[Item]] = Ranking(lambda each: -each.queued_requests / each.limits.weight)
        self._by_tokens: Ranking[_Tenant[Item]] = Ranking(lambda each: -each.queued_tokens / each.limits.weight)
        self._start_times: deque[float] = deque(maxlen=_MAX_STARTS)  # Only those since the queue was last empty.

    def set_tenants(self, tenants: Tenants) -> None:
        """Apply new limits. No live request fails: a tighter limit holds from the tenant's next request."""
        self.limits_of = tenants.limits_of
        for name, tenant in self._tenants.items():
            tenant.limits = tenants.limits_of(name)
            self._share(tenant)
            if tenant.queued_requests:
                self._add_queued(tenant, 0, 0)  # Its weight may have changed, so it is ranked again.

    def enter(self, name: str, priority: int, now: float) -> SchedulingInfo:
        """Count a new request of this tenant as live, or refuse it if the router or the tenant is at a limit."""
        if self.live >= MAX_LIVE_REQUESTS:
            raise Overloaded(f"the router has {MAX_LIVE_REQUESTS} live requests")
        tenant = self._tenants.get(name) or _Tenant(name, self.limits_of(name), self._idle_paid_until.get(name, now))
        limits = tenant.limits
        self._now = now
        self._share(tenant, claimed=1)
        if refusal := _over_quota(tenant, now):
            self._share(tenant)
            raise refusal
        self._tenants[name] = tenant
        self._idle_paid_until.pop(name, None)
        tenant.live += 1
        self.live += 1
        return SchedulingInfo(name, limits.weight, min(priority, limits.max_priority), now, limits.cache_group)

    def leave(self, scheduling: SchedulingInfo, now: float) -> None:
        tenant = self._tenants[scheduling.tenant]
        tenant.live -= 1
        self.live -= 1
        self._share(tenant)
        if tenant.live:
            return
        del self._tenants[scheduling.tenant]
        idle = self._idle_paid_until
        if tenant.paid_until > now:
            idle[scheduling.tenant] = tenant.paid_until
        # Forget those that have been idle longest, while there are too many or their rate has caught up.
        while idle and (len(idle) > MAX_IDLE_TENANTS or next(iter(idle.values())) <= now):
            idle.popitem(last=False)

    def charge(self, scheduling: SchedulingInfo, tokens: int, now: float) -> None:
        """Count tokens against the tenant's tokens-per-second, if it has such a limit."""
        tenant = self._tenants[scheduling.tenant]
        if rate := tenant.limits.tokens_per_second:
            tenant.paid_until = max(tenant.paid_until, now) + tokens / rate
            tenant.unshared_seconds += tokens / rate
            if tenant.shared_at is not None and now >= tenant.shared_at + _SHARE_SECONDS:
                self._now = now
                self._share(tenant)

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

    def enqueue(self, scheduling: SchedulingInfo, item: Item, tokens: int) -> list[tuple[Item, Overloaded]]:
        """Count a request as queued. Return those that are shed to keep within the limits, perhaps this one."""
        tenant = self._tenants[scheduling.tenant]
        quota = tenant.limits.max_queued_tokens
        limit = self._max_tokens if quota is None else min(quota, self._max_tokens)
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

    def _share(self, tenant: _Tenant[Item], claimed: int = 0) -> None:
        """Tell the router's other processes what a tenant with quotas is using here, and learn what it uses there."""
        if self._shared is None or (tenant.shared_at is None and not tenant.limits.has_quotas):
            return
        if tenant.limits.tokens_per_second:  # Each process's time includes all the charges that it has heard of.
            paid_elsewhere = self._shared.elsewhere(tenant.name).until
            tenant.paid_until = max(tenant.paid_until, paid_elsewhere + tenant.unshared_seconds)
        tenant.shared_at, tenant.unshared_seconds = self._now, 0.0
        usage = Usage(tenant.live + claimed, tenant.queued_requests, tenant.queued_tokens, tenant.paid_until)
        self._shared.publish(tenant.name, usage, self._now)
        tenant.elsewhere = self._shared.elsewhere(tenant.name)

    def _add_queued(self, tenant: _Tenant[Item], requests: int, tokens: int) -> None:
        tenant.queued_requests += requests
        tenant.queued_tokens += tokens
        self._queued_requests += requests
        self._queued_tokens += tokens
        self._share(tenant)
        for ranking in self._by_requests, self._by_tokens:
            if tenant.queued_requests:
                ranking.add(tenant)
            else:
                ranking.discard(tenant)
        if not self._queued_requests:
            self._start_times.clear()

    def _overflow(self, tenant: _Tenant[Item], extra: int = 0) -> tuple[_Tenant[Item], Overloaded] | None:
        """If a limit is broken with `extra` more requests from `tenant`, return who must shed a request, and why.

        For a limit of the whole queue, that is whoever has the most queued for its weight. In a tie it is `tenant`.
        """
        limits = tenant.limits
        requests = tenant.queued_requests + extra
        # A tenant that has nothing queued in this process has nothing to shed.
        all_requests = requests and requests + tenant.elsewhere.queued_requests
        all_tokens = tenant.queued_tokens and tenant.queued_tokens + tenant.elsewhere.queued_tokens
        if limits.max_queued_requests is not None and all_requests > limits.max_queued_requests:
            return tenant, self._full(f"the tenant's max-queued-requests is {limits.max_queued_requests}", "quota")
        if limits.max_queued_tokens is not None and all_tokens > limits.max_queued_tokens:
            return tenant, self._full(f"the tenant's max-queued-tokens is {limits.max_queued_tokens}", "quota")
        if self._queued_requests + extra > self._max_requests:
            largest = self._by_requests.least() if self._queued_requests else tenant
            victim = largest if largest.queued_requests / largest.limits.weight > requests / limits.weight else tenant
            return victim, self._full(f"--max-queued-requests is {self._max_requests}", "queue_full")
        if self._queued_tokens > self._max_tokens:
            victim = max(tenant, self._by_tokens.least(), key=lambda each: each.queued_tokens / each.limits.weight)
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


def _over_quota(tenant: _Tenant[Item], now: float) -> Overloaded | None:
    limits = tenant.limits
    if limits.max_concurrency is not None and tenant.live + tenant.elsewhere.live >= limits.max_concurrency:
        return Overloaded(f"the tenant is at its max-concurrency, {limits.max_concurrency}", reason="quota")
    seconds_over = tenant.paid_until - now - limits.burst_seconds
    if seconds_over > 0 and limits.tokens_per_second:
        message = f"the tenant is over its tokens-per-second, {limits.tokens_per_second:g}"
        return Overloaded(message, retry_after=seconds_over, reason="quota")
    return None
