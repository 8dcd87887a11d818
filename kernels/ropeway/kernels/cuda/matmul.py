"""A linear layer whose rows do not depend on the batch.

Each output is one chain of tensor-core steps over the inputs in order, never split between programs. So tiles may be
any shape, provided all use the same instruction: `wgmma` and `tcgen05` take 64 rows or more.
"""
# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.cuda.gpu import Gpu
from ropeway.kernels.interface import Linear


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# Largest first. Small tiles serve batches that are bound by reading the weights, so they keep more loads in flight.
TILINGS = (
    Tiling(rows=128, outputs=256, inputs=64, warps=8, stages=4),
    Tiling(rows=128, outputs=128, inputs=64, warps=8, stages=5),
    Tiling(rows=64, outputs=128, inputs=64, warps=4, stages=4),
    Tiling(rows=64, outputs=64, inputs=128, warps=4, stages=5),
    Tiling(rows=64, outputs=32, inputs=128, warps=4, stages=7),
    Tiling(rows=64, outputs=16, inputs=128, warps=4, stages=8),
)
_BAND = tl.constexpr(8)  # Row tiles that run side by side, sharing each tile of weights in L2.


def linear(x: Tensor, layer: Linear, gpu: Gpu, dtype: torch.dtype) -> Tensor:
    rows = len(x)
    out = x.new_empty(rows, layer.outputs, dtype=dtype)
    tiling = _choose_tiling(rows, layer.outputs, gpu)
    stage_bytes = (tiling.rows + tiling.outputs) * tiling.inputs * x.element_size()
    _linear[(programs(tiling, rows, layer.outputs),)](
        out,
        x,
        x.stride(0),
        layer.weight,
        layer.bias,
        rows,
        OUTPUTS=layer.outputs,
        INPUTS=layer.inputs,
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.inputs,
        num_warps=tiling.warps,
        num_stages=min(tiling.stages, stages_within(gpu.shared_bytes, stage_bytes, gpu)),
        enable_fp_fusion=False,
    )
    return out


def _choose_tiling(rows: int, outputs: int, gpu: Gpu) -> Tiling:
    """The largest that keeps the GPU busy. Rows round up to a power of two, so that a warm-up can meet every case."""
    rows = max(triton.next_power_of_2(rows), TILINGS[-1].rows)
    enough = 0.9 * gpu.multiprocessors
    usable = TILINGS if gpu.asynchronous_mma else TILINGS[1:]  # `mma.sync` needs registers for its operands too.
    busy = (tiling for tiling in usable if tiling.rows <= rows and programs(tiling, rows, outputs) >= enough)
    return next(busy, TILINGS[-1])


def stages_within(shared_bytes: int, stage_bytes: int, gpu: Gpu) -> int:
    """The longest pipeline that fits. With `mma.sync` the last stage is in registers, and takes no shared memory."""
    buffers = shared_bytes // stage_bytes
    return buffers if gpu.asynchronous_mma else buffers + 1


def programs(tiling: Tiling, rows: int, outputs: int) -> int:
    return -(-rows // tiling.rows) * -(-outputs // tiling.outputs)


@triton.jit
def tile_corner(
    row_count: tl.tensor, OUTPUTS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr
) -> tl.tuple:
    """This program's first row and first output."""
    BAND_PROGRAMS: tl.constexpr = _BAND * ((OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS)
    band_start = tl.program_id(0) // BAND_PROGRAMS * _BAND
    band_height = tl.minimum(tl.cdiv(row_count, TILE_ROWS) - band_start, _BAND)
    in_band = tl.program_id(0) % BAND_PROGRAMS
    first_row = (band_start + in_band % band_height).to(tl.int64) * TILE_ROWS
    return first_row, (in_band // band_height).to(tl.int64) * TILE_OUTPUTS


@triton.jit(do_not_specialize=["row_count"])
def _linear(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    first_row, first_output = tile_corner(row_count, OUTPUTS, TILE_ROWS, TILE_OUTPUTS)

    # Only the tile's corner takes 64 bits, which spares registers.
    x += first_row * x_stride
    weight += first_output * INPUTS
    out += first_row * OUTPUTS + first_output
    rows, outputs, inputs = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_OUTPUTS), tl.arange(0, TILE_INPUTS)
    real_rows = rows[:, None] < (row_count - first_row).to(tl.int32)
    real_outputs = (outputs[None, :] < (OUTPUTS - first_output).to(tl.int32)) | (OUTPUTS % TILE_OUTPUTS == 0)

    sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    if bias is not None:  # First, because the compiler would move it here anyway for tilings that loop only once.
        sums += tl.load(bias + first_output + outputs[None, :], real_outputs).to(tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        real_inputs = (inputs < INPUTS - start) | (INPUTS % TILE_INPUTS == 0)
        left = tl.load(x + start + (rows[:, None] * x_stride + inputs[None, :]), real_rows & real_inputs[None, :], 0.0)
        right = tl.load(
            weight + start + (outputs[None, :] * INPUTS + inputs[:, None]), real_outputs & real_inputs[:, None], 0.0
        )
        sums = tl.dot(left, right, sums)
    tl.store(out + (rows[:, None] * OUTPUTS + outputs[None, :]), sums, real_rows & real_outputs)
