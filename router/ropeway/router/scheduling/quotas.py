"""Counts what each tenant is using, over all of a router's models and processes, and holds it to its quotas."""

from collections import OrderedDict

from ropeway.fairness.queue import SchedulingInfo
from ropeway.router.auth.tenants import TenantLimits, Tenants
from ropeway.router.errors import Overloaded
from ropeway.router.scheduling.shared_usage import SharedUsage, Usage

MAX_LIVE_REQUESTS = 65_536
MAX_IDLE_TENANTS = 10_000  # How many idle tenants have their use of a token rate remembered.
_SHARE_SECONDS = 0.01  # How often the router's other processes are told of the tokens charged to a tenant's rate.


class TenantUsage:
    """What a tenant with live requests is using."""

    def __init__(self, name: str, limits: TenantLimits, paid_until: float) -> None:
        self.name = name
        self.limits = limits
        self.live = 0
        self.paid_until = paid_until  # When its token rate will have covered all that it has used.
        self.queued_requests = 0
        self.queued_tokens = 0
        # These matter only in a router of several processes.
        self.elsewhere = Usage()
        self.shared_at: float | None = None
        self.unshared_seconds = 0.0  # What it has been charged since then.

    def broken_queue_quota(self, extra: int) -> str | None:
        """Return which of its bounds on waiting is broken with `extra` more requests, if one is."""
        limits = self.limits
        requests = self.queued_requests + extra + self.elsewhere.queued_requests
        tokens = self.queued_tokens + self.elsewhere.queued_tokens
        if limits.max_queued_requests is not None and requests > limits.max_queued_requests:
            return f"the tenant's max-queued-requests is {limits.max_queued_requests}"
        if limits.max_queued_tokens is not None and self.queued_tokens and tokens > limits.max_queued_tokens:
            return f"the tenant's max-queued-tokens is {limits.max_queued_tokens}"
        return None


class Quotas:
    """The tenants of a router that has so many `models`. A request is live from `enter` to `leave`."""

    def __init__(self, tenants: Tenants, shared: SharedUsage | None = None, models: int = 1) -> None:
        self.tenants = tenants
        self.live = 0
        self.max_live_per_model = MAX_LIVE_REQUESTS // models  # So that a flood of one leaves room for the others.
        self._shared = shared
        self._now = 0.0  # The latest time that it has been given.
        self._usage: dict[str, TenantUsage] = {}
        self._idle_paid_until: OrderedDict[str, float] = OrderedDict()  # Idle tenants whose rate has yet to catch up.

    def set_tenants(self, tenants: Tenants) -> None:
        """Apply new limits. No live request fails: a tighter limit holds from the tenant's next request."""
        self.tenants = tenants
        for name, usage in self._usage.items():
            usage.limits = tenants.limits_of(name)
            self._share(usage)

    def usage_of(self, name: str) -> TenantUsage:
        """The tenant must have a live request."""
        return self._usage[name]

    def enter(self, name: str, priority: int, now: float) -> SchedulingInfo:
        """Count a new request of this tenant as live, or refuse it if the router or the tenant is at a limit."""
        if self.live >= MAX_LIVE_REQUESTS:
            raise Overloaded(f"the router has {MAX_LIVE_REQUESTS} live requests")
        usage = self._usage.get(name)
        if usage is None:
            usage = TenantUsage(name, self.tenants.limits_of(name), self._idle_paid_until.get(name, now))
        limits = usage.limits
        self._now = now
        self._share(usage, claimed=1)
        if refusal := _over_quota(usage, now):
            self._share(usage)
            raise refusal
        self._usage[name] = usage
        self._idle_paid_until.pop(name, None)
        usage.live += 1
        self.live += 1
        return SchedulingInfo(name, limits.weight, min(priority, limits.max_priority), now, limits.cache_group)

    def leave(self, scheduling: SchedulingInfo, now: float) -> None:
        usage = self._usage[scheduling.tenant]
        usage.live -= 1
        self.live -= 1
        self._share(usage)
        if usage.live:
            return
        del self._usage[scheduling.tenant]
        idle = self._idle_paid_until
        if usage.paid_until > now:
            idle[scheduling.tenant] = usage.paid_until
        # Forget those that have been idle longest, while there are too many or their rate has caught up.
        while idle and (len(idle) > MAX_IDLE_TENANTS or next(iter(idle.values())) <= now):
            idle.popitem(last=False)

    def charge(self, scheduling: SchedulingInfo, tokens: int, now: float) -> None:
        """Count tokens against the tenant's tokens-per-second, if it has such a limit."""
        usage = self._usage[scheduling.tenant]
        if rate := usage.limits.tokens_per_second:
            usage.paid_until = max(usage.paid_until, now) + tokens / rate
            usage.unshared_seconds += tokens / rate
            if usage.shared_at is not None and now >= usage.shared_at + _SHARE_SECONDS:
                self._now = now
                self._share(usage)

    def add_queued(self, usage: TenantUsage, requests: int, tokens: int) -> None:
        usage.queued_requests += requests
        usage.queued_tokens += tokens
        self._share(usage)

    def _share(self, usage: TenantUsage, claimed: int = 0) -> None:
        """Tell the router's other processes what a tenant with quotas is using here, and learn what it uses there."""
        if self._shared is None or (usage.shared_at is None and not usage.limits.has_quotas):
            return
        if usage.limits.tokens_per_second:  # Each process's time includes all the charges that it has heard of.
            paid_elsewhere = self._shared.elsewhere(usage.name).until
            usage.paid_until = max(usage.paid_until, paid_elsewhere + usage.unshared_seconds)
        usage.shared_at, usage.unshared_seconds = self._now, 0.0
        here = Usage(usage.live + claimed, usage.queued_requests, usage.queued_tokens, usage.paid_until)
        self._shared.publish(usage.name, here, self._now)
        usage.elsewhere = self._shared.elsewhere(usage.name)


def _over_quota(usage: TenantUsage, now: float) -> Overloaded | None:
    limits = usage.limits
    if limits.max_concurrency is not None and usage.live + usage.elsewhere.live >= limits.max_concurrency:
        return Overloaded(f"the tenant is at its max-concurrency, {limits.max_concurrency}", reason="quota")
    seconds_over = usage.paid_until - now - limits.burst_seconds
    if seconds_over > 0 and limits.tokens_per_second:
        message = f"the tenant is over its tokens-per-second, {limits.tokens_per_second:g}"
        return Overloaded(message, retry_after=seconds_over, reason="quota")
    return None
