"""The sampler, with no sort. `reference.sampler` is its plain twin.

A row goes through stages, which pass their results on in its `work`. If there are rows enough for the threads, one task
takes a row through them all. Otherwise each stage is a launch, and a row's tokens are shared among `parts` tasks.
"""

import math

import numpy as np
from numba import float32, uint64

from ropeway.kernels.cpu.native import Float, Pointer, as_doubles, inline, to_bits
from ropeway.kernels.cpu.sampler_blocks import BLOCK, PART_DOUBLES, blocks_of, mass_of, note_maxima, weigh, work_of
from ropeway.kernels.cpu.tasks import aligned_share
from ropeway.kernels.cpu.vector import LANES, keep_lanes, largest, total
from ropeway.kernels.sampling import (
    GOLDEN,
    IN_PROMPT,
    MIX_1,
    MIX_2,
    NO_MASK,
    NO_TOKEN,
    ONCE_IN_OUTPUT,
    SAMPLED_WIDTH,
    STOPS,
    FloatParam,
    IntParam,
)

_FLOAT_PARAMS, _INT_PARAMS = len(FloatParam), len(IntParam)
_DIGIT_BITS = 10  # Three digits cover a float from 0 to 1.
_DIGITS = 1 << _DIGIT_BITS


# Each stage is a bit. Those that take a row as a whole only look at summaries, and at the blocks that these point to.
SCORE, WEIGH, FLOOR, DRAW, PICK = (1 << stage for stage in range(5))
STAGES = {SCORE: True, WEIGH: True, FLOOR: False, DRAW: True, PICK: False}  # Whether the tokens can be shared out.
_BROKEN, _SPEED, _TOKEN = range(PART_DOUBLES)


def scratch_floats(vocab: int) -> int:
    return 2 * _DIGITS + vocab + vocab % 2


@inline
def _mix(z: int) -> int:
    z = (z ^ (z >> uint64(30))) * uint64(MIX_1)
    z = (z ^ (z >> uint64(27))) * uint64(MIX_2)
    return z ^ (z >> uint64(31))  # type: ignore[no-any-return]


@inline
def _mass(weights: Pointer, count: int) -> float:
    mass = 0.0
    for start in range(0, count, BLOCK):
        mass += total(weights + start, min(BLOCK, count - start))
    return mass


@inline
def _shortlist(out: Pointer, weights: Pointer, heaviest: Pointer, vocab: int, least: Float) -> int:
    kept = 0
    for block in range(blocks_of(vocab)):
        if heaviest[block] >= least:
            for i in range(block * BLOCK, min((block + 1) * BLOCK, vocab)):
                if weights[i] >= least:
                    out[kept] = weights[i]
                    kept += 1
    return kept


@inline
def _select(weights: Pointer, count: int, wanted: float, by_mass: bool, bins: Pointer) -> Float:
    """Going down from the heaviest, the weight at which the count, or the mass, reaches `wanted`.

    A radix select: each pass fixes ten bits of it, and keeps only the weights that match.
    """
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        for digit in range(_DIGITS):
            bins[digit] = 0
        for i in range(count):
            bins[to_bits(weights[i]) >> shift & _DIGITS - 1] += weights[i] if by_mass else float32(1)
        chosen = -1
        for digit in range(_DIGITS - 1, -1, -1):
            if bins[digit] > 0:
                wanted -= bins[chosen] if chosen >= 0 else 0.0
                chosen = digit
                if bins[digit] >= wanted:
                    break
        kept = 0
        for i in range(count):
            if to_bits(weights[i]) >> shift & _DIGITS - 1 == chosen:
                weights[kept] = weights[i]
                kept += 1
        count = kept
    return weights[0]


@inline
def _floor(
    weights: Pointer, heaviest: Pointer, totals: Pointer, vocab: int, top_k: int, top_p: Float, scratch: Pointer
) -> Float:
    """The least weight that top-k and top-p keep. A cheap bound first leaves each search few to look at."""
    bins, rest, blocks = as_doubles(scratch), scratch + 2 * _DIGITS, blocks_of(vocab)
    floor, limited = float32(0), 0 < top_k < vocab
    if limited:
        # Each of k stretches has a weight as large as the least of their maxima.
        candidates, count = (heaviest, blocks) if top_k <= blocks else (weights, vocab)
        floor, stretch = float32(1), count // top_k
        for start in range(0, top_k * stretch, stretch):
            floor = min(floor, largest(candidates + start, stretch))
        floor = _select(rest, _shortlist(rest, weights, heaviest, vocab, floor), float(top_k), False, bins)
    if top_p < 1:
        mass = _mass(rest, _shortlist(rest, weights, heaviest, vocab, floor)) if limited else mass_of(totals, vocab)
        # Weights below this cannot add up to the share that is dropped.
        floor = max(floor, float32((1 - top_p) * mass / vocab / 2))
        floor = _select(rest, _shortlist(rest, weights, heaviest, vocab, floor), top_p * mass, True, bins)
    return floor


