"""Paged attention, reading blocks in place. Prefill and decode are the same code, and give the same bits.

Each query gets a softmax for each split of its keys, and those are merged in order, whichever threads computed them.
The queries of a run take turns at its keys and values in tiles, so that those come from memory once. A key that a query
may not see gets a weight of exactly zero, which leaves its sums as they would be alone.

With an int8 cache, queries are rounded to int16 for the integer tile, and a value's scale goes into its weight.
"""

import math
from typing import NamedTuple

from numba import float32

from ropeway.kernels.cpu import softmax
from ropeway.kernels.cpu.attention_plan import (
    END,
    END_KEY,
    END_RUN,
    END_SPLIT,
    FIRST,
    FIRST_KEY,
    FIRST_RUN,
    FIRST_SPLIT,
    PARTIALS,
    ROW,
    RUN_BLOCKS,
    RUN_SPLIT,
    SPLIT,
    UNDIVIDED,
    WORDS,
    BlockTables,
    blocks_of,
    partial_of,
    tables_of,
)
from ropeway.kernels.cpu.attention_tile import QUERY_ROWS, ROW_STRIDE, Pages, mix, score
from ropeway.kernels.cpu.native import Pointer, as_ints, inline, is_int8, prefetch
from ropeway.kernels.cpu.rounding import round_to_pairs
from ropeway.kernels.cpu.softmax import STATE_TAIL
from ropeway.kernels.cpu.tasks import share
from ropeway.kernels.cpu.tile import CACHE_LINE, multiply
from ropeway.kernels.cpu.vector import LANES, scale_lanes
from ropeway.kernels.interface import BLOCK_TOKENS, Batch

assert BLOCK_TOKENS == LANES, "a block of keys is one panel"
assert SPLIT < ROW_STRIDE
# The queries that may share one read of the keys. With this many, the read takes a small part of their time.
_JOB_ROWS, _JOB_ROWS_OF_DECODES = 48, 96
_PARTIAL_FLOATS = 1_000_000  # For each thread. Jobs whose partial results would not fit stay undivided.

Split = tuple[Pages, Pages, Pages, Pages]  # One head's keys, values, key scales and value scales.
Queries = tuple[Pointer, ...]  # Their states, vectors and int8 scales, and where the keys that each sees start and end.


