"""A weight matrix in any format, as a back end is given it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from ropeway.kernels import eight_bit, four_bit, fp4

FP8_GROUP = 128
_FORMATS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}
# So many weights are quantised at once. Their float32 copies stay in a CPU's second-level cache, or keep a GPU busy.
_SLICE_WEIGHTS = {"cpu": 1 << 17, "cuda": 1 << 24}


@dataclass(frozen=True)
class Weight:
    """The matrix is `(values - zeros) * scales`, where each group of adjacent inputs has a scale for each output.

    A row's last group may be short. An int8 row is one group, an fp8 group is `FP8_GROUP` inputs, and a group of int4
    or uint8 is one of `four_bit.GROUPS`. fp4's values and scales are the codes that `fp4` describes. 4-bit values take
    a byte each here.
    """

    values: Tensor  # [outputs, inputs]. The dtype is the format, but see `unsigned_format`.
    scales: Tensor | None = None  # float32 [outputs, groups], or for fp4 uint8
    zeros: Tensor | None = None  # For int4 and uint8: float32 [outputs, groups], whole numbers
    group: int = 0
    order: Tensor | None = None  # For those too: int32 [inputs], the input that each column multiplies, if not its own
    input_scales: Tensor | None = None  # For int4: float32 [inputs], one more factor of each column
    scaled_by_row: bool = False  # For fp8: whether all of a row's groups have the same scale
    unsigned_format: str = "int4"  # The format if the values are uint8: int4, fp4 or uint8
    row_scales: Tensor | None = None  # For fp4: float32 [outputs, 1], one more factor of each row

    @property
    def format(self) -> str:
        return self.unsigned_format if self.values.dtype == torch.uint8 else _FORMATS.get(self.values.dtype, "float")

    def restore(self) -> Tensor:
        """Return the matrix as float32."""
        groups = torch.arange(self.values.shape[1], device=self.values.device) // (self.group or 1)
        if self.scales is not None and self.row_scales is not None:
            return fp4.numbers(self.values) * (fp4.group_scales(self.scales, self.group) * self.row_scales)[:, groups]
        matrix = self.values.float()
        if self.zeros is not None:
            matrix = matrix - self.zeros[:, groups]
        if self.scales is not None:
            matrix = matrix * self.scales[:, groups]
        if self.input_scales is not None:
            matrix = matrix * self.input_scales
        return matrix if self.order is None else matrix[:, self.order.argsort()]

    def rows(self, index: Tensor | slice) -> Self:
        return replace(self, **{name: part[index] for name, part in self._by_row().items()})

    def times(self, gains: Tensor) -> Self:
        """Return a quantised matrix with each row multiplied by its gain. `gains` is `[outputs, 1]`."""
        if self.row_scales is not None:
            return replace(self, row_scales=self.row_scales * gains)
        assert self.scales is not None
        return replace(self, scales=self.scales * gains)

    def input_map(self, device: torch.device) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Return both the order and the scales of the inputs, or neither if the columns take them as they are."""
        if self.order is None and self.input_scales is None:
            return None, None
        inputs = self.values.shape[1]
        order = torch.arange(inputs, dtype=torch.int32) if self.order is None else self.order
        return order.to(device), (torch.ones(inputs) if self.input_scales is None else self.input_scales).to(device)

    def stacks_with(self, other: "Weight") -> bool:
        if self.input_scales is not None or other.input_scales is not None:
            return False
        if (self.format, self.group, self.values.dtype) != (other.format, other.group, other.values.dtype):
            return False
        if self.order is not None and other.order is not None:
            return torch.equal(self.order, other.order)
        return self.order is other.order

    def _by_row(self) -> dict[str, Any]:
        """Return the tensors that have a row for each output, by name."""
        parts = {name: getattr(self, name) for name in ("values", "scales", "zeros", "row_scales")}
        return {name: part for name, part in parts.items() if part is not None}


def stack(parts: Sequence[Weight]) -> Weight:
    """Return the parts' rows as one matrix. Each must stack with the first."""
    joined: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]) for name in parts[0]._by_row()}
    return replace(parts[0], **joined, scaled_by_row=all(part.scaled_by_row for part in parts))


def as_weight(
    matrix: Tensor | Weight, format: str | None, device: torch.device, sample: Tensor | None = None
) -> Weight:
    """Quantise a matrix of floats to `format`, if there is one, on the device. A `Weight` is returned as it is.

    Rows of a larger matrix get the values that they have in it, given its `four_bit.sampled_rows` as `sample`.
    """
    if isinstance(matrix, Weight):
        return matrix
    if format is None:
        return Weight(matrix)
    step = max(1, _SLICE_WEIGHTS.get(device.type, matrix.numel()) // matrix.shape[1])
    input_scales = four_bit.input_scales(matrix if sample is None else sample).to(device) if format == "int4" else None
    first = _quantize(matrix[:step].to(device), format, input_scales)
    whole = first.rows(torch.arange(len(matrix), device=device) % step)  # Later slices overwrite the repeats.
    for start in range(step, len(matrix), step):
        part = _quantize(matrix[start : start + step].to(device), format, input_scales)
        for target, source in ((whole.values, part.values), (whole.scales, part.scales), (whole.zeros, part.zeros)):
            if target is not None and source is not None:
                target[start : start + step] = source
    return whole


def _quantize(rows: Tensor, format: str, input_scales: Tensor | None) -> Weight:
    inputs = rows.shape[1]
    if input_scales is not None:
        return Weight(*four_bit.quantize(rows.float() / input_scales), four_bit.GROUP, input_scales=input_scales)
    if format == "int8":
        values, scales = eight_bit.quantize(rows)
        return Weight(values, scales[:, None], group=inputs)
    values, scales = eight_bit.quantize(rows, torch.float8_e4m3fn)
    return Weight(values, scales[:, None].repeat(1, -(-inputs // FP8_GROUP)), group=FP8_GROUP, scaled_by_row=True)