@inline
def _draw(weights: Pointer, heaviest: Pointer, first: int, end: int, floor: Float, key: int) -> tuple[float, int]:
    """Return the best speed among these tokens, and the first token that has it."""
    token, best = NO_TOKEN, 0.0
    for start in range(first, end, BLOCK):
        for i in range(start, min(start + BLOCK, end) if heaviest[start // BLOCK] >= floor else start):
            if weights[i] >= floor:
                uniform = (np.int64(_mix(key + uint64(i + 1) * uint64(GOLDEN)) >> uint64(32)) + 0.5) * 2.0**-32
                # The wait is at least `uniform`, which spares the logarithm for all but a few tokens.
                if weights[i] > best * uniform:
                    speed = weights[i] / -math.log1p(-uniform)
                    if speed > best:
                        token, best = i, speed
    return best, token


@inline
def _fastest(findings: Pointer, parts: int) -> int:
    best = findings
    for part in range(1, parts):
        if findings[part * PART_DOUBLES + _SPEED] > best[_SPEED]:
            best = findings + part * PART_DOUBLES
    return int(best[_TOKEN])


@inline
def _first_of_largest(scores: Pointer, maxima: Pointer, top: Float) -> int:
    token = 0
    while maxima[token // BLOCK] != top:
        token += BLOCK
    while scores[token] != top:
        token += 1
    return token


@inline
def _adjust(
    scores: Pointer,
    logits: Pointer,
    vocab: int,
    token_stats: Pointer,
    bias: Pointer,
    float_params: Pointer,
    early: bool,
) -> None:
    repetition = float_params[FloatParam.REPETITION_PENALTY.value]
    presence, frequency = (
        float_params[FloatParam.PRESENCE_PENALTY.value],
        float_params[FloatParam.FREQUENCY_PENALTY.value],
    )
    for i in range(vocab):
        # Selections in place of branches, so that the loop vectorises.
        score, count = logits[i] + bias[i], float32(np.int32(token_stats[i] // ONCE_IN_OUTPUT))
        repeated = score / repetition if score > 0 else score * repetition
        score = repeated if (count > 0) | (token_stats[i] & IN_PROMPT != 0) else score
        score -= count * frequency + (presence if count > 0 else float32(0))
        scores[i] = float32(-np.inf) if early & (token_stats[i] & STOPS != 0) else score


@inline
def _apply_mask(out: Pointer, scores: Pointer, vocab: int, mask: Pointer) -> None:
    """Copy the scores, with -inf for the tokens that are not allowed. `out` may be `scores`."""
    for start in range(0, vocab - vocab % LANES, LANES):
        keep_lanes(out + start, scores + start, mask[start // 32] >> start % 32)
    for i in range(vocab - vocab % LANES, vocab):
        out[i] = scores[i] if mask[i // 32] >> i % 32 & 1 else float32(-np.inf)


def choose(
    task: int,
    scratch: Pointer,
    stages: int,
    parts: int,
    work: Pointer,
    work_stride: int,  # 0 if the work follows in `scratch`, where it stays in the cache.
    tokens: Pointer,
    logits: Pointer,
    logit_stride: int,
    positions: Pointer,
    sample_slots: Pointer,
    float_params: Pointer,
    int_params: Pointer,
    token_stats: Pointer,
    bias: Pointer,
    table_width: int,
    last_tokens: Pointer,
    mask_numbers: Pointer,
    masks: Pointer,
    mask_stride: int,  # 0 if the batch has no masks.
) -> None:
    row, part = divmod(task, parts if stages & (SCORE | WEIGH | DRAW) else 1)
    slot, logits = sample_slots[row], logits + row * logit_stride
    float_params, int_params = float_params + slot * _FLOAT_PARAMS, int_params + slot * _INT_PARAMS
    token_stats, bias = token_stats + slot * table_width, bias + slot * table_width
    vocab, temperature = int_params[IntParam.VOCAB_SIZE.value], float_params[FloatParam.TEMPERATURE.value]
    index = positions[row] + 1 - int_params[IntParam.PROMPT_TOKENS.value]
    first, count = aligned_share(vocab, part, parts, BLOCK)
    work = work + row * work_stride if work_stride else scratch + 2 * _DIGITS + vocab + vocab % 2
    floor, findings, maxima, heaviest, totals, weights = work_of(work, parts, vocab)
    own = findings + part * PART_DOUBLES
    adjusted = int_params[IntParam.ADJUSTED.value] != 0
    masked = mask_stride != 0 and mask_numbers[row] != NO_MASK
    scores = weights if adjusted or masked else logits

    if stages & SCORE:
        if adjusted:
            early = index < int_params[IntParam.MIN_TOKENS.value]
            _adjust(weights + first, logits + first, count, token_stats + first, bias + first, float_params, early)
        if masked:
            mask = masks + mask_numbers[row] * mask_stride + first // 32
            _apply_mask(weights + first, (weights if adjusted else logits) + first, count, mask)
        note_maxima(maxima, scores, first, count)
        broken, own_logits = False, logits + first
        for i in range(count):
            broken |= not own_logits[i] < float32(np.inf)
        own[_BROKEN] = broken
    if stages == SCORE:
        return

    top = largest(maxima, blocks_of(vocab))
    broken = top == -np.inf
    for each in range(parts):
        broken |= findings[each * PART_DOUBLES + _BROKEN] != 0
    if temperature != 0 and not broken:
        if stages & WEIGH:
            weigh(weights, totals, scores, first, count, top, temperature)
            note_maxima(heaviest, weights, first, count)
        if stages & FLOOR:
            top_k, top_p = int_params[IntParam.TOP_K.value], float_params[FloatParam.TOP_P.value]
            least = _floor(weights, heaviest, totals, vocab, top_k, top_p, scratch)
            floor[0] = max(least, float_params[FloatParam.MIN_P.value])
        if stages & DRAW:
            key = _mix(_mix(uint64(int_params[IntParam.SEED.value])) + uint64(index + 1) * uint64(GOLDEN))
            own[_SPEED], own[_TOKEN] = _draw(weights, heaviest, first, first + count, floor[0], key)

    if stages & PICK:
        token = NO_TOKEN
        if not broken:
            token = _first_of_largest(scores, maxima, top) if temperature == 0 else _fastest(findings, parts)
        tokens[row * SAMPLED_WIDTH] = token
        last_tokens[slot] = max(token, 0)
        if adjusted and not broken:
            token_stats[token] += ONCE_IN_OUTPUT
