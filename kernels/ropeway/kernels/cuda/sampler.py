"""Sampling in three launches, the first two over slices of the vocabulary so that one row spreads across the GPU.

`_scan` finds each slice's best token, which is all that a greedy row needs. `_weigh` draws among each slice's tokens,
or under top-k or top-p shortlists them. `_choose` combines the slices. To score given tokens, `_score` follows `_scan`.

A batch without masks passes None for them, and gets builds with no trace of them.
"""
# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels import sampling
from ropeway.kernels.cuda.filters import filtered_winner, mass_of, nominate
from ropeway.kernels.cuda.gumbel import noise_key, winner
from ropeway.kernels.cuda.ranks import LOWEST, id_of, next_best, rank, value_of
from ropeway.kernels.cuda.scores import (
    ADJUSTED,
    MIN_P,
    ONCE_IN_OUTPUT,
    SEED,
    TEMPERATURE,
    TOP_LOGPROBS,
    TOP_P,
    Masks,
    Slot,
    Slots,
    apply_mask,
    read_scores,
    slot_of,
)
from ropeway.kernels.interface import SampleBatch
from ropeway.kernels.sampling import MAX_TOP_LOGPROBS, Output, Sampled, SamplingTable

_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
_SLICE = tl.constexpr(4096)
_TOP = tl.constexpr(MAX_TOP_LOGPROBS)
_TOP_PADDED = tl.constexpr(triton.next_power_of_2(MAX_TOP_LOGPROBS))
_NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
_NAN_BITS = tl.constexpr(0x7FC00000)
_OUT_WIDTH = tl.constexpr(sampling.SAMPLED_WIDTH)
_OUT_TOKEN = tl.constexpr(Output.TOKEN.value)
_OUT_LOGPROB = tl.constexpr(Output.LOGPROB.value)
_OUT_TOP_IDS = tl.constexpr(Output.TOP_IDS.value)
_OUT_TOP_LOGPROBS = tl.constexpr(Output.TOP_LOGPROBS.value)


class Findings(NamedTuple):
    """What the launches hand on. A row fills only the parts that its settings call for."""

    best: tl.tensor  # [samples, slices], the rank of the best score
    top: tl.tensor  # [samples, slices, MAX_TOP_LOGPROBS], ranks of the best raw logits; always the first
    softmax_sums: tl.tensor  # [samples, slices], relative to the slice's best raw logit
    winners: tl.tensor  # [samples, slices], the rank of the winner of the draw
    masses: tl.tensor  # [samples, slices]
    shortlists: tl.tensor  # [samples, vocab], ranks of weights
    lengths: tl.tensor  # [samples], of the shortlists


def sample(logits: Tensor, table: SamplingTable, batch: SampleBatch) -> Sampled:
    samples, width = logits.shape
    slices = triton.cdiv(width, _SLICE.value)
    out = Sampled.allocate(samples, logits.device)
    shared = _shared_arguments(logits, table, batch, slices, shortlist=width)
    masks = None if batch.masks is None else Masks(batch.mask_numbers, batch.masks)
    _scan[samples, slices](masks, *shared, **_OPTIONS)
    _weigh[samples, slices](masks, *shared, maxnreg=128, **_OPTIONS)  # Left to choose, the assembler spills.
    _choose[(samples,)](out.packed, *shared, **_OPTIONS)
    return out


def score(logits: Tensor, table: SamplingTable, slots: Tensor, tokens: Tensor) -> Sampled:
    samples, width = logits.shape
    slices = triton.cdiv(width, _SLICE.value)
    out = Sampled.allocate(samples, logits.device)
    batch = SampleBatch(slots, positions=slots)  # Only a draw or an adjustment depends on the position.
    shared = _shared_arguments(logits, table, batch, slices, shortlist=1)
    _scan[samples, slices](None, *shared, **_OPTIONS)
    _score[(samples,)](out.packed, tokens, *shared, **_OPTIONS)
    return out


