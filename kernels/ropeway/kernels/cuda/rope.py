"""One pass over a fused QKV row: norm and rotate queries and keys, and put keys and values in any cache."""
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels import interface
from ropeway.kernels.cuda.quantize import quantize_halves, scales_of
from ropeway.kernels.interface import AttentionOptions, Batch, KVCache, Norm

_HEADS_PER_PROGRAM = 16
_CELLS_PER_PROGRAM = 4096  # More would not fit in registers.
_PAIRS_IN_PLACE = 1024  # Two 16-byte accesses for each thread of four warps.
_BLOCK_TOKENS = tl.constexpr(interface.BLOCK_TOKENS)


def rope_and_store(qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions) -> Tensor:
    kv_heads, head_dim = cache.keys.shape[1] if options.stores else 0, cache.keys.shape[3]
    all_heads = qkv.shape[1] // head_dim
    heads = all_heads - 2 * kv_heads
    rows = min(_HEADS_PER_PROGRAM, _CELLS_PER_PROGRAM // triton.next_power_of_2(head_dim))
    queries = qkv.new_empty(len(qkv), heads * head_dim)
    _rope_and_store[len(qkv), triton.cdiv(all_heads, rows)](
        queries,
        cache.keys,
        cache.values,
        cache.keys.stride(0),
        scales_of(cache),
        qkv,
        qkv.stride(0),
        rotary,
        batch.rotary_rows,
        batch.positions,
        batch.slots,
        batch.block_tables,
        batch.block_tables.stride(0),
        norm_arguments(options.norms),
        options.query_scales,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        ROWS=rows,
        enable_fp_fusion=False,
    )
    return queries


def rotate_in_place(qkv: Tensor, heads: int, rotary: Tensor, positions: Tensor) -> None:
    """Rotate the first `heads` of each row."""
    half = rotary.shape[1] // 2
    rows = _PAIRS_IN_PLACE // triton.next_power_of_2(half)
    _rotate_in_place[len(qkv), triton.cdiv(heads, rows)](
        qkv, qkv.stride(0), rotary, positions, HEADS=heads, HALF=half, ROWS=rows, enable_fp_fusion=False
    )


def norm_arguments(norms: tuple[Norm, Norm] | None) -> tuple[Tensor, float, Tensor, float] | None:
    """The gain and epsilon for queries, then those for keys."""
    if norms is None:
        return None
    return norms[0].weight, float(norms[0].eps), norms[1].weight, float(norms[1].eps)


@triton.jit(do_not_specialize=["positions", "slots", "block_tables", "table_stride"])
def _rope_and_store(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_stride: tl.tensor,
    scales: tl.tuple,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    rotary: tl.tensor,
    rotary_rows: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    norms: tl.tuple,
    query_scales: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    position = tl.load(positions + token)
    if rotary_rows is not None:
        rotary += (tl.load(rotary_rows + token) - position) * HEAD_DIM
    block_table = block_tables + tl.load(slots + token) * table_stride
    queries += token * HEADS * HEAD_DIM
    qkv += token * qkv_stride
    cache = (keys, values, block_stride, block_table)
    rotate_and_store(
        queries, cache, scales, qkv, head, position, rotary, norms, query_scales, HEADS, KV_HEADS, HEAD_DIM
    )


@triton.jit(do_not_specialize=["positions"])
def _rotate_in_place(
    qkv: tl.tensor,
    stride: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    pair = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = (head < HEADS) & (pair < HALF)
    angles = rotary + tl.load(positions + token) * (2 * HALF) + pair
    cos, sin = tl.load(angles, pair < HALF), tl.load(angles + HALF, pair < HALF)
    cells = qkv + token * stride + head * (2 * HALF) + pair
    low, high = tl.load(cells, inside).to(tl.float32), tl.load(cells + HALF, inside).to(tl.float32)
    _store_halves(cells, low * cos - high * sin, high * cos + low * sin, inside, HALF)


@triton.jit
def rotate_and_store(
    queries: tl.tensor,
    cache: tl.tuple,
    scales: tl.tuple,
    qkv: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    rotary: tl.tensor,
    norms: tl.tuple,
    query_scales: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Process some heads of one token. `queries` and `qkv` point at its rows.

    `head` is a column of numbers that count through the query heads, then the key heads, then the value heads.
    """
    HALF: tl.constexpr = HEAD_DIM // 2
    keys, values, block_stride, block_table = cache
    pair = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    inside = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)

    block = tl.load(block_table + position // _BLOCK_TOKENS).to(tl.int64)
    source = qkv + head * HEAD_DIM + pair
    raw_low, raw_high = tl.load(source, inside, 0.0), tl.load(source + HALF, inside, 0.0)
    cos = tl.load(rotary + position * HEAD_DIM + pair, pair < HALF)
    sin = tl.load(rotary + position * HEAD_DIM + HALF + pair, pair < HALF)

    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if norms is not None:
        query_gain, query_eps, key_gain, key_eps = norms
        mean_square = tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM
        scale = tl.rsqrt(mean_square + tl.where(is_query, query_eps, key_eps))
        low *= scale * _gain(query_gain + pair, key_gain + pair, is_query, pair < HALF)
        high *= scale * _gain(query_gain + HALF + pair, key_gain + HALF + pair, is_query, pair < HALF)
    low, high = low * cos - high * sin, high * cos + low * sin
    if query_scales is not None:
        factor = tl.where(is_query, tl.load(query_scales + position), 1.0)
        low, high = low * factor, high * factor

    in_block = (head - HEADS) * _BLOCK_TOKENS + position % _BLOCK_TOKENS
    cache_offset = block * block_stride + in_block * HEAD_DIM + pair
    if queries is not None:
        _store_halves(queries + head * HEAD_DIM + pair, low, high, inside & is_query, HALF)
    if scales is not None:
        low, high = tl.where(is_value, raw_low, low), tl.where(is_value, raw_high, high)
        low, high = tl.where(inside, low, 0.0), tl.where(inside, high, 0.0)
        low, high, scale = quantize_halves(low, high, keys.dtype.element_ty)
        raw_low, raw_high = low, high
        key_scales, value_scales, scale_stride = scales
        cell, real = block * scale_stride + in_block, head < HEADS + 2 * KV_HEADS
        tl.store(key_scales + cell, scale, ~is_query & ~is_value)
        tl.store(value_scales + cell - KV_HEADS * _BLOCK_TOKENS, scale, real & is_value)
    _store_halves(keys + cache_offset, low, high, inside & ~is_query & ~is_value, HALF)
    _store_halves(
        values + cache_offset - KV_HEADS * _BLOCK_TOKENS * HEAD_DIM, raw_low, raw_high, inside & is_value, HALF
    )


@triton.jit
def rotated_queries(
    heads: tl.tensor,
    real: tl.tensor,
    position: tl.tensor,
    rotary: tl.tensor,
    norms: tl.tuple,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """Whole query heads of one token, rotated in registers. `heads` is a column of pointers, and `real` its mask."""
    HALF: tl.constexpr = HEAD_DIM // 2
    dims = tl.arange(0, DIMS)[None, :]
    partners = (dims + HALF) % HEAD_DIM
    inside = dims < HEAD_DIM
    own = tl.load(heads + dims, real & inside, 0.0).to(tl.float32)
    partner = tl.load(heads + partners, real & inside, 0.0).to(tl.float32)
    cos = tl.load(rotary + position * HEAD_DIM + dims % HALF)
    sin = tl.load(rotary + position * HEAD_DIM + HALF + dims % HALF)
    if norms is not None:
        gain, eps = norms[0], norms[1]
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / HEAD_DIM + eps)
        own *= scale * tl.load(gain + dims, inside, 0.0)
        partner *= scale * tl.load(gain + partners)
    return (own * cos + partner * tl.where(dims < HALF, -sin, sin)).to(heads.dtype.element_ty)


@triton.jit
def _gain(for_queries: tl.tensor, for_keys: tl.tensor, is_query: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(for_queries, mask), tl.load(for_keys, mask))


@triton.jit
def _store_halves(target: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(target, low, mask)
    tl.store(target + HALF, high, mask)
