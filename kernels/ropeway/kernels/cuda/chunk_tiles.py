"""Cuts a batch's prefill chunks into tiles of rows, one for each program along a grid's second axis.

A token has GROUP rows, and a tile has up to ROWS rows of one chunk.
"""
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ropeway.kernels.interface import Batch, UnsupportedError

_MAX_TILES = 65_535  # CUDA's limit on a grid's second axis. The warm-up's largest batch finds whether it is enough.


def most_tiles(batch: Batch, group: int, rows: int) -> int:
    tokens = len(batch.slots)
    tiles = tokens * group // rows + batch.chunks
    if tiles > _MAX_TILES:
        raise UnsupportedError(
            f"{tokens} tokens with {group} query heads for each KV head are too many for one launch: "
            "lower --max-num-batched-tokens"
        )
    return tiles


@triton.jit
def tile_number(query_starts: tl.tensor, counts: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """This program's tile, which is negative if the batch has fewer tiles than the launch has programs.

    Chunk c begins at tile `rows before it // ROWS + c`, which needs no prefix sum and wastes at most one tile a chunk.
    """
    decodes, chunks = tl.load(counts), tl.load(counts + 1)
    starts = query_starts + decodes
    tiles = (tl.load(starts + chunks) - tl.load(starts)) * GROUP // ROWS + chunks
    return tiles - 1 - tl.program_id(1)  # A chunk's last tile has the most keys, so it starts first.


@triton.jit
def locate_tile(query_starts: tl.tensor, counts: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """The first token and the length of this program's chunk, and its first row in that chunk."""
    tile = tile_number(query_starts, counts, GROUP, ROWS)
    decodes, chunks = tl.load(counts), tl.load(counts + 1)
    starts = query_starts + decodes
    origin = tl.load(starts)
    chunk = chunk_of_tile(starts, origin, chunks, tile, GROUP, ROWS)
    start = tl.load(starts + chunk)
    return start, tl.load(starts + chunk + 1) - start, (tile - (start - origin) * GROUP // ROWS - chunk) * ROWS


@triton.jit
def chunk_of_tile(
    starts: tl.tensor, origin: tl.tensor, chunks: tl.tensor, tile: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """The last chunk that begins at or before a tile. `origin` is the first token of the first chunk."""
    low, high = chunks * 0, chunks
    while high - low > 1:
        middle = (low + high) // 2
        reached = (tl.load(starts + middle) - origin) * GROUP // ROWS + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low
