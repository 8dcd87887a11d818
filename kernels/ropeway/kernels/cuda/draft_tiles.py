"""Cuts the queries of decodes with drafts into tiles of rows.

A token has GROUP rows, and a tile has up to ROWS rows of one decode. Unlike a chunk's tiles, these are numbered with no
gaps, because their count decides how many programs share each one's keys.
"""
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

_DECODES_AT_ONCE = tl.constexpr(256)


@triton.jit
def count_tiles(query_starts: tl.tensor, decodes: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    count = decodes * 0
    for first in range(0, decodes, _DECODES_AT_ONCE):
        count += tl.sum(_tiles_of_each(query_starts, first, decodes, GROUP, ROWS))
    return count


@triton.jit
def locate_tile(
    query_starts: tl.tensor, decodes: tl.tensor, tile: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The first token and the length of a tile's decode, and the tile's first row in that decode."""
    decode, first_tile, count = decodes * 0, decodes * 0, decodes * 0
    for first in range(0, decodes, _DECODES_AT_ONCE):
        tiles = _tiles_of_each(query_starts, first, decodes, GROUP, ROWS)
        earlier = (count + tl.cumsum(tiles, 0) <= tile).to(tl.int32)
        decode += tl.sum(earlier)
        first_tile += tl.sum(tiles * earlier)
        count += tl.sum(tiles)
    start = tl.load(query_starts + decode)
    return start, tl.load(query_starts + decode + 1) - start, (tile - first_tile) * ROWS


@triton.jit
def _tiles_of_each(
    query_starts: tl.tensor, first: tl.tensor, decodes: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    numbers = first + tl.arange(0, _DECODES_AT_ONCE)
    real = numbers < decodes
    lengths = tl.load(query_starts + numbers + 1, real, 0) - tl.load(query_starts + numbers, real, 0)
    return tl.cdiv(lengths * GROUP, ROWS)
