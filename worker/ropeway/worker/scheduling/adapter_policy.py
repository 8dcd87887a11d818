"""Admits no more LoRA adapters at once than fit on the device."""

from collections.abc import Collection

from ropeway.worker.scheduling.batch_policy import BatchPolicy
from ropeway.worker.scheduling.cost import Work
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Adapter, Request, Sequence
from ropeway.worker.scheduling.waiting import WaitingQueue, WaitingRequest


class AdapterPolicy(BatchPolicy):
    """Adds to another policy that a request waits until its adapter fits beside those in use.

    Meanwhile others may pass it, but not with the adapters that are to make room for it. Those are the ones whose
    sequences have the fewest tokens left, so its wait is bounded.
    """

    def __init__(self, inner: BatchPolicy, limits: Limits) -> None:
        self._inner = inner
        self._limits = limits

    def can_admit(self, request: Request, running: list[Sequence]) -> bool:
        if request.adapter and not self._fit({request.adapter, *_tokens_left(running)}):
            return False
        return self._inner.can_admit(request, running)

    def next_that_may_overtake(
        self, blocked: Request, waiting: WaitingQueue, running: Collection[Sequence]
    ) -> WaitingRequest | None:
        if blocked.adapter is None:
            return None
        tokens_left = _tokens_left(running)
        staying = sorted(tokens_left, key=lambda adapter: (-tokens_left[adapter], adapter))
        if self._fit({blocked.adapter, *staying}):
            return None
        while not self._fit({blocked.adapter, *staying}):
            staying.pop()
        allowed = {None, *staying}
        passing = (each for each in waiting.requests() if each.request.adapter in allowed)
        return min(passing, key=lambda each: (-each.account.priority, each.account.served), default=None)

    def ready_at(self, waiting: WaitingQueue, running: int, max_num_seqs: int) -> float:
        return self._inner.ready_at(waiting, running, max_num_seqs)

    def prefill_budget(self, budget: int, decode_positions: list[int], prefills: list[Sequence]) -> int:
        return self._inner.prefill_budget(budget, decode_positions, prefills)

    def observe(self, work: Work, seconds: float, decodes: int) -> None:
        self._inner.observe(work, seconds, decodes)

    def warning(self) -> str | None:
        return self._inner.warning()

    def _fit(self, adapters: set[Adapter]) -> bool:
        limits = self._limits
        return len(adapters) <= limits.max_loras and sum(each.size for each in adapters) <= limits.lora_elements


def _tokens_left(running: Collection[Sequence]) -> dict[Adapter, int]:
    """Return, for each adapter in use, the most tokens that any of its sequences may still compute."""
    most: dict[Adapter, int] = {}
    for sequence in running:
        if adapter := sequence.request.adapter:
            most[adapter] = max(most.get(adapter, 0), sequence.last_position - sequence.computed_tokens)
    return most
