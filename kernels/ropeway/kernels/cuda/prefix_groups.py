"""Finds the decodes whose block tables share a prefix, on the device, so that a CUDA graph serves any sharing.

Each decode chooses the length of prefix that saves it the most reads, and the first decode that has that prefix as its
leader. Those that choose alike are a group, whose rows are cut into tiles. A decode has at most one group.
"""
# mypy: disable-error-code="untyped-decorator"

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels import interface
from ropeway.kernels.cuda.attention_tiles import MAX_SPLITS, Tiles
from ropeway.kernels.cuda.gpu import Gpu
from ropeway.kernels.cuda.partials import count_lanes
from ropeway.kernels.cuda.softmax import first_visible
from ropeway.kernels.interface import Batch, Input, Output

_STEP_KEYS = tl.constexpr(128)  # A prefix's length is a multiple of this, and so of any tile's keys.
_START_UP_KEYS = tl.constexpr(256)  # An estimate of what a program could read in the time that it takes to start.
_MARGIN = tl.constexpr(2)  # Keys that are read again often come from the L2 cache, at about twice the rate.
_DECODES_AT_ONCE = tl.constexpr(256)
_LENGTHS_AT_ONCE = tl.constexpr(16)
_ENTRIES_AT_ONCE = tl.constexpr(512)
_BLOCK_TOKENS = tl.constexpr(interface.BLOCK_TOKENS)
_MAX_DECODE_ROWS = tl.constexpr(interface.MAX_DECODE_ROWS)
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_TILE_WORDS = tl.constexpr(4)
_TILES, _SPLITS, _SAVED, _COST = map(tl.constexpr, range(4))


class PrefixGroups(NamedTuple):
    summary: Tensor  # int64 [4]: the number of tiles and of splits, then the keys that sharing saves and costs
    lengths: Tensor  # [tokens]: at a decode's first token, the length of its shared prefix, or 0
    members: Tensor  # [tokens]: the tokens of the decodes that share, group by group
    tiles: Tensor  # [tiles, 4]: its first row among the members', its group's end row, the leader's slot, the length


def may_share(batch: Batch, kv_heads: int, gpu: Gpu) -> bool:
    """With fewer units than multiprocessors, sharing would save too little to pay for a launch in every layer."""
    decodes = min(batch.decodes, len(batch.slots))
    return decodes > 1 and decodes * kv_heads >= gpu.multiprocessors


class GroupFinder:
    """Finds the groups at every call, but within a compiled step only once for all the layers that are alike."""

    def __init__(self) -> None:
        self._found: dict[object, PrefixGroups] | None = None

    def remembering(self, step: Callable[[Input], Output]) -> Callable[[Input], Output]:
        def run(batch: Input) -> Output:
            self._found = {}
            try:
                return step(batch)
            finally:
                self._found = None

        return run

    def find(self, batch: Batch, window: int | None, kv_heads: int, group: int, tiles: Tiles, gpu: Gpu) -> PrefixGroups:
        found = {} if self._found is None else self._found
        arguments = window, kv_heads, group, tiles, gpu
        key = replace(batch, attends_for_samples=False).layout(), *arguments
        if key not in found:
            found[key] = _find(batch, *arguments)
        return found[key]


