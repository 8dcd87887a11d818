"""The 4-bit format: each group of a row's weights has 16 evenly spaced levels, given by a scale and a zero point."""

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.eight_bit import SMALLEST_SCALE

GROUPS = (32, 64, 128)  # The sizes that the kernels take.
GROUP = 64  # The size that `quantize` makes.
ZERO_STEP = 1 / 8
TOP = 15  # The highest level.
# The search works on whole numbers up to this size. Its sums are then exact, so every processor finds the same levels.
GRID = 4095
assert GROUP * TOP * GRID < 2**24
# The shares of a group's lowest and highest weights that the levels are made to reach.
CLIPPINGS = ((1.0, 1.0), (0.9, 1.0), (1.0, 0.9), (0.9, 0.9), (0.8, 0.8))


def quantize(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return values, scales and zeros. A group with NaN or infinity gets a scale that is not finite.

    Each clipping assigns the weights to levels, and least squares fits a line to that. The closest fit wins.
    """
    outputs, inputs = rows.shape
    groups = functional.pad(rows.float(), (0, -inputs % GROUP)).view(-1, GROUP)
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    unit = ((high - low).double() * (1 / GRID)).float().clamp(min=SMALLEST_SCALE)
    whole = (groups / unit).round_()

    shares = rows.new_tensor(CLIPPINGS, dtype=torch.float32).T[..., None, None]
    bottoms, tops = shares[0] * (low / unit), shares[1] * (high / unit)
    inverses = TOP / (tops - bottoms).clamp(min=1)
    levels, products = torch.empty_like(whole), torch.empty_like(whole)
    sums = []
    for bottom, inverse in zip(bottoms, inverses, strict=True):
        torch.sub(whole, bottom, out=levels).mul_(inverse).round_().clamp_(0, TOP)
        sums += [levels.sum(1), torch.mul(levels, whole, out=products).sum(1), levels.square_().sum(1)]
    step, zero = _best_fit(torch.stack(sums).double().view(len(CLIPPINGS), 3, -1), whole.sum(1).double())

    values = whole.div_(step[:, None]).add_(zero[:, None]).round_().clamp_(0, TOP).to(torch.uint8)
    scales = _without_low_byte(step * unit[:, 0]).view(torch.float32).where(unit[:, 0].isfinite(), torch.nan)
    return values.view(outputs, -1)[:, :inputs], scales.view(outputs, -1), zero.view(outputs, -1)


def group_words(scales: Tensor, zeros: Tensor) -> Tensor:
    """Return an int32 for each group: the float32 scale, with the zero point's number of steps as its low byte."""
    return _without_low_byte(scales) | (zeros / ZERO_STEP).to(torch.int32)


def _best_fit(sums: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    """Return the step between levels and the zero point, from each clipping's sums."""
    of_levels, of_products, of_squares = sums.unbind(1)
    covariance = GROUP * of_products - of_levels * total
    variance = GROUP * of_squares - of_levels * of_levels
    # Where every weight has one level, the line is taken through zero.
    steps = torch.where(variance > 0, covariance / variance, total.abs() / (GROUP * TOP))
    best = (steps * covariance).argmax(0, keepdim=True)
    step = steps.gather(0, best)[0].nan_to_num().clamp(min=1)
    zero = (of_levels.gather(0, best)[0] - total / step) * (1 / GROUP / ZERO_STEP)
    return step.float(), (zero.nan_to_num().round() * ZERO_STEP).clamp(0, TOP + 1).float()


def _without_low_byte(scales: Tensor) -> Tensor:
    """A 16-bit scale loses nothing."""
    return scales.view(torch.int32) & -256
