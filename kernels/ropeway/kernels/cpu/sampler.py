"""The sampler, a row to a task, with no sort. `reference.sampler` is its plain twin."""

import math

import numpy as np
from numba import float32, uint64

from ropeway.kernels.cpu.native import Float, Pointer, as_doubles, from_bits, inline, to_bits
from ropeway.kernels.cpu.vector import exp, largest, total
from ropeway.kernels.sampling import (
    GOLDEN,
    IN_PROMPT,
    MAX_TOP_LOGPROBS,
    MIX_1,
    MIX_2,
    NO_TOKEN,
    ONCE_IN_OUTPUT,
    STOPS,
    Real,
    Whole,
)

_REALS, _WHOLES = len(Real), len(Whole)
_DIGIT_BITS = 10  # Three digits cover a float from 0 to 1.
_DIGITS = 1 << _DIGIT_BITS


def scratch_floats(vocab: int) -> int:
    return 2 * _DIGITS + 2 * vocab


@inline
def _mix(z: int) -> int:
    z = (z ^ (z >> uint64(30))) * uint64(MIX_1)
    z = (z ^ (z >> uint64(27))) * uint64(MIX_2)
    return z ^ (z >> uint64(31))  # type: ignore[no-any-return]


@inline
def _floor(
    weights: Pointer, count: int, floor: Float, wanted: float, by_mass: bool, bins: Pointer, rest: Pointer
) -> Float:
    """Going down from the heaviest, the weight at which the count, or the share of the mass, reaches `wanted`.

    Weights under `floor` are left out. A radix select: each pass fixes ten bits, and keeps only the weights that match.
    """
    bits = 0
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        for digit in range(_DIGITS):
            bins[digit] = 0
        for i in range(count):
            if weights[i] >= floor:
                bins[to_bits(weights[i]) >> shift & _DIGITS - 1] += weights[i] if by_mass else float32(1)
        if by_mass and shift == 2 * _DIGIT_BITS:
            mass = 0.0
            for digit in range(_DIGITS):
                mass += bins[digit]
            wanted *= mass
        chosen = -1
        for digit in range(_DIGITS - 1, -1, -1):
            if bins[digit] > 0:
                wanted -= bins[chosen] if chosen >= 0 else 0.0
                chosen = digit
                if bins[digit] >= wanted:
                    break
        bits, kept = bits | chosen << shift, 0
        for i in range(count):
            if to_bits(weights[i]) >> shift == bits >> shift and weights[i] >= floor:
                rest[kept] = weights[i]
                kept += 1
        weights, count = rest, kept
    return from_bits(bits)


@inline
def _draw(weights: Pointer, vocab: int, floor: Float, seed: int, index: int) -> int:
    key = _mix(_mix(uint64(seed)) + uint64(index + 1) * uint64(GOLDEN))
    token, best = NO_TOKEN, 0.0
    for i in range(vocab):
        if weights[i] >= floor:
            uniform = (np.int64(_mix(key + uint64(i + 1) * uint64(GOLDEN)) >> uint64(32)) + 0.5) * 2.0**-32
            # The wait is at least `uniform`, which spares the logarithm for all but a few tokens.
            if weights[i] > best * uniform:
                speed = weights[i] / -math.log1p(-uniform)
                if speed > best:
                    token, best = i, speed
    return token


@inline
def _adjust(
    scores: Pointer, logits: Pointer, vocab: int, marks: Pointer, bias: Pointer, reals: Pointer, early: bool
) -> None:
    repetition = reals[Real.REPETITION_PENALTY.value]
    presence, frequency = reals[Real.PRESENCE_PENALTY.value], reals[Real.FREQUENCY_PENALTY.value]
    for i in range(vocab):
        score, count = logits[i] + bias[i], marks[i] // ONCE_IN_OUTPUT
        if count > 0 or marks[i] & IN_PROMPT:
            score = score / repetition if score > 0 else score * repetition
        if count > 0:
            score -= float32(count) * frequency + presence
        scores[i] = float32(-np.inf) if early and marks[i] & STOPS else score


