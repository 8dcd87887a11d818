"""A matrix of a quantised checkpoint, and the part of it that a rank wants."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ropeway.worker.loading.part import Part
from ropeway.worker.loading.weights import Weights


class StoredMatrix(NamedTuple):
    """The part's first column must begin a group."""

    weights: Weights
    name: str
    outputs: int
    inputs: int
    rows: Tensor | slice
    columns: range

    @classmethod
    def of(cls, weights: Weights, name: str, outputs: int, inputs: int, part: Part) -> Self:
        return cls(weights, name, outputs, inputs, part.row_index, range(inputs)[part.columns])

    def unpacked(self, words: Tensor, bits: int) -> Tensor:
        """Return the part's values, given a row of words for each output."""
        each = 8 * words.itemsize // bits
        own_words = words[:, self.columns.start // each : -(-self.columns.stop // each)]
        return fields(own_words[self.rows], bits)[:, : len(self.columns)]


def fields(words: Tensor, bits: int) -> Tensor:
    """Return each word of a row as its values of 4 or 8 bits, a byte each and the lowest first."""
    octets = words.flatten().contiguous().view(torch.uint8)
    if bits == 4:
        pairs = octets.short()
        octets = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return octets.view(len(words), words.shape[1] * 8 * words.itemsize // bits)
