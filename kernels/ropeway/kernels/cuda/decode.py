"""Attention for decodes, which have one new token and perhaps a few drafts.

A unit of work is one KV head of one decode with that head's queries, token by token, so each key is read once. More
queries than a tile has rows make several units. A unit's context is cut into splits, which its programs (its lanes)
take side by side. Each split leaves a partial state, and the lane that finishes last merges them in order.

The number of decodes is read from device memory, so one launch in a CUDA graph serves any number up to its bound.
"""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.cuda.attention_tiles import MAX_SPLITS, Tiles
from ropeway.kernels.cuda.draft_tiles import count_tiles, locate_tile
from ropeway.kernels.cuda.gpu import Gpu
from ropeway.kernels.cuda.quantize import scales_of
from ropeway.kernels.cuda.rope import norm_arguments, rotate_and_store, rotated_queries
from ropeway.kernels.cuda.softmax import attend, empty_state, first_visible, merge, result, splits_reached
from ropeway.kernels.interface import Batch, KVCache, Norm

_PROGRAMS_PER_MULTIPROCESSOR = 8
_MIN_LANES = tl.constexpr(2)  # Shortens the wait for one long sequence in a large batch.
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_MERGED_ROWS = tl.constexpr(16)  # At once, with drafts. The rest of a tall tile is often empty.


