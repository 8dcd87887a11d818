"""Gated DeltaNet's prefill on the tensor cores, in the chunked form of Yang et al. (arXiv 2412.06464, section 3).

A prompt is cut into tiles of 64 tokens. Let S be a head's memory before a tile, and let q and k be normalised. Let
D[i, j] be the decay from token j to token i, and d[i] that from S to token i. What the tile's tokens write is

    U = (I + A)^-1 diag(beta) (V - diag(d) K S),  where A[i, j] = beta[i] D[i, j] (k[i] . k[j]) for j < i.

Its outputs are diag(d) Q S + P U, where P[i, j] = D[i, j] (q[i] . k[j]) for j <= i. The inverse and P do not depend on
S, so one launch makes them for all tiles at once. A second carries S through the tiles in order.

The rounding depends on where tiles begin, so this form is not batch-invariant.
"""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.cuda.chunk_tiles import locate_tile, most_tiles, tile_number
from ropeway.kernels.cuda.gpu import MAX_REGISTERS, Gpu
from ropeway.kernels.cuda.recurrent import read_gates
from ropeway.kernels.interface import DELTA_NORM_EPS, Batch, Decay, RecurrentState

_LEVELS = tl.constexpr(6)
_TILE = tl.constexpr(2**_LEVELS.value)
_VALUES_PER_PROGRAM = 32
_NARROWEST = 16  # Of a tensor core's operand.
_NORM_EPS = tl.constexpr(DELTA_NORM_EPS)
# The factors of each token in each head. They carry the norms, so the tensor cores read q and k with no new rounding.
_OF_QUERY, _OF_KEY, _OF_WRITE, _OF_MEMORY, _FACTORS = (tl.constexpr(number) for number in range(5))


def prefill(
    out: Tensor, qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, batch: Batch, gpu: Gpu
) -> None:
    """Fill the rows of `out` that follow the decodes, and update the memories of those sequences."""
    _, heads, key_dim, value_dim = state.memories.shape
    inverses, overlaps = (qkv.new_empty(len(qkv), heads, _TILE.value) for _ in range(2))
    factors = qkv.new_empty(len(qkv), heads, _FACTORS.value, dtype=torch.float32)
    shared = inverses, overlaps, factors, qkv, qkv.stride(0), batch.query_starts, batch.counts
    options = {
        "KEY_HEADS": (qkv.shape[1] - heads * value_dim) // (2 * key_dim),
        "HEADS": heads,
        "KEY_DIM": key_dim,
        "KEYS": max(triton.next_power_of_2(key_dim), _NARROWEST),
        "num_warps": 4 if gpu.asynchronous_mma else 8,  # `mma.sync` needs registers for its operands too.
        "maxnreg": MAX_REGISTERS,
        "enable_fp_fusion": False,
    }
    _invert_tiles[heads, most_tiles(batch, 1, _TILE.value)](
        *shared, gates, gates.stride(0), decay.rate, decay.bias, **options
    )
    _carry_memory[triton.cdiv(value_dim, _VALUES_PER_PROGRAM), heads, batch.chunks](
        *shared,
        out,
        state.memories,
        state.memories.stride(0),
        batch.positions,
        batch.slots,
        VALUE_DIM=value_dim,
        VALUES=_VALUES_PER_PROGRAM,
        num_stages=2 if gpu.asynchronous_mma else 1,
        **options,
    )


