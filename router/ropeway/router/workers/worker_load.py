"""A router's estimate of a worker's load, which decides how many more requests it may send there."""

from collections import Counter, deque

from ropeway.fairness.queue import PRIORITIES, SchedulingInfo

_QUEUED_TOKENS_WHEN_FULL = 16_384


class WorkerLoad:
    """A worker's last report, plus what this router has sent that the report cannot include."""

    def __init__(self, address: str, slots: int) -> None:
        self.address = address
        self.slots = slots
        self.held = [0 for _ in PRIORITIES]  # This router's live requests there, by class.
        self.resident_adapters: set[str] = set()  # The digests of those on its device, or on their way there.
        self._unstarted: Counter[tuple[str, int]] = Counter()  # Of those, by tenant and class.
        self._prefixes: Counter[int | None] = Counter()  # Of those held, by prefix.
        self._requests = 0
        self._queued_tokens = 0
        self._kv_usage = 0.0
        self._unreported: deque[tuple[int, int]] = deque()  # The id and the prefill tokens of each.

    def sent(self, request: int, tokens: int) -> None:
        self._unreported.append((request, tokens))
        self._requests += 1
        self._queued_tokens += tokens

    def reported(self, received: int, requests: int, queued_tokens: int, kv_usage: float) -> list[int]:
        """Returns the requests that this report is the first to include."""
        arrived = []
        while self._unreported and self._unreported[0][0] <= received:
            arrived.append(self._unreported.popleft()[0])
        self._requests = requests + len(self._unreported)
        self._queued_tokens = queued_tokens + sum(tokens for _, tokens in self._unreported)
        self._kv_usage = kv_usage
        return arrived

    def hold(self, scheduling: SchedulingInfo, prefix: int | None = None) -> None:
        self._prefixes[prefix] += 1
        self.held[scheduling.priority] += 1
        self._unstarted[scheduling.tenant, scheduling.priority] += 1

    def start(self, scheduling: SchedulingInfo) -> None:
        key = scheduling.tenant, scheduling.priority
        self._unstarted[key] -= 1
        if not self._unstarted[key]:
            del self._unstarted[key]

    def release(self, scheduling: SchedulingInfo, prefix: int | None, started: bool) -> None:
        self._prefixes[prefix] -= 1
        if not self._prefixes[prefix]:
            del self._prefixes[prefix]
        self.held[scheduling.priority] -= 1
        if not started:
            self.start(scheduling)

    def has_slot_for(self, scheduling: SchedulingInfo) -> bool:
        """Counts only this router's requests, and leaves out those of a lower class, which can be preempted."""
        return sum(self.held[scheduling.priority :]) < self.slots

    def has_room_for(self, scheduling: SchedulingInfo) -> bool:
        return self.room_for(scheduling) > 0

    def room_for(self, scheduling: SchedulingInfo) -> int:
        """A worker is sent a quarter more requests than it has slots, so that a freed slot is filled at once.

        A tenant with nothing waiting there may exceed that window, up to double. Otherwise it would lose the next
        slot to the requests that were sent ahead.
        """
        window = self.slots + -(-self.slots // 4)
        held = sum(self.held[scheduling.priority :])
        if held >= window and not self._unstarted[scheduling.tenant, scheduling.priority]:
            return int(held < 2 * window)
        return window - held

    def share_of(self, prefix: int | None) -> float:
        """The share of this router's requests at the worker that begin with `prefix`."""
        return self._prefixes[prefix] / max(1, sum(self.held))

    @property
    def crowded(self) -> bool:
        return self._requests >= self.slots

    @property
    def fullness(self) -> float:
        return self._requests / self.slots + self._kv_usage + self._queued_tokens / _QUEUED_TOKENS_WHEN_FULL
