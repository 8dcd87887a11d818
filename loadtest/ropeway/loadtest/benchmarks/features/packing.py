"""How well the real scheduler fills its KV pool, under a model that does no arithmetic."""

import heapq
from collections.abc import Sequence
from statistics import fmean

from ropeway.loadtest.simulator.runner import ConstantRunner
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.scheduler import Scheduler
from ropeway.worker.scheduling.sequence import Key, Request, Sampling

_BLOCK_TOKENS, _BUDGET, _RESERVED_OUTPUT = 16, 8192, 2048


def packing(lengths: Sequence[tuple[int, int]], pool_tokens: int) -> dict[str, float]:
    """All requests wait from the start. Means are over the iterations in which some still do."""
    limits = Limits(4096, _BUDGET, pool_tokens // _BLOCK_TOKENS, _BLOCK_TOKENS)
    scheduler, sampling = Scheduler(limits), Sampling(vocab_size=len(lengths))
    for number, (prompt, output) in enumerate(lengths):
        scheduler.submit(Request(Key(b"", number), (number,) * prompt, output, sampling))
    running, allocated, filled, computed = [], 0.0, 0, 0
    written: dict[int, int] = {}  # By slot.
    while len(scheduler):
        plan = scheduler.plan(0.0)
        written.update((slot, 0) for slot, _ in plan.admitted)
        written.update((span.slot, span.start + len(span.token_ids)) for span in plan.spans())
        computed += plan.tokens
        if (load := scheduler.load()).waiting:
            running.append(load.running)
            allocated += load.kv_usage * limits.blocks * _BLOCK_TOKENS
            filled += sum(written[slot] for slot in plan.slots)
        scheduler.commit(plan, ConstantRunner().launch(plan))
    reserving = _running_if_reserved(lengths, pool_tokens)
    return {
        "allocated slots that are empty, %": 100 * (1 - filled / allocated),
        "sequences running": fmean(running),
        "sequences running, if each reserved its prompt and 2,048 tokens": reserving,
        "ratio": fmean(running) / reserving,
        "preemptions for 100 requests": 100 * scheduler.evictions / len(lengths),
        "tokens computed again, %": 100 * (computed / sum(prompt + output - 1 for prompt, output in lengths) - 1),
    }


def _running_if_reserved(lengths: Sequence[tuple[int, int]], pool_tokens: int) -> float:
    """In the same order, with each prompt computed in one iteration."""
    ends: list[tuple[int, int]] = []
    now = area = 0
    for prompt, output in lengths:
        size = min(prompt + _RESERVED_OUTPUT, pool_tokens + sum(held for _, held in ends))
        while size > pool_tokens:
            area += len(ends) * (ends[0][0] - now)
            now, freed = heapq.heappop(ends)
            pool_tokens += freed
        pool_tokens -= size
        heapq.heappush(ends, (now + output, size))
    return area / now
