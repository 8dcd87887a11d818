"""How an iteration's spare tokens are divided among prompts."""

from ropeway.worker.scheduling.sequence import Sequence


def share_budget(budget: int, prefills: list[Sequence]) -> dict[Sequence, int]:
    """Half to the oldest, so that a long prompt ends; the rest to the nearest done, so that short ones pass it."""
    if not prefills or not budget:
        return {}
    oldest = prefills[0]
    shares = {oldest: min(oldest.prefill_left, -(-budget // 2))}
    budget -= shares[oldest]
    for sequence in sorted(prefills, key=lambda sequence: sequence.prefill_left):
        if not budget:
            break
        had = shares.get(sequence, 0)
        shares[sequence] = min(sequence.prefill_left, had + budget)
        budget -= shares[sequence] - had
    return shares