@triton.jit
def _queries_and_keys(
    tokens: tl.tensor,
    real: tl.tensor,
    head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """`tokens` is a column of pointers to rows of `qkv`, and `real` is its mask."""
    dims = tl.arange(0, KEYS)[None, :]
    queries, inside = tokens + (head // (HEADS // KEY_HEADS) * KEY_DIM + dims), real & (dims < KEY_DIM)
    return tl.load(queries, inside, 0.0), tl.load(queries + KEY_HEADS * KEY_DIM, inside, 0.0)


@triton.jit
def _inverse_length(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + _NORM_EPS)


@triton.jit
def _unit_lower_inverse(below: tl.tensor) -> tl.tensor:
    """Return `(I + below)^-1`, where `below` is zero on and above its diagonal.

    Each level joins neighbouring diagonal blocks that are already inverted. Unlike a series in powers of `below`, that
    keeps every value near 1 even if a key repeats. So float16 serves, which is finer than bfloat16.
    """
    rows, columns = tl.arange(0, _TILE)[:, None], tl.arange(0, _TILE)[None, :]
    inverse = (tl.where(rows == columns, 1.0, 0.0) - tl.where(rows // 2 == columns // 2, below, 0.0)).to(tl.float16)
    narrow = below.to(tl.float16)
    for level in tl.static_range(1, _LEVELS):
        joining = tl.where((rows ^ columns) >> level == 1, narrow, 0.0).to(tl.float16)
        inverse -= tl.dot(tl.dot(inverse, joining).to(tl.float16), inverse).to(tl.float16)
    return inverse


@triton.jit(do_not_specialize=["starts", "counts"])
def _invert_tiles(
    inverses: tl.tensor,
    overlaps: tl.tensor,
    factors: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """For one tile of one head, store `(I + A)^-1 diag(beta)` in `inverses` and P in `overlaps`."""
    if tile_number(starts, counts, 1, _TILE) < 0:
        return
    chunk_start, length, first = locate_tile(starts, counts, 1, _TILE)
    if first >= length:
        return
    head, places = tl.program_id(0), tl.arange(0, _TILE)
    tokens, real = (chunk_start + first).to(tl.int64) + places, first + places < length

    own_gates = gates + tokens * gates_stride + head
    rate, bias = tl.load(decay_rate + head), tl.load(decay_bias + head)
    beta, log_decay = read_gates(tl.load(own_gates, real, 0.0), tl.load(own_gates + HEADS, real, 0.0), rate, bias)
    log_decay = tl.where(real, log_decay, 0.0)
    so_far, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay)
    queries, keys = _queries_and_keys(
        qkv + tokens[:, None] * qkv_stride, real[:, None], head, KEY_HEADS, HEADS, KEY_DIM, KEYS
    )
    query_scales, key_scales = _inverse_length(queries) * KEY_DIM**-0.5, _inverse_length(keys)

    cells = tokens * HEADS + head
    tl.store(factors + cells * _FACTORS + _OF_QUERY, query_scales * tl.exp(so_far), real)
    tl.store(factors + cells * _FACTORS + _OF_KEY, key_scales * tl.exp(so_far), real)
    tl.store(factors + cells * _FACTORS + _OF_WRITE, key_scales * tl.exp(whole - so_far), real)
    tl.store(factors + cells * _FACTORS + _OF_MEMORY, tl.exp(whole), real)

    rows, columns = places[:, None], places[None, :]
    decays = tl.exp(tl.where(rows >= columns, so_far[:, None] - so_far[None, :], float("-inf"))) * key_scales[None, :]
    matrix = cells[:, None] * _TILE + columns
    tl.store(overlaps + matrix, tl.dot(queries, tl.trans(keys)) * decays * query_scales[:, None], real[:, None])
    below = tl.where(rows > columns, tl.dot(keys, tl.trans(keys)) * decays * (beta * key_scales)[:, None], 0.0)
    tl.store(inverses + matrix, _unit_lower_inverse(below).to(tl.float32) * beta[None, :], real[:, None])


@triton.jit(do_not_specialize=["starts", "counts", "positions", "slots"])
def _carry_memory(
    inverses: tl.tensor,
    overlaps: tl.tensor,
    factors: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    memories: tl.tensor,
    memories_stride: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Some columns of one head's memory stay in float32 while one chunk's tiles pass."""
    head, chunk = tl.program_id(1), tl.program_id(2)
    if chunk >= tl.load(counts + 1):
        return
    starts += tl.load(counts) + chunk
    first_row, end_row = tl.load(starts), tl.load(starts + 1)
    dims, values = tl.arange(0, KEYS)[:, None], tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    real_values = (values < VALUE_DIM) | (VALUE_DIM % VALUES == 0)
    in_memory = (head * KEY_DIM + dims) * VALUE_DIM + values
    memories += tl.load(slots + first_row).to(tl.int64) * memories_stride
    memory = tl.load(memories + in_memory, (dims < KEY_DIM) & real_values & (tl.load(positions + first_row) > 0), 0.0)

    DTYPE: tl.constexpr = qkv.dtype.element_ty
    places, columns = tl.arange(0, _TILE)[:, None], tl.arange(0, _TILE)[None, :]
    for first in range(first_row, end_row, _TILE):
        real = places < end_row - first
        first_cell, cells = tl.cast(first, tl.int64) * HEADS + head, places * HEADS
        tokens = qkv + tl.cast(first, tl.int64) * qkv_stride + places * qkv_stride
        queries, keys = _queries_and_keys(tokens, real, head, KEY_HEADS, HEADS, KEY_DIM, KEYS)
        wanted = tl.load(tokens + (2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values), real & real_values, 0.0)
        inverse = tl.load(inverses + first_cell * _TILE + (cells * _TILE + columns), real, 0.0)
        overlap = tl.load(overlaps + first_cell * _TILE + (cells * _TILE + columns), real, 0.0)
        first_factors = factors + first_cell * _FACTORS
        own_factors = first_factors + cells * _FACTORS

        narrow = memory.to(DTYPE)
        missing = wanted.to(tl.float32) - tl.dot(keys, narrow) * tl.load(own_factors + _OF_KEY, real, 0.0)
        writes = tl.dot(inverse, missing.to(DTYPE))
        recalled = tl.dot(queries, narrow) * tl.load(own_factors + _OF_QUERY, real, 0.0)
        results = tl.dot(overlap, writes.to(DTYPE), recalled)
        tl.store(out + first_cell * VALUE_DIM + (cells * VALUE_DIM + values), results, real & real_values)
        writes *= tl.load(own_factors + _OF_WRITE, real, 0.0)
        memory = tl.dot(tl.trans(keys), writes.to(DTYPE), memory * tl.load(first_factors + _OF_MEMORY))
    tl.store(memories + in_memory, memory, (dims < KEY_DIM) & real_values)
