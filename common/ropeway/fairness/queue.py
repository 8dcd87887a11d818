"""Decides which request goes next: the highest priority class, and within it the tenant served least for its weight.

Each class is a Virtual Token Counter (Sheng et al., arXiv 2401.00588). A tenant's counter rises with the tokens that
it is served. When it starts to wait, its counter is lifted to the others' level, so that idle time earns no credit.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Generic, NamedTuple, TypeVar

from ropeway.fairness.ranking import Ranking

PRIORITIES = range(3)
LOW, NORMAL, HIGH = PRIORITIES
_SALT_MARK = "\0"
Item = TypeVar("Item", bound=Hashable)


@dataclass(frozen=True, slots=True)
class SchedulingInfo:
    """Says whose request this is, and how it ranks against others."""

    tenant: str = ""
    weight: float = 1.0
    priority: int = NORMAL
    since: float = 0.0  # The time at which it arrived.
    cache_group: str = ""

    @property
    def cache_scope(self) -> str:
        """Requests share cached prefixes only if this is the same. No tenant's name can pass for a group's."""
        return f"group {self.cache_group}" if self.cache_group else f"tenant {self.tenant}"

    def salted(self, salt: str) -> "SchedulingInfo":
        """Return the same in a cache group within its own, which both placement and the block hashes follow."""
        if not salt:
            return self
        digest = blake2b(salt.encode(), digest_size=32).hexdigest()
        return replace(self, cache_group=f"{self.cache_scope}{_SALT_MARK}{digest}")


def unsalted_scope(scope: str) -> str:
    """Return the scope of the tenant or cache group that a scope belongs to, whatever its salt."""
    if scope.startswith("group ") and _SALT_MARK in scope:
        return scope.removeprefix("group ").rpartition(_SALT_MARK)[0]
    return scope


class Account(Generic[Item]):
    """The counter and the waiting requests of one tenant in one class. It exists only while it has a live request."""

    __slots__ = ("_backlog", "lifted", "live", "priority", "served", "tenant", "waiting", "weight")

    def __init__(self, scheduling: SchedulingInfo, backlog: "_Backlog[Item]") -> None:
        self.tenant = scheduling.tenant
        self.priority = scheduling.priority
        self.weight = scheduling.weight
        self.served = 0.0  # The counter: the tokens charged, divided by the weight, plus `lifted`.
        self.lifted = 0.0  # The part of the counter that came from lifts, and not from service.
        self.live = 0  # Its requests that are waiting or running.
        self.waiting: OrderedDict[Item, float] = OrderedDict()  # Each request, with the time at which it arrived.
        self._backlog = backlog

    def charge(self, tokens: int) -> None:
        self.served += tokens / self.weight
        if self.waiting:
            self._backlog.by_least_served.changed.add(self)
            self._backlog.by_most_served.changed.add(self)

    def first_arrival(self) -> float:
        """Return the arrival time of the request at the front of its queue."""
        return next(iter(self.waiting.values()))


class _Size(NamedTuple):
    """An account's weight, and how many requests it has waiting."""

    weight: float
    waiting: int


class _Backlog(Generic[Item]):
    """Indexes the accounts of one class that have requests waiting, so that no query has to visit them all."""

    def __init__(self) -> None:
        self.by_least_served: Ranking[Account[Item]] = Ranking(lambda account: (account.served, account.live))
        self.by_most_served: Ranking[Account[Item]] = Ranking(lambda account: -account.served)
        self.by_arrival: Ranking[Account[Item]] = Ranking(Account.first_arrival)
        self.sizes: Counter[_Size] = Counter()  # How many accounts have each size. It is empty if none waits.
        self._size_of: dict[Account[Item], _Size] = {}

    def update(self, account: Account[Item]) -> None:
        """Index an account again after a change, or drop it if it has nothing waiting."""
        old_size = self._size_of.pop(account, None)
        if old_size is not None:
            self.sizes[old_size] -= 1
            if not self.sizes[old_size]:
                del self.sizes[old_size]

        rankings = (self.by_least_served, self.by_most_served, self.by_arrival)
        if account.waiting:
            size = _Size(account.weight, len(account.waiting))
            self._size_of[account] = size
            self.sizes[size] += 1
            for ranking in rankings:
                ranking.add(account)
        elif old_size is not None:
            for ranking in rankings:
                ranking.discard(account)

    def counter_range(self) -> tuple[float, float]:
        """Return the lowest and the highest counter."""
        return self.by_least_served.least().served, self.by_most_served.least().served