class Counters:
    """A count of the lanes that have finished, for each unit. Every launch leaves them at zero."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[Tensor] = []  # Outgrown ones are kept, because graphs hold their addresses.

    def at_least(self, units: int) -> Tensor:
        if not self._buffers or len(self._buffers[-1]) < units:
            self._buffers.append(torch.zeros(triton.next_power_of_2(units), dtype=torch.int32, device=self._device))
        return next(buffer for buffer in self._buffers if len(buffer) >= units)


def attend_decodes(
    out: Tensor,
    queries: Tensor,
    cache: KVCache,
    batch: Batch,
    window: int | None,
    tiles: Tiles,
    gpu: Gpu,
    counters: Counters,
    rotary: Tensor | None = None,
    norms: tuple[Norm, Norm] | None = None,
) -> None:
    """Fill the decodes' rows of `out`.

    With `rotary`, the rows of `queries` are whole QKV rows, and the kernel does the work of `rope_and_store` too.
    """
    _, kv_heads, _, head_dim = cache.keys.shape
    group = out.shape[1] // head_dim // kv_heads
    dims = triton.next_power_of_2(head_dim)
    units = batch.decodes * kv_heads * triton.cdiv(group, tiles.decode_rows)  # Drafts need no more than decodes.

    # The kernel gives each unit enough lanes to reach `busy` programs. This is the most that so many units can need.
    busy = _PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors
    programs = min(max(busy + units - 1, _MIN_LANES.value * units), MAX_SPLITS * units)
    rows = MAX_SPLITS * units * min(group, tiles.decode_rows)
    if not tiles.exact:  # Each program leaves one partial state.
        rows = min(rows, programs * (tiles.decode_rows if batch.drafts else min(group, tiles.decode_rows)))
    partials = tuple(out.new_empty(shape, dtype=torch.float32) for shape in (rows, rows, (rows, dims)))

    _attend_splits[(programs,)](
        out,
        partials,
        counters.at_least(units),
        queries,
        queries.stride(0),
        rotary,
        norm_arguments(norms),
        cache.keys,
        cache.values,
        cache.keys.stride(0),
        cache.keys.stride(1),
        scales_of(cache),
        batch.counts,
        batch.query_starts if batch.drafts else None,
        batch.positions,
        batch.slots,
        batch.block_tables,
        batch.block_tables.stride(0),
        window,
        busy,
        EXACT=tiles.exact,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        DIMS=dims,
        ROWS=tiles.decode_rows,
        KEYS=tiles.keys,
        STRIPE=tiles.stripe,
        num_warps=tiles.decode_warps,
        num_stages=tiles.stages,
        maxnreg=tiles.registers,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["counts", "query_starts", "positions", "slots", "block_tables", "table_stride", "busy"])
def _attend_splits(
    out: tl.tensor,
    partials: tl.tuple,
    counters: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    rotary: tl.tensor,
    norms: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    scales: tl.tuple,
    counts: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    window: tl.tensor,
    busy: tl.tensor,
    EXACT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STRIPE: tl.constexpr,
) -> None:
    """`query_starts` is None unless the batch has drafts, and `rotary` is None if it has."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    PARTS: tl.constexpr = (GROUP + ROWS - 1) // ROWS  # Units for each KV head of a decode without drafts.
    HEIGHT: tl.constexpr = GROUP if GROUP < ROWS else ROWS  # The rows of such a unit's partial state.
    MERGED_ROWS: tl.constexpr = triton.next_power_of_2(HEIGHT) if query_starts is None else _MERGED_ROWS
    decodes = tl.load(counts)
    units = (decodes * PARTS if query_starts is None else count_tiles(query_starts, decodes, GROUP, ROWS)) * KV_HEADS
    lanes = tl.minimum(tl.maximum(tl.cdiv(busy, tl.maximum(units, 1)), _MIN_LANES), _MAX_SPLITS)
    if tl.program_id(0) >= units * lanes:
        return
    unit = tl.program_id(0) % units
    lane = tl.program_id(0) // units

    # The decode has `rows` queries for the KV head. The unit's partial states have `height` rows each.
    if query_starts is None:
        token, kv_head, first_row = unit // (KV_HEADS * PARTS), unit // PARTS % KV_HEADS, unit % PARTS * ROWS
        rows: tl.constexpr = GROUP
        height: tl.constexpr = HEIGHT
        rows_before = unit * HEIGHT
        position = tl.load(positions + token)
        first, last = position, position
    else:
        token, length, first_row = locate_tile(query_starts, decodes, unit // KV_HEADS, GROUP, ROWS)
        kv_head, rows = unit % KV_HEADS, length * GROUP
        height = tl.minimum(rows - first_row, ROWS)
        rows_before = token * HEADS + kv_head * rows + first_row
        origin = tl.load(positions + token)
        first, last = origin + first_row // GROUP, origin + (first_row + height - 1) // GROUP
        position = origin + (first_row + tl.arange(0, ROWS)[:, None]) // GROUP
    block_table = block_tables + tl.load(slots + token) * table_stride

    splits = _MAX_SPLITS if EXACT else lanes  # An exact result fixes the splits, so there a lane may take several.
    reached = splits_reached(last, splits, STRIPE * KEYS)
    if lane >= reached:
        return

    members = first_row + tl.arange(0, ROWS)[:, None]
    row = queries + token.to(tl.int64) * query_stride
    heads = _heads(row, query_stride, kv_head, members, query_starts is not None, GROUP, HEAD_DIM)
    if rotary is None:
        dims = tl.arange(0, DIMS)[None, :]
        group = tl.load(heads + dims, (members < rows) & (dims < HEAD_DIM), 0.0)
    else:
        group = rotated_queries(heads, members < GROUP, position, rotary, norms, HEAD_DIM, DIMS)
        # The one lane that reads the new key stores it first. Units that share a KV head each store the same bytes.
        lane_of_new_key = position // (STRIPE * KEYS) % splits % lanes
        if lane == lane_of_new_key:
            key_and_value = HEADS + kv_head + tl.arange(0, 2)[:, None] * KV_HEADS
            cache = (keys, values, block_stride, block_table)
            rotate_and_store(
                None, cache, scales, row, key_and_value, position, rotary, norms, HEADS, KV_HEADS, HEAD_DIM
            )
        tl.debug_barrier()  # One thread may read what another has just stored.

    pages = (keys + kv_head * head_stride, values + kv_head * head_stride, block_stride, block_table, kv_head)
    start, end = first_visible(first, window), last + 1
    first_partial = rows_before.to(tl.int64) * splits
    for turn in range(tl.cdiv(reached - lane, lanes) if EXACT else 1):  # A loop of one turn would cost registers.
        split = lane + turn * lanes
        state = empty_state(ROWS, DIMS)
        state = attend(
            state, group, position, window, pages, scales, start, end, split, splits, HEAD_DIM, KEYS, STRIPE, True
        )
        _store_partial(partials, first_partial + split * height, state, height)

    # After the barrier, the atomic publishes the stores of every thread. It also lets the last lane see the others'.
    tl.debug_barrier()
    if tl.atomic_add(counters + unit, 1, sem="acq_rel", scope="gpu") == tl.minimum(lanes, reached) - 1:
        tl.store(counters + unit, 0)
        out += token.to(tl.int64) * HEADS * HEAD_DIM
        for done in range(0, height, MERGED_ROWS):
            merged = _merge_partials(partials, first_partial, reached, height, done, MERGED_ROWS, DIMS)
            own, columns = first_row + done + tl.arange(0, MERGED_ROWS)[:, None], tl.arange(0, DIMS)[None, :]
            results = _heads(out, HEADS * HEAD_DIM, kv_head, own, query_starts is not None, GROUP, HEAD_DIM)
            tl.store(results + columns, merged, (own < rows) & (columns < HEAD_DIM))


@triton.jit
def _heads(
    first_token: tl.tensor,
    stride: tl.tensor,
    kv_head: tl.tensor,
    rows: tl.tensor,
    DRAFTS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Pointers to some of a decode's rows for one KV head, in a `[tokens, heads * head_dim]` matrix."""
    if DRAFTS:
        first_token += rows // GROUP * stride
        rows %= GROUP
    return first_token + (kv_head * GROUP + rows) * HEAD_DIM


@triton.jit
def _store_partial(partials: tl.tuple, first: tl.tensor, state: tl.tuple, height: tl.tensor) -> None:
    ROWS: tl.constexpr = state[2].shape[0]
    peaks, totals, weighted = _partial(partials, first, ROWS, state[2].shape[1])
    real = tl.arange(0, ROWS) < height
    tl.store(peaks, state[0], real)
    tl.store(totals, state[1], real)
    tl.store(weighted, state[2], real[:, None])


@triton.jit
def _merge_partials(
    partials: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    skipped: tl.tensor,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """The result of `count` partial states, for the rows that follow the skipped ones.

    They are read past the L1 cache, since other multiprocessors wrote them.
    """
    real = skipped + tl.arange(0, ROWS) < height
    state = empty_state(ROWS, DIMS)
    for split in tl.range(count, loop_unroll_factor=4 if ROWS * DIMS <= 2048 else 1):
        peaks, totals, weighted = _partial(partials, first + split * height + skipped, ROWS, DIMS)
        peak = tl.load(peaks, real, 0.0, cache_modifier=".cg")
        total = tl.load(totals, real, 1.0, cache_modifier=".cg")
        state = merge(state, (peak, total, tl.load(weighted, real[:, None], 0.0, cache_modifier=".cg")))
    return result(state)


@triton.jit
def _partial(partials: tl.tuple, first: tl.tensor, ROWS: tl.constexpr, DIMS: tl.constexpr) -> tl.tuple:
    """Pointers to the three parts of a partial state, from the row `first` on."""
    peaks, totals, weighted = partials
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)
    return peaks + first + rows, totals + first + rows, weighted + first * DIMS + (rows[:, None] * DIMS + dims[None, :])