def _find(batch: Batch, window: int | None, kv_heads: int, group: int, tiles: Tiles, gpu: Gpu) -> PrefixGroups:
    tokens, rows = batch.decodes, tiles.shared_rows(window)
    groups = PrefixGroups(
        summary=batch.slots.new_empty(4, dtype=torch.int64),
        lengths=batch.slots.new_empty(tokens),
        members=batch.slots.new_empty(tokens),
        tiles=batch.slots.new_empty(tokens * triton.cdiv(group, rows), _TILE_WORDS.value),
    )
    choices = batch.slots.new_empty(tokens, dtype=torch.int64)
    programs = tokens if may_share(batch, kv_heads, gpu) else 0  # An empty grid launches nothing, but still compiles.
    _choose_prefixes[(programs,)](
        choices,
        groups.summary,
        batch.counts,
        batch.query_starts,
        batch.positions,
        batch.slots,
        batch.block_tables,
        batch.block_tables.stride(0),
        window,
        TILE_TOKENS=max(2, rows // group),
    )
    _form_groups[(programs,)](
        *groups,
        choices,
        batch.counts,
        batch.query_starts,
        batch.positions,
        batch.slots,
        window,
        gpu.multiprocessors,
        gpu.busy_programs,
        EXACT=tiles.exact,
        KV_HEADS=kv_heads,
        GROUP=group,
        OWN_ROWS=tiles.decode_rows,
        ROWS=rows,
    )
    return groups


@triton.jit
def shared_tiles(summary: tl.tensor) -> tl.tuple:
    """The number of tiles, which is 0 if sharing does not pay, and the number of splits that each has."""
    pays = tl.load(summary + _SAVED) >= tl.load(summary + _COST)
    return tl.load(summary + _TILES).to(tl.int32) * pays, tl.load(summary + _SPLITS).to(tl.int32)


@triton.jit
def prefix_of(tiles: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """The slot whose block table has a tile's prefix, and the prefix's length."""
    return tl.load(tiles + tile * _TILE_WORDS + 2), tl.load(tiles + tile * _TILE_WORDS + 3)


@triton.jit
def rows_of(tiles: tl.tensor, tile: tl.tensor, members: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """For each row of a tile: its token, its head among a KV head's, and whether it is real."""
    rows, end = tl.load(tiles + tile * _TILE_WORDS) + tl.arange(0, ROWS), tl.load(tiles + tile * _TILE_WORDS + 1)
    return tl.load(members + tl.minimum(rows, end - 1) // GROUP), rows % GROUP, rows < end


@triton.jit(do_not_specialize=["counts", "query_starts", "positions", "slots", "block_tables", "table_stride"])
def _choose_prefixes(
    choices: tl.tensor,
    summary: tl.tensor,
    counts: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    window: tl.tensor,
    TILE_TOKENS: tl.constexpr,
) -> None:
    """A choice has the prefix's length in its high half, and the leader's slot in its low half. 0 is no choice."""
    decode, decodes = tl.program_id(0), tl.load(counts)
    if decode == 0:
        tl.store(summary + tl.arange(0, 4), 0)
    if decode >= decodes:
        return
    token = tl.load(query_starts + decode)
    position = tl.load(positions + token)
    table = block_tables + tl.load(slots + token) * table_stride
    start = first_visible(position, window)

    # Lengths are tried by their last block alone, from the shortest on, for as long as another decode has that block.
    most_saved, length, leader = 0.0, start * 0, start * 0
    shortest = (start // _STEP_KEYS + 1) * _STEP_KEYS
    while shortest <= position:
        lengths = shortest + tl.arange(0, _LENGTHS_AT_ONCE) * _STEP_KEYS
        others = (decodes, query_starts, positions, slots, block_tables, table_stride)
        holders, leaders = _holders(table, position, lengths, others)
        saved = (lengths - start) * (1 - 1 / tl.minimum(tl.maximum(holders, 1), TILE_TOKENS))
        if tl.max(saved) > most_saved:
            most_saved = tl.max(saved)
            length = tl.max(tl.where(saved == most_saved, lengths, 0))
            leader = tl.sum(tl.where(lengths == length, leaders, 0))
        shortest = tl.where(tl.min(holders) > 1, tl.max(lengths), position) + _STEP_KEYS

    # The keys will be read through the leader's table, so it must have every block of the prefix that this one sees.
    slot = tl.load(slots + tl.load(query_starts + leader))
    differences = start * 0
    for first in range(start // _BLOCK_TOKENS, length // _BLOCK_TOKENS, _ENTRIES_AT_ONCE):
        entries = first + tl.arange(0, _ENTRIES_AT_ONCE)
        inside = entries < length // _BLOCK_TOKENS
        theirs = tl.load(block_tables + slot * table_stride + entries, inside, 0)
        differences += tl.sum((tl.load(table + entries, inside, 0) != theirs).to(tl.int32))
    tl.store(choices + decode, tl.where((length > 0) & (differences == 0), length.to(tl.int64) << 32 | slot, 0))


@triton.jit
def _holders(table: tl.tensor, position: tl.tensor, lengths: tl.tensor, others: tl.tuple) -> tl.tuple:
    """For each length, how many decodes have the last block that `table` has, and the first of them."""
    decodes, query_starts, positions, slots, block_tables, table_stride = others
    entries, shortest = lengths // _BLOCK_TOKENS - 1, tl.min(lengths)
    blocks = tl.load(table + entries, lengths <= position, 0)
    first_entry = shortest // _BLOCK_TOKENS - 1
    holders, leaders = lengths * 0, lengths * 0 + decodes
    for first in range(0, decodes, _DECODES_AT_ONCE):
        numbers = first + tl.arange(0, _DECODES_AT_ONCE)
        tokens = tl.load(query_starts + numbers, numbers < decodes, 0)
        ends = tl.load(positions + tokens, numbers < decodes, 0)
        tables = block_tables + tl.load(slots + tokens) * table_stride
        # One entry rules out most of the decodes, so that a batch which shares nothing reads no more of their tables.
        alike = tl.load(tables + first_entry, shortest <= ends, 0) == tl.load(table + first_entry)
        reaches = alike[:, None] & (lengths[None, :] <= tl.minimum(ends, position)[:, None])
        holds = reaches & (tl.load(tables[:, None] + entries[None, :], reaches, 0) == blocks[None, :])
        holders += tl.sum(holds.to(tl.int32), 0)
        leaders = tl.minimum(leaders, tl.min(tl.where(holds, numbers[:, None], decodes), 0))
    return holders, leaders


@triton.jit(do_not_specialize=["counts", "query_starts", "positions", "slots", "multiprocessors", "busy"])
def _form_groups(
    summary: tl.tensor,
    lengths: tl.tensor,
    members: tl.tensor,
    tiles: tl.tensor,
    choices: tl.tensor,
    counts: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    window: tl.tensor,
    multiprocessors: tl.tensor,
    busy: tl.tensor,
    EXACT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    OWN_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each decode takes its place among the members, and the first of a group lists its tiles."""
    decode, decodes = tl.program_id(0), tl.load(counts)
    if decode >= decodes:
        return
    token, choice = tl.load(query_starts + decode), tl.load(choices + decode)
    tl.store(lengths + token, 0)
    if choice == 0:
        return

    zero = decodes * 0
    place, rank, rows, own_tiles, all_tiles, start = zero, zero, zero, zero, zero, zero  # `rank` is within the group.
    for first in range(0, decodes, _DECODES_AT_ONCE):
        numbers = first + tl.arange(0, _DECODES_AT_ONCE)
        real = numbers < decodes
        tokens, theirs = tl.load(query_starts + numbers, real, 0), tl.load(choices + numbers, real, 0)
        sizes = tl.load(query_starts + numbers + 1, real, 0) - tokens
        alike, heights = theirs == choice, tl.cdiv(sizes * GROUP, OWN_ROWS)
        place += tl.sum(sizes * (theirs > choice))
        rank += tl.sum(sizes * (alike & (numbers < decode)))
        rows += tl.sum(sizes * alike) * GROUP
        own_tiles += tl.sum(heights * alike)
        all_tiles += tl.sum(heights)
        start = tl.maximum(start, tl.max(first_visible(tl.load(positions + tokens, alike, 0), window)))
    count, length = tl.cdiv(rows, ROWS), (choice >> 32).to(tl.int32)
    if count >= own_tiles:
        return

    tl.store(lengths + token, length)
    own = tl.arange(0, _MAX_DECODE_ROWS)
    tl.store(members + place + rank + own, token + own, token + own < tl.load(query_starts + decode + 1))
    if rank == 0:
        words = tiles + tl.atomic_add(summary + _TILES, count, sem="relaxed") * _TILE_WORDS
        for tile in range(count):
            tl.store(words + tile * _TILE_WORDS, place * GROUP + tile * ROWS)
            tl.store(words + tile * _TILE_WORDS + 1, place * GROUP + rows)
            tl.store(words + tile * _TILE_WORDS + 2, choice.to(tl.int32))
            tl.store(words + tile * _TILE_WORDS + 3, length)
        # The decodes wait for the longest program of the shared launch, while every multiprocessor could be reading.
        splits = _MAX_SPLITS if EXACT else count_lanes(all_tiles * KV_HEADS, busy)
        keys = (length - start).to(tl.int64)
        tl.store(summary + _SPLITS, splits)
        tl.atomic_add(summary + _SAVED, keys * (own_tiles - count) * KV_HEADS, sem="relaxed")
        tl.atomic_max(summary + _COST, (keys // splits + _START_UP_KEYS) * multiprocessors * _MARGIN, sem="relaxed")