class FairQueue(Generic[Item]):
    """Orders waiting requests. The caller opens an account for each request, and charges it for the tokens served."""

    def __init__(self, ageing_seconds: float) -> None:
        self._ageing_seconds = ageing_seconds
        self._accounts: dict[tuple[str, int], Account[Item]] = {}  # By tenant and priority.
        self._backlogs: list[_Backlog[Item]] = [_Backlog() for _ in PRIORITIES]
        self._entry_levels = [0.0 for _ in PRIORITIES]  # A counter is lifted to this when its tenant starts to wait.
        self._turns = list(PRIORITIES)  # The class that was served longest ago comes first.

    def __len__(self) -> int:
        """Return the number of accounts."""
        return len(self._accounts)

    def open(self, scheduling: SchedulingInfo) -> Account[Item]:
        """Return the account for a new request. Call `close` when the request ends."""
        key = (scheduling.tenant, scheduling.priority)
        backlog = self._backlogs[scheduling.priority]
        if key not in self._accounts:
            self._accounts[key] = Account(scheduling, backlog)
        account = self._accounts[key]
        account.live += 1
        account.weight = scheduling.weight
        backlog.update(account)
        return account

    def close(self, account: Account[Item]) -> None:
        """Record that one of the account's requests has ended, and forget the account if that was its last."""
        account.live -= 1
        self._backlogs[account.priority].update(account)
        if not account.live:
            del self._accounts[account.tenant, account.priority]
            self._raise_level(account)

    def push(self, account: Account[Item], item: Item, since: float, front: bool = False) -> None:
        """Queue a request that arrived at `since`, behind the account's others or in front of them."""
        if not account.waiting:
            self._lift(account)
        account.waiting[item] = since
        account.waiting.move_to_end(item, last=not front)
        self._backlogs[account.priority].update(account)

    def take(self, account: Account[Item], item: Item) -> None:
        """Remove a request in order to serve it. It may be any of the account's, since fairness is between tenants."""
        self.remove(account, item)
        self.use_turn(account)

    def use_turn(self, account: Account[Item]) -> None:
        """Record that the account is served. A request that is served in parts keeps its place until its last."""
        self._entry_levels[account.priority] = max(self._entry_levels[account.priority], account.served)
        self._turns.remove(account.priority)
        self._turns.append(account.priority)

    def remove(self, account: Account[Item], item: Item) -> None:
        """Remove a request, if it is waiting, without using up a turn."""
        if item in account.waiting:
            del account.waiting[item]
            self._backlogs[account.priority].update(account)

    def top(self) -> Item | None:
        """Return the next request of the highest class that has any waiting."""
        for priority in reversed(PRIORITIES):
            if self._backlogs[priority].sizes:
                return self._first(priority)
        return None

    def due(self, now: float) -> Item | None:
        """Return the request whose turn it is.

        That is `top`, except that a lower class takes turns with the highest once a request in it has aged.
        """
        classes = [priority for priority in self._turns if self._backlogs[priority].sizes]
        for priority in classes:
            if priority == max(classes) or self._aged(priority, now):
                return self._first(priority)
        return None

    def ahead_of(self, scheduling: SchedulingInfo) -> int:
        """Estimate how many requests would be taken before a new one, supposing that all are of one length."""
        ahead = 0
        for backlog in self._backlogs[scheduling.priority + 1 :]:
            ahead += sum(accounts * size.waiting for size, accounts in backlog.sizes.items())

        # While the tenant's own backlog is served, each tenant of its class is served in proportion to its weight.
        account = self._accounts.get((scheduling.tenant, scheduling.priority))
        own_waiting = len(account.waiting) if account else 0
        for size, accounts in self._backlogs[scheduling.priority].sizes.items():
            turns = int(own_waiting * size.weight / scheduling.weight)
            ahead += accounts * min(size.waiting, turns)
        return ahead

    def _lift(self, account: Account[Item]) -> None:
        """Raise the counter of a tenant that starts to wait, so that its time without waiting earns no credit."""
        level = self._entry_levels[account.priority]
        backlog = self._backlogs[account.priority]
        if backlog.sizes:
            # At worst it enters just behind all who wait, which keeps their counters close together.
            lowest, highest = backlog.counter_range()
            level = min(max(level, lowest), math.nextafter(highest, math.inf))
        if level > account.served:
            account.lifted += level - account.served
            account.served = level

    def _raise_level(self, closed: Account[Item]) -> None:
        """Raise the entry level by the share of a closed account's service that each waiting tenant would have had.

        Otherwise tenants that come and go would always enter at one level, ahead of any that had moved past it.
        """
        backlog = self._backlogs[closed.priority]
        if not backlog.sizes:
            return
        lowest, highest = backlog.counter_range()
        total_weight = closed.weight + sum(accounts * size.weight for size, accounts in backlog.sizes.items())
        share = (closed.served - closed.lifted) * closed.weight / total_weight
        level = max(self._entry_levels[closed.priority], lowest) + share
        # An account that was open for long has a large share, so the rise is capped by its lead over the others.
        lead = max(0.0, closed.served - lowest)
        self._entry_levels[closed.priority] = min(level, highest + lead)

    def _first(self, priority: int) -> Item:
        account = self._backlogs[priority].by_least_served.least()
        return next(iter(account.waiting))

    def _aged(self, priority: int, now: float) -> bool:
        account = self._backlogs[priority].by_arrival.least()
        return now - account.first_arrival() >= self._ageing_seconds
