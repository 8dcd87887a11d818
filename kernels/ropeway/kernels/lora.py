"""How LoRA adapters lie in memory. Every back end reads the same layout.

A `Linear` may stack several modules, such as the query, key and value projections, and an adapter has A and B for each.
A segment is a run of the `Linear`'s outputs that belong to one module. The model numbers all of its segments.

An adapter is one buffer, so that paging it in is one copy. It begins with an `Entry` of int32 for each segment. The
matrices follow in panels of 16 outputs: A as `[rank / 16, inputs, 16]`, and then B as `[outputs / 16, rank, 16]`.
Zeros pad the rank and the outputs to whole panels.

An adapter may also replace rows of the embedding or the head. Such an entry has no rank, and its outputs count those
rows. It leads to their numbers, as int32, and then to their values as `[rows / 16, inputs, 16]`. Both are padded too.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

PANEL = 16  # Offsets count runs of this many elements, so that an int32 reaches all of a pool.
MAX_RANK = 512
TILE_ROWS = 16


class Entry(IntEnum):
    OFFSET = 0  # Of A, from the start of the adapter.
    RANK = 1  # With its padding. It is 0 if the adapter leaves the segment alone.
    FIRST_OUTPUT = 2
    OUTPUTS = 3


class Tile(IntEnum):
    """Up to `TILE_ROWS` rows of a batch that have one adapter. They need not be adjacent."""

    ADAPTER = 0  # Its offset in the pool.
    COUNT = 1  # It is 0 in a tile that is not used.
    ROWS = 2  # The first of their numbers.


TILE_WORDS = Tile.ROWS + TILE_ROWS


class Segments(NamedTuple):
    """Those of one `Linear`."""

    first: int
    total: int
    widest: int


class Update(NamedTuple):
    """An adapter adds `x @ a.T @ b.T` to a segment."""

    first_output: int
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], with the adapter's scaling in it


class Replacement(NamedTuple):
    """An adapter has its own values for some rows of the embedding or the head."""

    numbers: Tensor  # [rows], ascending
    values: Tensor  # [rows, inputs]


def pack_adapter(changes: Sequence[Update | Replacement | None], dtype: torch.dtype) -> Tensor:
    """Return the buffer, on the host, of an adapter with these changes to the model's segments."""
    header = torch.zeros(_header_elements(len(changes), dtype), dtype=dtype)
    entries = header.view(torch.int32).view(-1, len(Entry))
    parts = [header]
    size = len(header)
    for segment, change in enumerate(changes):
        if change is None:
            continue
        if isinstance(change, Update):
            outputs, rank = change.b.shape
            entries[segment] = torch.tensor([size // PANEL, _padded(rank), change.first_output, outputs])
            pieces = _in_panels(change.a, dtype), _in_panels(functional.pad(change.b, (0, -rank % PANEL)), dtype)
        else:
            entries[segment] = torch.tensor([size // PANEL, 0, 0, len(change.numbers)])
            numbers = functional.pad(change.numbers.int(), (0, -len(change.numbers) % PANEL))
            pieces = numbers.view(dtype), _in_panels(change.values, dtype)
        parts += pieces
        size += sum(map(len, pieces))
    return torch.cat(parts)


def tiles_of(start: int, rows: Sequence[int]) -> Iterator[list[int]]:
    """Yield the tiles for the rows that have the adapter at this element of the pool."""
    for first in range(0, len(rows), TILE_ROWS):
        own_rows = rows[first : first + TILE_ROWS]
        yield [start // PANEL, len(own_rows), *own_rows, *[0] * (TILE_ROWS - len(own_rows))]


def adapter_elements(shapes: Sequence[tuple[int, int]], rank: int, dtype: torch.dtype) -> int:
    """Return the size of an adapter that has this rank in every segment. Each shape is outputs and inputs."""
    matrices = sum(_padded(rank) * (_padded(outputs) + inputs) for outputs, inputs in shapes)
    return _header_elements(len(shapes), dtype) + matrices


def _in_panels(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    panels: Tensor = functional.pad(matrix.to(dtype), (0, 0, 0, -len(matrix) % PANEL)).unflatten(0, (-1, PANEL))
    return panels.transpose(1, 2).flatten()


def _header_elements(segments: int, dtype: torch.dtype) -> int:
    return _padded(segments * len(Entry) * torch.int32.itemsize // dtype.itemsize)


def _padded(count: int) -> int:
    return count + -count % PANEL
