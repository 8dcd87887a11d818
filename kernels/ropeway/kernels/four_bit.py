"""The 4-bit format: each group of a row's weights has 16 evenly spaced levels, given by a scale and a zero point."""

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.eight_bit import SMALLEST_SCALE

GROUPS = (32, 64, 128)  # The sizes that the kernels take.
GROUP = 64  # The size that `quantize` makes.
TOP = 15  # The highest level.
# The search works on whole numbers up to this size. Its sums are then exact, so every processor finds the same levels.
GRID = 4095
assert GROUP * TOP * GRID < 2**24
CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8)  # The shares of a group's range that the levels are made to span.
_SAMPLED_ROWS = 512
_MAX_INPUT_SCALE = 16


def sampled_rows(outputs: int) -> slice:
    """Return the rows that decide a matrix's `input_scales`. Of a matrix of only those, it returns every row."""
    return slice(None, None, max(1, outputs // _SAMPLED_ROWS))


def input_scales(matrix: Tensor) -> Tensor:
    """Return the size of each column against the mean. The columns are divided by it, and the inputs multiplied.

    A model gives its largest inputs small weights, which would otherwise get the same errors as their neighbours.
    """
    sizes = matrix[sampled_rows(len(matrix))].abs().nan_to_num(0, 0).double()
    sums = (sizes / sizes.max().clamp(min=SMALLEST_SCALE) * 2**20).round_().sum(0) + 1  # They are exact.
    return (sums * len(sums) / sums.sum()).clamp(1 / _MAX_INPUT_SCALE, _MAX_INPUT_SCALE).float()


def quantize(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return values, scales and zeros. A group with NaN or infinity gets a scale of NaN.

    Each clipping assigns the weights to levels, and least squares fits a scale to that. The closest fit wins. One level
    is always exactly 0, so that a tiny weight does not grow.
    """
    outputs, inputs = rows.shape
    groups = functional.pad(rows.float(), (0, -inputs % GROUP)).view(-1, GROUP)
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    unit = ((high - low).double() * (1 / GRID)).float().clamp(min=SMALLEST_SCALE)
    whole = (groups / unit).round_()
    zero = (low / unit * (-TOP / GRID)).round_().nan_to_num()

    best_gain, step = torch.zeros_like(unit, dtype=torch.float64), torch.ones_like(unit)
    for share in CLIPPINGS:
        levels = (whole * (TOP / GRID / share)).round_().add_(zero).clamp_(0, TOP).sub_(zero)
        products = (levels * whole).sum(1, keepdim=True).double()
        slope = products / levels.square_().sum(1, keepdim=True).clamp(min=1).double()
        better = slope * products > best_gain
        best_gain, step = torch.where(better, slope * products, best_gain), torch.where(better, slope.float(), step)

    values = whole.div_(step).round_().add_(zero).clamp_(0, TOP).to(torch.uint8)
    scales = _without_low_byte(step * unit).view(torch.float32).where(unit.isfinite(), torch.nan)
    return values.view(outputs, -1)[:, :inputs], scales.view(outputs, -1), zero.view(outputs, -1)


def group_words(scales: Tensor, zeros: Tensor) -> Tensor:
    """Return an int32 for each group: the float32 scale, with the zero point as its low byte."""
    return _without_low_byte(scales) | zeros.to(torch.int32)


def scales_and_zeros(words: Tensor) -> tuple[Tensor, Tensor]:
    """Undo `group_words`."""
    return _without_low_byte(words).view(torch.float32), (words & 255).float()


def _without_low_byte(scales: Tensor) -> Tensor:
    """A 16-bit scale loses nothing."""
    return scales.view(torch.int32) & -256