def _shared_arguments(
    logits: Tensor, table: SamplingTable, batch: SampleBatch, slices: int, shortlist: int
) -> tuple[object, ...]:
    """Return the arguments that every kernel here ends with."""
    samples, width = logits.shape
    slots = Slots(
        batch.slots,
        batch.positions,
        table.float_params,
        table.int_params,
        table.token_stats,
        table.bias,
        table.last_tokens,
    )
    found = Findings(
        best=logits.new_empty(samples, slices, dtype=torch.int64),
        top=logits.new_empty(samples, slices, MAX_TOP_LOGPROBS, dtype=torch.int64),
        softmax_sums=logits.new_empty(samples, slices, dtype=torch.float32),
        winners=logits.new_empty(samples, slices, dtype=torch.int64),
        masses=logits.new_empty(samples, slices, dtype=torch.int64),
        shortlists=logits.new_empty(samples, shortlist, dtype=torch.int64),
        lengths=logits.new_empty(samples, dtype=torch.int32),
    )
    return found, logits, logits.stride(0), slots, width, table.token_stats.shape[1], slices


@triton.jit
def _scan(
    masks: Masks,
    found: Findings,
    logits: tl.tensor,
    stride: tl.tensor,
    slots: Slots,
    WIDTH: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    cell, ids = row * SLICES + tl.program_id(1), tl.program_id(1) * _SLICE + tl.arange(0, _SLICE)
    slot = slot_of(slots, row, TABLE_WIDTH)
    raw, scores = read_scores(logits + row * stride, slot, ids, WIDTH, TABLE_WIDTH)

    ranks = rank(raw, ids)
    top = tl.max(ranks)
    best = top
    if masks is not None:
        best = tl.max(rank(apply_mask(scores, masks, row, ids, TABLE_WIDTH), ids))
    elif tl.load(slot.int_params + ADJUSTED) != 0:
        best = tl.max(rank(scores, ids))
    tl.store(found.best + cell, best)
    tl.store(found.top + cell * _TOP, top)
    tl.store(found.lengths + row, 0)

    wanted = tl.load(slot.int_params + TOP_LOGPROBS).to(tl.int32)
    if wanted >= 0:
        tl.store(found.softmax_sums + cell, tl.sum(tl.where(raw > -float("inf"), tl.exp(raw - value_of(top)), 0.0)))
        for place in range(1, wanted):
            top = next_best(ranks, top)
            tl.store(found.top + cell * _TOP + place, top)


@triton.jit
def _weigh(
    masks: Masks,
    found: Findings,
    logits: tl.tensor,
    stride: tl.tensor,
    slots: Slots,
    WIDTH: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    cell, ids = row * SLICES + tl.program_id(1), tl.program_id(1) * _SLICE + tl.arange(0, _SLICE)
    slot = slot_of(slots, row, TABLE_WIDTH)
    temperature, top_p = tl.load(slot.float_params + TEMPERATURE), tl.load(slot.float_params + TOP_P)
    if temperature == 0:
        return
    peak = value_of(tl.max(_across_slices(found.best, row, LOWEST, SLICES, 1)))
    if tl.abs(peak) == float("inf"):
        return

    _, scores = read_scores(logits + row * stride, slot, ids, WIDTH, TABLE_WIDTH)
    if masks is not None:
        scores = apply_mask(scores, masks, row, ids, TABLE_WIDTH)
    weights = tl.where(scores == peak, 1.0, tl.exp((scores - peak) / temperature))
    if (slot.top_k > 0) | (top_p < 1):
        tl.store(found.masses + cell, tl.sum(mass_of(weights)))
        nominate(found.shortlists + row * WIDTH, found.lengths + row, weights, ids, slot.top_k, top_p, slot.vocab)
    else:
        key = noise_key(tl.load(slot.int_params + SEED), slot.output_index)
        tl.store(found.winners + cell, winner(weights, ids, tl.load(slot.float_params + MIN_P), key))


@triton.jit
def _choose(
    out: tl.tensor,
    found: Findings,
    logits: tl.tensor,
    stride: tl.tensor,
    slots: Slots,
    WIDTH: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    out += row * _OUT_WIDTH
    slot = slot_of(slots, row, TABLE_WIDTH)
    best = tl.max(_across_slices(found.best, row, LOWEST, SLICES, 1))
    slice_tops = _across_slices(found.top, row, LOWEST, SLICES, _TOP)
    peak = value_of(tl.max(slice_tops))
    if (tl.abs(peak) == float("inf")) | (tl.abs(value_of(best)) == float("inf")):
        tl.store(out + _OUT_TOKEN, _NO_TOKEN)
        tl.store(slot.last_token, 0)
        return

    if tl.load(slot.float_params + TEMPERATURE) != 0:
        best = _drawn(found, row, slot, WIDTH, SLICES)
    token = id_of(best)
    tl.store(out + _OUT_TOKEN, token)
    tl.store(slot.last_token, token)
    if tl.load(slot.int_params + ADJUSTED) != 0:
        tl.store(slot.token_stats + token, tl.load(slot.token_stats + token) + ONCE_IN_OUTPUT)

    wanted = tl.load(slot.int_params + TOP_LOGPROBS).to(tl.int32)
    if wanted >= 0:
        _write_logprobs(out, found, row, logits + row * stride + token, slice_tops, peak, wanted, SLICES)


@triton.jit
def _score(
    out: tl.tensor,
    tokens: tl.tensor,
    found: Findings,
    logits: tl.tensor,
    stride: tl.tensor,
    slots: Slots,
    WIDTH: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    out += row * _OUT_WIDTH
    slice_tops = _across_slices(found.top, row, LOWEST, SLICES, _TOP)
    peak = value_of(tl.max(slice_tops))
    if tl.abs(peak) == float("inf"):
        tl.store(out + _OUT_LOGPROB, _NAN_BITS)
        return
    wanted = tl.load(slot_of(slots, row, TABLE_WIDTH).int_params + TOP_LOGPROBS).to(tl.int32)
    _write_logprobs(out, found, row, logits + row * stride + tl.load(tokens + row), slice_tops, peak, wanted, SLICES)


@triton.jit
def _write_logprobs(
    out: tl.tensor,
    found: Findings,
    row: tl.tensor,
    logit: tl.tensor,
    slice_tops: tl.tensor,
    peak: tl.tensor,
    wanted: tl.tensor,
    SLICES: tl.constexpr,
) -> None:
    """Write the log-probability of the token whose logit is pointed to, and those of the `wanted` likeliest."""
    sums = _across_slices(found.softmax_sums, row, 0.0, SLICES, 1)
    log_sum = tl.log(tl.sum(tl.where(sums > 0, sums * tl.exp(value_of(slice_tops) - peak), 0.0)))
    logprob = tl.load(logit).to(tl.float32) - peak - log_sum
    tl.store(out + _OUT_LOGPROB, logprob.to(tl.int32, bitcast=True))

    slices, places = _slice_numbers(SLICES)[:, None], tl.arange(0, _TOP_PADDED)[None, :]
    filled = (slices < SLICES) & (places < wanted)
    candidates = tl.load(found.top + (row * SLICES + slices) * _TOP + places, filled, LOWEST)
    top = tl.max(slice_tops)
    for place in range(wanted):
        tl.store(out + _OUT_TOP_IDS + place, id_of(top))
        tl.store(out + _OUT_TOP_LOGPROBS + place, (value_of(top) - peak - log_sum).to(tl.int32, bitcast=True))
        top = next_best(candidates, top)


@triton.jit
def _drawn(found: Findings, row: tl.tensor, slot: Slot, WIDTH: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    top_p = tl.load(slot.float_params + TOP_P)
    if (slot.top_k > 0) | (top_p < 1):
        shortlist, length = found.shortlists + row * WIDTH, tl.load(found.lengths + row)
        mass = tl.sum(_across_slices(found.masses, row, 0, SLICES, 1))
        key = noise_key(tl.load(slot.int_params + SEED), slot.output_index)
        best = filtered_winner(shortlist, length, mass, slot.top_k, top_p, tl.load(slot.float_params + MIN_P), key)
    else:
        best = tl.max(_across_slices(found.winners, row, LOWEST, SLICES, 1))
    return best


@triton.jit
def _across_slices(
    part: tl.tensor, row: tl.tensor, PADDING: tl.constexpr, SLICES: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    slices = _slice_numbers(SLICES)
    return tl.load(part + (row * SLICES + slices) * STRIDE, slices < SLICES, PADDING)


@triton.jit
def _slice_numbers(SLICES: tl.constexpr) -> tl.tensor:
    return tl.arange(0, triton.next_power_of_2(SLICES))