class Sizes(NamedTuple):
    """Upper bounds that follow from a batch's shape."""

    job_tokens: int
    runs: int
    partials: int  # Each has the states of one token's queries for one KV head and one split.
    tasks: int
    state_floats: int
    scratch_floats: int

    @classmethod
    def of(cls, batch: Batch, kv_heads: int, group: int, head_dim: int, window: int, threads: int) -> "Sizes":
        tokens, state_floats = len(batch.positions), head_dim + STATE_TAIL
        job_tokens = max(1, _JOB_ROWS // group, min(batch.decodes, _JOB_ROWS_OF_DECODES // group))
        splits = min(window + tokens, batch.block_tables.shape[1] * BLOCK_TOKENS) // SPLIT + 2  # Of one sequence.
        return cls(
            job_tokens=job_tokens,
            runs=(batch.decodes + batch.chunks + tokens // job_tokens) * splits + 1,
            partials=min(tokens * splits * kv_heads, threads * _PARTIAL_FLOATS // (group * state_floats)),
            tasks=threads * min(32, 8 * tokens),
            state_floats=state_floats,
            scratch_floats=LANES + (QUERY_ROWS + job_tokens * group) * (ROW_STRIDE + state_floats + 3),
        )


@inline
def _split(cache: tuple[Pointer, ...], kv_head: int, shape: tuple[int, int], blocks: Pointer, count: int) -> Split:
    (keys, values, key_scales, value_scales), (kv_heads, head_dim) = cache, shape
    first, stride = kv_head * BLOCK_TOKENS, kv_heads * BLOCK_TOKENS
    return (
        (keys + first * head_dim, blocks, count - 1, stride * head_dim),
        (values + first * head_dim, blocks, count - 1, stride * head_dim),
        (key_scales + first, blocks, count - 1, stride),
        (value_scales + first, blocks, count - 1, stride),
    )


@inline
def _blocks_of_run(block_tables: BlockTables, tokens: Pointer, run: Pointer) -> Pointer:
    return blocks_of(block_tables, tokens[run[FIRST] * WORDS + ROW], run[RUN_SPLIT])


@inline
def _block(pages: Pages, index: int) -> Pointer:
    """Past the end, this stays on the last block."""
    elements, numbers, last, stride = pages
    return elements + numbers[min(index, last)] * stride


@inline
def _shifted(pages: Pages, elements: int) -> Pages:
    return pages[0] + elements, pages[1], pages[2], pages[3]


@inline
def _fetch(pages: Pages, head_dim: int) -> None:
    for index in range(pages[2] + 1):
        block = _block(pages, index)
        for line in range(0, BLOCK_TOKENS * head_dim, CACHE_LINE if is_int8(block) else CACHE_LINE // 2):
            prefetch(block + line)


@inline
def _load_query(queries: Queries, row: int, source: Pointer, head_dim: int, as_pairs: bool, scratch: Pointer) -> None:
    """Scale one query of a job. The scale includes the change to base 2."""
    _, vectors, scales, _, _ = queries
    scale, vector = float32(softmax.LOG2_E / math.sqrt(head_dim)), vectors + row * ROW_STRIDE
    scaled = scratch if as_pairs else vector
    for i in range(head_dim):
        scaled[i] = source[i] * scale
    if as_pairs:
        scales[row] = round_to_pairs(vector, scaled, head_dim)


@inline
def _attend_to_split(
    queries: Queries,
    rows: tuple[int, int],
    split: Split,
    ahead: Split,
    origin: int,
    head_dim: int,
    merges: bool,
    scratch: Pointer,
) -> None:
    """Write the states of a run's queries for the split that starts at `origin`, or with `merges` add to them.

    The tiles are even, since a short one waits on its own sums. They share out the prefetching of the next split.
    """
    (states, vectors, scales, firsts, ends), (keys, values, key_scales, value_scales) = queries, split
    first_row, row_count = rows
    zeros, scores, unmerged = scratch, scratch + LANES, scratch + LANES + QUERY_ROWS * ROW_STRIDE
    state_floats, tiles = head_dim + STATE_TAIL, -(-row_count // QUERY_ROWS)
    pace = -(-CACHE_LINE // tiles)
    for tile in range(tiles):
        top = first_row + row_count * tile // tiles
        height = first_row + row_count * (tile + 1) // tiles - top
        earliest, latest = firsts[top], ends[top]
        for row in range(top, top + height):
            earliest, latest = min(earliest, firsts[row]), max(latest, ends[row])
        low, high = max(0, earliest - origin), min(SPLIT, latest - origin)
        first_block, end_block = low // BLOCK_TOKENS, -(-high // BLOCK_TOKENS)
        own_part, x = BLOCK_TOKENS * head_dim * tile // tiles, vectors + top * ROW_STRIDE
        fresh = unmerged if merges else states + top * state_floats

        if is_int8(keys[0]):
            for index in range(first_block, end_block):
                prefetch(_block(ahead[2], index))
                prefetch(_block(ahead[3], index))
                target, panel = (scores + index * BLOCK_TOKENS, ROW_STRIDE), (_block(keys, index), 2 * LANES, 0)
                later = _block(ahead[0], index) + own_part, pace
                both_scales = scales + top, _block(key_scales, index)
                multiply(height, 1, target, (zeros, 0), (x, ROW_STRIDE), panel, head_dim // 2, later, both_scales)
        else:
            score(height, scores, x, head_dim, keys, (first_block, end_block), _shifted(ahead[0], own_part), pace)
        for row in range(height):
            weights, first, end = scores + row * ROW_STRIDE, firsts[top + row] - origin, ends[top + row] - origin
            softmax.weigh(fresh + row * state_floats, head_dim, weights, first, end, end_block * BLOCK_TOKENS)
            if is_int8(keys[0]):  # An unwritten position's weight may become NaN, but lies outside low:high.
                for index in range(first_block, end_block):
                    scale_lanes(weights + index * BLOCK_TOKENS, _block(value_scales, index))
        mix(height, (fresh, state_floats), scores, head_dim, values, (low, high), _shifted(ahead[1], own_part), pace)
        for row in range(height if merges else 0):
            softmax.merge(states + (top + row) * state_floats, fresh + row * state_floats, head_dim)


def attend(
    task: int,
    scratch: Pointer,
    plan: Pointer,
    batch_rows: int,
    most_runs: int,
    tasks_per_thread: int,
    partials: Pointer,
    kv_heads: int,
    group: int,
    head_dim: int,
    sinks: Pointer,
    has_sinks: int,
    out: Pointer,
    source: Pointer,
    source_stride: int,
    keys: Pointer,
    values: Pointer,
    key_scales: Pointer,
    value_scales: Pointer,
    slots: Pointer,
    tables: Pointer,
    table_stride: int,
) -> None:
    """Do a task's jobs, each for one KV head. A job's queries are numbered token * group + member."""
    tokens, runs, jobs, tasks = tables_of(plan, batch_rows, most_runs)
    by_slot, cache = (slots, tables, table_stride), (keys, values, key_scales, value_scales)
    heads, shape, state_floats = kv_heads * group, (kv_heads, head_dim), head_dim + STATE_TAIL
    for i in range(LANES):
        scratch[i] = 0
    own_states = scratch + LANES + QUERY_ROWS * (ROW_STRIDE + state_floats)

    for item in range(tasks[task], tasks[task + 1]):
        job, kv_head = jobs + item // kv_heads * WORDS, item % kv_heads
        job_tokens, first_run = tokens + job[FIRST] * WORDS, runs + job[FIRST_RUN] * WORDS
        if item == tasks[task - task % tasks_per_thread]:  # Nothing has prefetched a thread's first split.
            split = _split(cache, kv_head, shape, _blocks_of_run(by_slot, tokens, first_run), first_run[RUN_BLOCKS])
            _fetch(split[0], head_dim)
            _fetch(split[1], head_dim)

        rows, merges = (job[END] - job[FIRST]) * group, job[END_RUN] - job[FIRST_RUN] > 1
        states, vectors = own_states, own_states + rows * state_floats
        if job_tokens[PARTIALS] != UNDIVIDED:
            states = partials + partial_of(job_tokens, first_run[RUN_SPLIT], kv_head, kv_heads) * group * state_floats
        firsts = as_ints(vectors + rows * (ROW_STRIDE + 1))
        ends = firsts + rows
        queries = states, vectors, vectors + rows * ROW_STRIDE, firsts, ends
        for token in range(job[END] - job[FIRST]):
            record = job_tokens + token * WORDS
            for member in range(group):
                row = token * group + member
                query = source + record[ROW] * source_stride + (kv_head * group + member) * head_dim
                _load_query(queries, row, query, head_dim, is_int8(keys), scratch + LANES)
                firsts[row], ends[row] = record[FIRST_KEY], record[END_KEY]
        for row in range(rows if merges else 0):
            softmax.clear(states + row * state_floats, head_dim)

        for number in range(job[FIRST_RUN], job[END_RUN]):
            run = runs + number * WORDS
            next_head = kv_head if number + 1 < job[END_RUN] else (kv_head + 1) % kv_heads
            next_run = first_run if next_head > kv_head else run + WORDS
            split = _split(cache, kv_head, shape, _blocks_of_run(by_slot, tokens, run), run[RUN_BLOCKS])
            ahead = _split(cache, next_head, shape, _blocks_of_run(by_slot, tokens, next_run), next_run[RUN_BLOCKS])
            own_rows = (run[FIRST] - job[FIRST]) * group, (run[END] - run[FIRST]) * group
            _attend_to_split(queries, own_rows, split, ahead, run[RUN_SPLIT] * SPLIT, head_dim, merges, scratch)

        for row in range(rows if job_tokens[PARTIALS] == UNDIVIDED else 0):
            batch_row, head = job_tokens[row // group * WORDS + ROW], kv_head * group + row % group
            if has_sinks:
                softmax.add_sink(states + row * state_floats, head_dim, sinks[head])
            softmax.finish(out + (batch_row * heads + head) * head_dim, states + row * state_floats, head_dim)


def merge_partials(
    task: int,
    scratch: Pointer,
    tasks: int,
    tokens: Pointer,
    batch_rows: int,
    partials: Pointer,
    kv_heads: int,
    group: int,
    head_dim: int,
    sinks: Pointer,
    has_sinks: int,
    out: Pointer,
) -> None:
    """Finish a share of the queries whose jobs were divided."""
    state_floats, heads = head_dim + STATE_TAIL, kv_heads * group
    first, end = share(batch_rows * heads, task, tasks)
    for query in range(first, end):
        token, head = tokens + query // heads * WORDS, query % heads
        if token[PARTIALS] != UNDIVIDED:
            softmax.clear(scratch, head_dim)
            kv_head, member = divmod(head, group)
            for split in range(token[FIRST_SPLIT], token[END_SPLIT]):
                state = partials + (partial_of(token, split, kv_head, kv_heads) * group + member) * state_floats
                for line in range(0, state_floats, LANES):  # The next query's, which another thread may have written.
                    prefetch(state + state_floats + line)
                softmax.merge(scratch, state, head_dim)
            if has_sinks:
                softmax.add_sink(scratch, head_dim, sinks[head])
            softmax.finish(out + (token[ROW] * heads + head) * head_dim, scratch, head_dim)
