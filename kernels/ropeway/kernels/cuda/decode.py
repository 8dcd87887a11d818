"""Attention for decodes, which have one new token and perhaps a few drafts.

A unit of work is one KV head of one decode with that head's queries, token by token, so each key is read once. More
queries than a tile has rows make several units. A unit's context is cut into splits, which its programs (its lanes)
take side by side. Each split leaves a partial state, and the lane that finishes last merges them in order.

Where decodes share a prefix, `shared_prefix` has first left each split's state at its end, and the lanes go on from it.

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
from ropeway.kernels.cuda.partials import (
    MIN_LANES,
    count_lanes,
    first_partial,
    load_partial,
    merge_partials,
    store_partial,
)
from ropeway.kernels.cuda.prefix_groups import GroupFinder, may_share, shared_tiles
from ropeway.kernels.cuda.quantize import scales_of
from ropeway.kernels.cuda.rope import norm_arguments, rotate_and_store, rotated_queries
from ropeway.kernels.cuda.shared_prefix import attend_prefixes
from ropeway.kernels.cuda.softmax import attend, empty_state, first_visible, result, splits_reached, with_sinks
from ropeway.kernels.interface import AttentionOptions, Batch, KVCache

_PREFIX_PROGRAMS_PER_MULTIPROCESSOR = 2  # As many as fit at once.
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
    options: AttentionOptions,
    tiles: Tiles,
    gpu: Gpu,
    counters: Counters,
    finder: GroupFinder,
    rotary: Tensor | None = None,
) -> None:
    """Fill the decodes' rows of `out`.

    With `rotary`, the rows of `queries` are whole QKV rows, and the kernel does the work of `rope_and_store` too.
    """
    _, kv_heads, _, head_dim = cache.keys.shape
    window, norms = options.window, None if rotary is None else options.norms
    group = out.shape[1] // head_dim // kv_heads
    dims = triton.next_power_of_2(head_dim)
    units = batch.decodes * kv_heads * triton.cdiv(group, tiles.decode_rows)  # Drafts need no more than decodes.

    # The kernel gives each unit enough lanes to reach `busy` programs. This is the most that so many units can need.
    busy = gpu.busy_programs
    programs = min(max(busy + units - 1, MIN_LANES.value * units), MAX_SPLITS * units)
    rows = MAX_SPLITS * units * min(group, tiles.decode_rows)
    if not tiles.exact:  # Each program leaves one partial state.
        rows = min(rows, programs * (tiles.decode_rows if batch.drafts else min(group, tiles.decode_rows)))
    partials = tuple(out.new_empty(shape, dtype=torch.float32) for shape in (rows, rows, (rows, dims)))

    sharing = may_share(batch, kv_heads, gpu)
    groups = finder.find(batch, window, kv_heads, group, tiles, gpu)
    prefix_programs = _PREFIX_PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors if sharing else 0
    attend_prefixes(partials, queries, cache, batch, window, tiles, group, groups, prefix_programs, rotary, norms)

    _attend_splits[(programs,)](
        out,
        partials,
        counters.at_least(units),
        queries,
        queries.stride(0),
        rotary,
        None if rotary is None else batch.rotary_rows,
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
        options.sinks,
        busy,
        int(sharing),
        groups.summary,
        groups.lengths,
        STORES=rotary is not None and options.stores,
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


@triton.jit(
    do_not_specialize=[
        "rotary_rows",
        "counts",
        "query_starts",
        "positions",
        "slots",
        "block_tables",
        "table_stride",
        "busy",
        "sharing",
    ]
)
def _attend_splits(
    out: tl.tensor,
    partials: tl.tuple,
    counters: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    rotary: tl.tensor,
    rotary_rows: tl.tensor,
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
    sinks: tl.tensor,
    busy: tl.tensor,
    sharing: tl.tensor,
    summary: tl.tensor,
    shared_lengths: tl.tensor,
    STORES: tl.constexpr,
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
    lanes = count_lanes(units, busy)
    if tl.program_id(0) >= units * lanes:
        return
    unit = tl.program_id(0) % units
    lane = tl.program_id(0) // units

    # The decode has `rows` queries for the KV head. The unit's partial states have `height` rows each.
    if query_starts is None:
        token, kv_head, first_row = unit // (KV_HEADS * PARTS), unit // PARTS % KV_HEADS, unit % PARTS * ROWS
        rows: tl.constexpr = GROUP
        height = HEIGHT if PARTS == 1 else tl.minimum(GROUP - first_row, ROWS)
        tokens = decodes
        position = tl.load(positions + token)
        first, last = position, position
    else:
        token, length, first_row = locate_tile(query_starts, decodes, unit // KV_HEADS, GROUP, ROWS)
        kv_head, rows = unit % KV_HEADS, length * GROUP
        height = tl.minimum(rows - first_row, ROWS)
        tokens = tl.load(query_starts + decodes)
        origin = tl.load(positions + token)
        first, last = origin + first_row // GROUP, origin + (first_row + height - 1) // GROUP
        position = origin + (first_row + tl.arange(0, ROWS)[:, None]) // GROUP
    block_table = block_tables + tl.load(slots + token) * table_stride
    shared = token * 0
    if sharing:
        shared = tl.load(shared_lengths + token) * (shared_tiles(summary)[0] > 0)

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
        if rotary_rows is not None:
            rotary += (tl.load(rotary_rows + token) - position) * HEAD_DIM
        group = rotated_queries(heads, members < GROUP, position, rotary, norms, HEAD_DIM, DIMS)
    if STORES:
        # The one lane that reads the new key stores it first. Units that share a KV head each store the same bytes.
        lane_of_new_key = position // (STRIPE * KEYS) % splits % lanes
        if lane == lane_of_new_key:
            key_and_value = HEADS + kv_head + tl.arange(0, 2)[:, None] * KV_HEADS
            cache = (keys, values, block_stride, block_table)
            rotate_and_store(
                None, cache, scales, row, key_and_value, position, rotary, norms, None, HEADS, KV_HEADS, HEAD_DIM
            )
        tl.debug_barrier()  # One thread may read what another has just stored.

    pages = (keys + kv_head * head_stride, values + kv_head * head_stride, block_stride, block_table, kv_head)
    start, end = tl.maximum(first_visible(first, window), shared), last + 1
    own_partial, stride = first_partial(0, kv_head, token, tokens, KV_HEADS, GROUP) + first_row, tokens * HEADS
    for turn in range(tl.cdiv(reached - lane, lanes) if EXACT else 1):  # A loop of one turn would cost registers.
        split = lane + turn * lanes
        own_rows, real = own_partial + split * stride + tl.arange(0, ROWS), tl.arange(0, ROWS) < height
        state = empty_state(ROWS, DIMS)
        if split * STRIPE * KEYS < shared:
            state = load_partial(partials, own_rows, real, DIMS)
        state = attend(
            state, group, position, window, pages, scales, start, end, split, splits, HEAD_DIM, KEYS, STRIPE, True
        )
        store_partial(partials, own_rows, real, state)

    # After the barrier, the atomic publishes the stores of every thread. It also lets the last lane see the others'.
    tl.debug_barrier()
    if tl.atomic_add(counters + unit, 1, sem="acq_rel", scope="gpu") == tl.minimum(lanes, reached) - 1:
        tl.store(counters + unit, 0)
        out += token.to(tl.int64) * HEADS * HEAD_DIM
        for done in range(0, height, MERGED_ROWS):
            some = done + tl.arange(0, MERGED_ROWS)
            merged = merge_partials(partials, own_partial + some, some < height, reached, stride, DIMS)
            if sinks is not None:
                own_sinks = sinks + kv_head * GROUP + (first_row + some) % GROUP
                merged = with_sinks(merged, tl.load(own_sinks, cache_modifier=".cg"))  # As every load of the merge is.
            attended = result(merged)
            own, columns = first_row + some[:, None], tl.arange(0, DIMS)[None, :]
            results = _heads(out, HEADS * HEAD_DIM, kv_head, own, query_starts is not None, GROUP, HEAD_DIM)
            tl.store(results + columns, attended, (own < rows) & (columns < HEAD_DIM))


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
