"""Log-probabilities of the raw logits, in stages like the sampler's."""

import math

from numba import float32

from ropeway.kernels.cpu.native import Pointer, inline
from ropeway.kernels.cpu.sampler_blocks import BLOCK, blocks_of, mass_of, note_maxima, weigh, work_of
from ropeway.kernels.cpu.tasks import aligned_share
from ropeway.kernels.cpu.vector import largest
from ropeway.kernels.sampling import NO_TOKEN, SAMPLED_WIDTH, IntParam

_INT_PARAMS = len(IntParam)
MAXIMA, WEIGH, REPORT = (1 << stage for stage in range(3))
STAGES = {MAXIMA: True, WEIGH: True, REPORT: False}  # Whether the tokens can be shared out.


@inline
def _most_likely(ids: Pointer, wanted: int, logits: Pointer, maxima: Pointer, vocab: int) -> int:
    """Write the ids of the largest logits, in order, and return their number."""
    kept = 0
    for block in range(blocks_of(vocab) if wanted else 0):
        if kept == wanted and not maxima[block] > logits[ids[kept - 1]]:
            continue
        for i in range(block * BLOCK, min((block + 1) * BLOCK, vocab)):
            if kept < wanted or logits[i] > logits[ids[kept - 1]]:
                kept = min(kept + 1, wanted)
                at = kept - 1
                while at > 0 and logits[i] > logits[ids[at - 1]]:
                    ids[at] = ids[at - 1]
                    at -= 1
                ids[at] = i
    return kept


def logprobs(
    task: int,
    scratch: Pointer,
    stages: int,
    parts: int,
    work: Pointer,
    work_stride: int,  # 0 if the work is in `scratch`.
    out: Pointer,
    top_ids: Pointer,
    top_logprobs: Pointer,
    tokens: Pointer,
    token_stride: int,
    logits: Pointer,
    logit_stride: int,
    sample_slots: Pointer,
    int_params: Pointer,
) -> None:
    row, part = divmod(task, 1 if stages == REPORT else parts)
    logits, int_params = logits + row * logit_stride, int_params + sample_slots[row] * _INT_PARAMS
    vocab, wanted = int_params[IntParam.VOCAB_SIZE.value], int_params[IntParam.TOP_LOGPROBS.value]
    token = tokens[row * token_stride]
    if wanted < 0 or token == NO_TOKEN:
        return
    first, count = aligned_share(vocab, part, parts, BLOCK)
    _, _, maxima, _, totals, weights = work_of(work + row * work_stride if work_stride else scratch, parts, vocab)

    if stages & MAXIMA:
        note_maxima(maxima, logits, first, count)
    if stages == MAXIMA:
        return
    top = largest(maxima, blocks_of(vocab))
    if stages & WEIGH:
        weigh(weights, totals, logits, first, count, top, float32(1))
    if stages & REPORT:
        log_total = float32(math.log(mass_of(totals, vocab)))
        out[row * SAMPLED_WIDTH] = logits[token] - top - log_total
        ids = top_ids + row * SAMPLED_WIDTH
        for at in range(_most_likely(ids, wanted, logits, maxima, vocab)):
            top_logprobs[row * SAMPLED_WIDTH + at] = logits[ids[at]] - top - log_total
