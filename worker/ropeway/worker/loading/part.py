"""Names the part of a matrix that one rank loads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Part(NamedTuple):
    rows: Tensor | None = None  # On the host, in the order that is wanted. None is all of them.
    columns: slice = slice(None)

    @property
    def row_index(self) -> Tensor | slice:
        return slice(None) if self.rows is None else self.rows

    def of(self, matrix: Tensor) -> Tensor:
        """Return that part. Of a tensor that is mapped from a file, nothing else is read."""
        return self.of_rows(matrix[:, self.columns])

    def of_rows(self, x: Tensor) -> Tensor:
        return x if self.rows is None else x[self.rows.to(x.device)]

    def runs(self, widths: Sequence[int]) -> Iterator[tuple[int, "Part"]]:
        """For matrices of these widths that are stacked, yield each run of rows that lie in one, with its number."""
        if self.rows is None:
            yield from ((number, self) for number in range(len(widths)))
            return
        ends = torch.tensor(widths).cumsum(0)
        matrices = torch.searchsorted(ends, self.rows.contiguous(), right=True)
        numbers, lengths = matrices.unique_consecutive(return_counts=True)
        for number, rows in zip(numbers.tolist(), self.rows.split(lengths.tolist()), strict=True):
            yield number, Part(rows - (ends[number] - widths[number]), self.columns)


WHOLE_MATRIX = Part()
