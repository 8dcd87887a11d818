"""A router's estimate of a worker's load, which decides how many more requests it may send there."""

from collections import Counter, deque

from ropeway.fairness.queue import PRIORITIES, SchedulingInfo
from ropeway.protos import link_pb2
from ropeway.router.workers.held_blocks import HeldBlocks, Probes


class WorkerLoad:
    """A worker's last report, plus what this router has sent that the report cannot include.

    Every other router is taken to have sent as much, or routers that hold the same reports would rush one worker.
    """

    def __init__(self, address: str, welcome: link_pb2.Welcome) -> None:
        self.address = address
        self.slots = welcome.max_num_seqs
        self.token_budget = welcome.max_num_batched_tokens
        self._window = self.slots + -(-self.slots // 4)
        self.blocks = HeldBlocks(welcome)
        self.held = [0 for _ in PRIORITIES]  # This router's live requests there, by class.
        self.resident_adapters: set[str] = set()  # The digests of those on its device, or on their way there.
        self._unstarted: Counter[tuple[str, int]] = Counter()  # Of those, by tenant and class.
        self.requests = 0  # Running or waiting, of all routers.
        self.queued_tokens = 0  # Their prefill that is still to compute.
        self.kv_tokens = 0.0  # The part of the KV cache that they hold.
        self.reported_at = 0.0
        self._kv_capacity = welcome.kv_cache_tokens
        self._routers = 1
        self._unreported: deque[tuple[int, int]] = deque()  # The id and the prefill tokens of each.

    def sent(self, request: int, tokens: int) -> None:
        self._unreported.append((request, tokens))
        self.requests += self._routers
        self.queued_tokens += self._routers * tokens

    def reported(self, load: link_pb2.Load) -> list[int]:
        """Returns the requests that this report is the first to include."""
        arrived = []
        while self._unreported and self._unreported[0][0] <= load.received:
            arrived.append(self._unreported.popleft()[0])
        self._routers = load.routers or 1
        self.requests = load.running + load.waiting + self._routers * len(self._unreported)
        self.queued_tokens = load.queued_tokens + self._routers * sum(tokens for _, tokens in self._unreported)
        self.kv_tokens = load.kv_usage * self._kv_capacity
        return arrived

    def hold(self, scheduling: SchedulingInfo, probes: Probes) -> None:
        self.blocks.add_live(probes)
        self.held[scheduling.priority] += 1
        self._unstarted[scheduling.tenant, scheduling.priority] += 1

    def start(self, scheduling: SchedulingInfo) -> None:
        key = scheduling.tenant, scheduling.priority
        self._unstarted[key] -= 1
        if not self._unstarted[key]:
            del self._unstarted[key]

    def release(self, scheduling: SchedulingInfo, probes: Probes, started: bool) -> None:
        self.blocks.remove_live(probes)
        self.held[scheduling.priority] -= 1
        if not started:
            self.start(scheduling)

    def has_slot_for(self, scheduling: SchedulingInfo) -> bool:
        """Counts only this router's requests, and leaves out those of a lower class, which can be preempted."""
        return sum(self.held[scheduling.priority :]) < self.slots

    def has_room_for(self, scheduling: SchedulingInfo) -> bool:
        return self.room_for(scheduling) > 0

    def has_spare_room_for(self, scheduling: SchedulingInfo) -> bool:
        """Whether a request that may exceed the window would stay within double that."""
        return sum(self.held[scheduling.priority :]) < 2 * self._window

    def room_for(self, scheduling: SchedulingInfo) -> int:
        """A worker is sent a quarter more requests than it has slots, so that a freed slot is filled at once.

        A tenant with nothing waiting there may exceed that window, up to double. Otherwise it would lose the next
        slot to the requests that were sent ahead.
        """
        window = self._window
        held = sum(self.held[scheduling.priority :])
        if held >= window and not self._unstarted[scheduling.tenant, scheduling.priority]:
            return int(held < 2 * window)
        return window - held

    @property
    def crowded(self) -> bool:
        return self.requests >= self.slots
