"""When requests may join the batch, and how much prefill an iteration may have."""

import math
from collections.abc import Collection

from ropeway.worker.scheduling.cost import Work
from ropeway.worker.scheduling.sequence import Request, Sequence
from ropeway.worker.scheduling.waiting import WaitingQueue, WaitingRequest


class BatchPolicy:
    """Continuous batching: a request joins as soon as it fits, and prefill gets all the budget that decodes leave.

    Subclasses hold work back. The scheduler checks slots, blocks and the token budget whatever the policy allows.
    """

    def ready_at(self, waiting: WaitingQueue, running: int, max_num_seqs: int) -> float:
        """Return the time from which the waiting requests may be admitted. There is at least one."""
        return -math.inf

    def can_admit(self, request: Request, running: list[Sequence]) -> bool:
        """Return whether the request may run beside these sequences."""
        return True

    def next_that_may_overtake(
        self, blocked: Request, waiting: WaitingQueue, running: Collection[Sequence]
    ) -> WaitingRequest | None:
        """Return a request that may be admitted ahead of the one whose turn it is, which does not fit."""
        return None

    def prefill_budget(self, budget: int, decode_positions: list[int], prefills: list[Sequence]) -> int:
        """Return how many of the `budget` tokens that the decodes leave may go to the prefills."""
        return budget

    def observe(self, work: Work, seconds: float, decodes: int) -> None:
        """Learn from the time that an iteration took."""

    def warning(self) -> str | None:
        """Return a message for the operator if the policy cannot do what it was set to do."""
        return None


class WholeBatchPolicy(BatchPolicy):
    """Static and dynamic batching, which exist to be compared with continuous batching.

    No request joins a batch that has begun. The next batch begins when it is full, `max_delay` seconds after its first
    request arrived, or `max_quiet` seconds after its last, whichever comes first.
    """

    def __init__(self, max_delay: float, max_quiet: float = math.inf) -> None:
        self._max_delay = max_delay
        self._max_quiet = max_quiet

    def ready_at(self, waiting: WaitingQueue, running: int, max_num_seqs: int) -> float:
        if running:
            return math.inf
        if len(waiting) >= max_num_seqs:
            return -math.inf
        arrivals = waiting.arrival_times()
        return min(min(arrivals) + self._max_delay, max(arrivals) + self._max_quiet)


def split_budget(budget: int, prefills: list[Sequence]) -> dict[Sequence, int]:
    """Divide tokens among prefills, which are listed oldest first, and return the size of each one's chunk.

    Half goes to the oldest, so that a long prompt always finishes. The rest goes to those with the least left, so that
    short prompts do not wait for it.
    """
    if not prefills or not budget:
        return {}
    oldest = prefills[0]
    sizes = {oldest: min(oldest.prefill_left, math.ceil(budget / 2))}
    budget -= sizes[oldest]
    for sequence in sorted(prefills, key=lambda sequence: sequence.prefill_left):
        if not budget:
            break
        size = sizes.get(sequence, 0)
        extra = min(sequence.prefill_left - size, budget)
        sizes[sequence] = size + extra
        budget -= extra
    return sizes
