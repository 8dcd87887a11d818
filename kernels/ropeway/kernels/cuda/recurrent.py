"""The convolution and the recurrence of Gated DeltaNet. A token at a time, so any chunking gives the same bits."""
# mypy: disable-error-code="untyped-decorator"

import math

import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.interface import DELTA_NORM_EPS, Batch, Decay, RecurrentState

_COLUMNS = 1024
_VALUES_PER_PROGRAM = 32
_NORM_EPS = tl.constexpr(DELTA_NORM_EPS)


def convolve(x: Tensor, weight: Tensor, state: RecurrentState, batch: Batch) -> Tensor:
    """Tokens run side by side, so the state is written by a second launch, once the first has read it."""
    (rows, channels), kept = x.shape, len(weight) - 1
    out = x.new_empty(rows, channels)
    grid = rows, triton.cdiv(channels, _COLUMNS)
    operands = x, x.stride(0), state.inputs, state.inputs.stride(0), batch.positions, batch.slots
    _convolve[grid](out, weight, *operands, kept, channels, _COLUMNS, enable_fp_fusion=False)
    _keep_inputs[grid](
        *operands, (batch.counts, batch.query_starts) if batch.drafts else None, kept, channels, _COLUMNS
    )
    return out


def delta_rule(
    qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, batch: Batch, *, decodes_only: bool = False
) -> Tensor:
    """With `decodes_only`, the rows and the states of prefill chunks are left to the caller."""
    _, heads, key_dim, value_dim = state.memories.shape
    out = qkv.new_empty(len(qkv), heads * value_dim)
    values = math.gcd(value_dim, _VALUES_PER_PROGRAM)
    sequences = batch.decodes if decodes_only else batch.decodes + batch.chunks
    _delta_rule[sequences, heads, value_dim // values](
        out,
        qkv,
        qkv.stride(0),
        gates,
        gates.stride(0),
        decay.rate,
        decay.bias,
        state.memories,
        state.memories.stride(0),
        batch.counts,
        batch.query_starts,
        batch.positions,
        batch.slots,
        KEY_HEADS=(qkv.shape[1] - heads * value_dim) // (2 * key_dim),
        HEADS=heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEYS=triton.next_power_of_2(key_dim),
        VALUES=values,
        DECODES_ONLY=decodes_only,
        DRAFTS=batch.drafts,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def read_gates(strength: tl.tensor, step: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tuple:
    """Return how strongly a token writes, and the logarithm of its decay."""
    step = step.to(tl.float32) + bias
    softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
    return 1 / (1 + tl.exp(-strength.to(tl.float32))), -rate * softplus


@triton.jit
def _convolve(
    out: tl.tensor,
    weight: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    KEPT: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < CHANNELS
    position, slot = tl.load(positions + row), tl.load(slots + row)
    history += slot.to(tl.int64) * history_stride
    sums = tl.zeros((COLUMNS,), tl.float32)
    for back in tl.static_range(KEPT + 1):
        in_batch = tl.load(slots + row - back, row >= back, -1) == slot
        wanted = inside & (position >= back)
        fresh = tl.load(x + (row - back) * x_stride + columns, wanted & in_batch, 0.0).to(tl.float32)
        stored = tl.load(history + (position + KEPT - back) % KEPT * CHANNELS + columns, wanted & ~in_batch, 0.0)
        sums += tl.where(in_batch, fresh, stored) * tl.load(weight + (KEPT - back) * CHANNELS + columns, inside)
    tl.store(out + row * CHANNELS + columns, sums / (1 + tl.exp(-sums)), inside)


@triton.jit
def _keep_inputs(
    x: tl.tensor,
    x_stride: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    drafted: tl.tuple,
    KEPT: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Keep a sequence's last rows. Of a decode with drafts, keep only the first."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    slot = tl.load(slots + row)
    is_kept = tl.load(slots + row + KEPT, row + KEPT < tl.num_programs(0), -1) != slot
    if drafted is not None:
        counts, starts = drafted
        is_first = tl.load(slots + row - 1, row > 0, -1) != slot
        is_kept = tl.where(row < tl.load(starts + tl.load(counts)), is_first, is_kept)
    wanted = (columns < CHANNELS) & is_kept
    history += slot.to(tl.int64) * history_stride + tl.load(positions + row) % KEPT * CHANNELS
    tl.store(history + columns, tl.load(x + row * x_stride + columns, wanted), wanted)


@triton.jit
def _delta_rule(
    out: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    memories: tl.tensor,
    memories_stride: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DECODES_ONLY: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    """Some columns of one head's memory stay in registers while the sequence's tokens pass."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    if sequence >= tl.load(counts) + (0 if DECODES_ONLY else tl.load(counts + 1)):
        return
    first_row, end_row = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1).to(tl.int64)
    keys, values = tl.arange(0, KEYS)[:, None], tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    real = keys < KEY_DIM
    memories += tl.load(slots + first_row).to(tl.int64) * memories_stride + (head * KEY_DIM + keys) * VALUE_DIM + values
    memory = tl.load(memories, real & (tl.load(positions + first_row) > 0), 0.0)
    rate, bias = tl.load(decay_rate + head), tl.load(decay_bias + head)
    own_keys = head // (HEADS // KEY_HEADS) * KEY_DIM + keys
    stored_row = tl.where(sequence < tl.load(counts), first_row, end_row - 1)  # If the batch has drafts.
    for row in range(first_row, end_row):
        token = qkv + row * qkv_stride
        query = tl.load(token + own_keys, real, 0.0).to(tl.float32)
        key = tl.load(token + KEY_HEADS * KEY_DIM + own_keys, real, 0.0).to(tl.float32)
        value = tl.load(token + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values).to(tl.float32)
        query *= tl.rsqrt((tl.sum(query * query, 0, keep_dims=True) + _NORM_EPS) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key, 0, keep_dims=True) + _NORM_EPS)
        own_gates = gates + row * gates_stride + head
        beta, log_decay = read_gates(tl.load(own_gates), tl.load(own_gates + HEADS), rate, bias)
        memory *= tl.exp(log_decay)
        memory += key * ((value - tl.sum(memory * key, 0, keep_dims=True)) * beta)
        tl.store(out + (row * HEADS + head) * VALUE_DIM + values, tl.sum(memory * query, 0, keep_dims=True))
        if DRAFTS:
            tl.store(memories, memory, real & (row == stored_row))
    if not DRAFTS:
        tl.store(memories, memory, real)
