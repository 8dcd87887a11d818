"""Who goes next: the highest priority class, and within a class the tenant that has been served least for its weight.

Each class is a Virtual Token Counter (Sheng et al., arXiv 2401.00588).
"""

import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

LOW, NORMAL, HIGH = PRIORITIES = range(3)
Item = TypeVar("Item", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Claim:
    """A request's standing."""

    tenant: str = ""
    weight: float = 1.0
    priority: int = NORMAL
    since: float = 0.0  # When it arrived.
    cache_group: str = ""

    @property
    def cache_scope(self) -> str:
        """Requests share cached prefixes only if this is the same. No tenant's name can pass for a group's."""
        return f"group {self.cache_group}" if self.cache_group else f"tenant {self.tenant}"


class Account(Generic[Item]):
    """One tenant in one class. It lasts only while it has a live request."""

    __slots__ = ("lifted", "live", "priority", "served", "tenant", "waiting", "weight")

    def __init__(self, claim: Claim) -> None:
        self.tenant, self.priority, self.weight = claim.tenant, claim.priority, claim.weight
        self.served = 0.0  # Tokens over weight, plus `lifted`.
        self.lifted = 0.0
        self.live = 0
        self.waiting: OrderedDict[Item, float] = OrderedDict()  # With when each arrived.

    def charge(self, tokens: int) -> None:
        self.served += tokens / self.weight


class FairQueue(Generic[Item]):
    def __init__(self, ageing_seconds: float) -> None:
        self._ageing_seconds = ageing_seconds
        self._accounts: dict[tuple[str, int], Account[Item]] = {}
        self._backlogged: list[dict[str, Account[Item]]] = [{} for _ in PRIORITIES]
        self._level = [0.0 for _ in PRIORITIES]  # The least that a tenant is lifted to when it starts to wait.
        self._turns = list(PRIORITIES)  # The class that was served longest ago comes first.

    def __len__(self) -> int:
        """The number of accounts."""
        return len(self._accounts)

    def open(self, claim: Claim) -> Account[Item]:
        """The account for a new request, until `close`."""
        key = claim.tenant, claim.priority
        account = self._accounts[key] = self._accounts.get(key) or Account(claim)
        account.live += 1
        account.weight = claim.weight
        return account

    def close(self, account: Account[Item]) -> None:
        account.live -= 1
        if not account.live:
            del self._accounts[account.tenant, account.priority]
            self._pass_on(account)

    def push(self, account: Account[Item], item: Item, since: float, front: bool = False) -> None:
        backlogged = self._backlogged[account.priority]
        if not account.waiting:  # Time spent not waiting earns no credit.
            level = self._level[account.priority]
            if counters := [other.served for other in backlogged.values()]:
                # At worst just behind them all, so that waiting tenants' counters stay close together.
                level = min(max(level, min(counters)), math.nextafter(max(counters), math.inf))
            account.lifted += max(0.0, level - account.served)
            account.served = max(account.served, level)
            backlogged[account.tenant] = account
        account.waiting[item] = since
        account.waiting.move_to_end(item, last=not front)

    def take(self, account: Account[Item], item: Item) -> None:
        self.remove(account, item)
        self._level[account.priority] = max(self._level[account.priority], account.served)
        self._turns.remove(account.priority)
        self._turns.append(account.priority)

    def top(self) -> Item | None:
        """The first of the highest class."""
        return next((self._first(priority) for priority in reversed(PRIORITIES) if self._backlogged[priority]), None)

    def due(self, now: float) -> Item | None:
        """As `top`, except that a class with a request that has aged takes turns with the highest."""
        classes = [priority for priority in self._turns if self._backlogged[priority]]
        return next((self._first(each) for each in classes if each == max(classes) or self._aged(each, now)), None)

    def ahead_of(self, claim: Claim) -> int:
        """About how many would be taken before a new request, if all were of one size."""
        rivals = self._backlogged[claim.priority]
        own = len(rivals[claim.tenant].waiting) if claim.tenant in rivals else 0
        above = sum(len(each.waiting) for line in self._backlogged[claim.priority + 1 :] for each in line.values())
        return above + sum(min(len(each.waiting), int(own * each.weight / claim.weight)) for each in rivals.values())

    def _pass_on(self, forgotten: Account[Item]) -> None:
        """Raise the level by what each waiting tenant would have had of a forgotten one's service.

        Otherwise tenants that come and go would all enter at one level for ever, ahead of any that had moved past it.
        """
        if waiting := self._backlogged[forgotten.priority].values():
            counters = [account.served for account in waiting]
            weights = forgotten.weight + sum(account.weight for account in waiting)
            share = (forgotten.served - forgotten.lifted) * forgotten.weight / weights
            level = max(self._level[forgotten.priority], min(counters)) + share
            lead = max(0.0, forgotten.served - min(counters))  # Caps it for a tenant that had a long stay.
            self._level[forgotten.priority] = min(level, max(counters) + lead)

    def _first(self, priority: int) -> Item:
        account = min(self._backlogged[priority].values(), key=lambda account: (account.served, account.live))
        return next(iter(account.waiting))

    def _aged(self, priority: int, now: float) -> bool:
        heads = (next(iter(account.waiting.values())) for account in self._backlogged[priority].values())
        return now - min(heads) >= self._ageing_seconds

    def remove(self, account: Account[Item], item: Item) -> None:
        if account.waiting.pop(item, None) is not None and not account.waiting:
            del self._backlogged[account.priority][account.tenant]