def choose(
    row: int,
    scratch: Pointer,
    tokens: Pointer,
    logits: Pointer,
    logit_stride: int,
    sample_rows: Pointer,
    positions: Pointer,
    seats: Pointer,
    reals: Pointer,
    wholes: Pointer,
    marks: Pointer,
    bias: Pointer,
    table_width: int,
    last_tokens: Pointer,
) -> None:
    seat, logits = seats[sample_rows[row]], logits + row * logit_stride
    reals, wholes, marks = reals + seat * _REALS, wholes + seat * _WHOLES, marks + seat * table_width
    vocab, index = wholes[Whole.VOCAB_SIZE.value], positions[sample_rows[row]] + 1 - wholes[Whole.PROMPT_TOKENS.value]
    bins, weights, rest = as_doubles(scratch), scratch + 2 * _DIGITS, scratch + 2 * _DIGITS + vocab

    scores = logits
    if wholes[Whole.ADJUSTED.value]:
        scores = weights
        _adjust(scores, logits, vocab, marks, bias + seat * table_width, reals, index < wholes[Whole.MIN_TOKENS.value])
    top, temperature = largest(scores, vocab), reals[Real.TEMPERATURE.value]
    broken = top == -np.inf
    for i in range(vocab):
        broken |= not logits[i] < float32(np.inf)

    token = 0
    if broken:
        token = NO_TOKEN
    elif temperature == 0:
        while scores[token] != top:
            token += 1
    else:
        for i in range(vocab):
            weights[i] = exp((scores[i] - top) / temperature)
        floor = float32(0)
        if 0 < wholes[Whole.TOP_K.value] < vocab:
            floor = _floor(weights, vocab, floor, float(wholes[Whole.TOP_K.value]), False, bins, rest)
        if reals[Real.TOP_P.value] < 1:
            floor = _floor(weights, vocab, floor, np.float64(reals[Real.TOP_P.value]), True, bins, rest)
        token = _draw(weights, vocab, max(floor, reals[Real.MIN_P.value]), wholes[Whole.SEED.value], index)

    tokens[row], last_tokens[seat] = token, max(token, 0)
    if wholes[Whole.ADJUSTED.value] and not broken:
        marks[token] += ONCE_IN_OUTPUT


def logprobs(
    row: int,
    scratch: Pointer,
    out: Pointer,
    top_ids: Pointer,
    top_logprobs: Pointer,
    tokens: Pointer,
    logits: Pointer,
    logit_stride: int,
    sample_rows: Pointer,
    seats: Pointer,
    wholes: Pointer,
) -> None:
    logits, wholes = logits + row * logit_stride, wholes + seats[sample_rows[row]] * _WHOLES
    vocab, wanted = wholes[Whole.VOCAB_SIZE.value], wholes[Whole.TOP_LOGPROBS.value]
    if wanted < 0 or tokens[row] == NO_TOKEN:
        return
    top = largest(logits, vocab)
    for i in range(vocab):
        scratch[i] = exp(logits[i] - top)
    mass = 0.0
    for start in range(0, vocab, 256):  # One long float32 sum would lose the tail.
        mass += total(scratch + start, min(256, vocab - start))
    log_total = float32(math.log(mass))
    out[row] = logits[tokens[row]] - top - log_total

    ids, kept = top_ids + row * MAX_TOP_LOGPROBS, 0
    for i in range(vocab if wanted else 0):
        if kept < wanted or logits[i] > logits[ids[kept - 1]]:
            kept = min(kept + 1, wanted)
            at = kept - 1
            while at > 0 and logits[i] > logits[ids[at - 1]]:
                ids[at] = ids[at - 1]
                at -= 1
            ids[at] = i
    for at in range(kept):
        top_logprobs[row * MAX_TOP_LOGPROBS + at] = logits[ids[at]] - top - log_total
