"""The share of a run's prompt tokens that each tier gave, beside the most that any cache could."""

from collections.abc import Sequence

from ropeway.loadtest.records import Record
from ropeway.loadtest.simulator.machine import BLOCK_TOKENS
from ropeway.loadtest.simulator.worker import VirtualWorker
from ropeway.loadtest.workload import Row
from ropeway.worker.scheduling.cache.holdings import Tier


def hit_rates(rows: Sequence[Row], records: Sequence[Record], workers: Sequence[VirtualWorker]) -> dict[str, float]:
    """The slower tiers' figures include what preempted sequences load, which the device's then lacks."""
    prompt_tokens = sum(row.prompt_tokens for row in rows)
    host = sum(worker.loaded_tokens(Tier.HOST) for worker in workers)
    disk = sum(worker.loaded_tokens(Tier.DISK) for worker in workers)
    device = max(0, sum(record.cached_tokens for record in records) - host - disk)
    tokens = {"device": device, "host": host, "disk": disk, "ceiling": _reusable_tokens(rows)}
    return {name: count / prompt_tokens for name, count in tokens.items()}


def _reusable_tokens(rows: Sequence[Row]) -> int:
    """Count the prompt tokens that one worker would find cached, if it never evicted and ran the rows in turn."""
    longest: dict[tuple[int, int], int] = {}  # By a hash of what comes before it and its id, a segment's tokens.
    total = 0
    for index, row in enumerate(rows):
        shared = 0
        before = hash(row.tenant)
        for segment in row.prefix:
            known = longest.get((before, segment.id), 0)
            longest[before, segment.id] = max(known, segment.tokens)
            shared += min(known, segment.tokens)
            before = hash((before, segment))
        if row.turn:  # An answer's last token is never computed.
            shared = rows[index - 1].prompt_tokens + rows[index - 1].output_tokens - 1
        total += min(shared, row.prompt_tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS
    return total
