"""A linear layer for quantised weights, and for experts in any format.

Weights are widened in registers. The exception is fp8 on a chip with fp8 tensor cores, where activations become fp8.

It computes the transpose, weights times activations: Hopper's tensor cores take only their left operand from registers,
and only their right operand may be narrow. Unless the inputs are split, rows are batch-invariant just as in `matmul`.

A step has one `tl.dot`, because Triton miscompiles two that share their sums on Blackwell (triton-lang/triton#10821).
"""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.cuda import rowwise
from ropeway.kernels.cuda.experts import expert_rows
from ropeway.kernels.cuda.gpu import MAX_REGISTERS, Gpu
from ropeway.kernels.cuda.matmul import Tiling, programs, stages_within, tile_corner
from ropeway.kernels.cuda.packing import STEP_INPUTS
from ropeway.kernels.cuda.quantize import quantize_rows
from ropeway.kernels.cuda.widen import load_step, widen_step
from ropeway.kernels.interface import Linear, Routing

# Largest first. On Hopper a warp takes 16 outputs for all of the tile's rows, so no weight is widened twice.
TILINGS = (
    Tiling(rows=256, outputs=128, inputs=64, warps=8, stages=4),
    Tiling(rows=128, outputs=128, inputs=64, warps=8, stages=4),
    Tiling(rows=64, outputs=64, inputs=128, warps=4, stages=4),
    Tiling(rows=32, outputs=64, inputs=128, warps=4, stages=5),
    Tiling(rows=16, outputs=64, inputs=128, warps=4, stages=7),
)
# For weights in groups, whose steps have one size, and which need registers for more than their sums.
GROUP_TILINGS = tuple(tiling._replace(inputs=STEP_INPUTS) for tiling in TILINGS[1:])
_SMALL_PROGRAMS = 2  # Programs of a small tiling on each multiprocessor, so one widens while another multiplies.
_MAX_EXPERT_ROWS = 128  # In a tile.
_MAX_SPLITS = 8
_MIN_STEPS = 4  # For each split, to fill its pipeline.
_COLUMNS = 512


def linear(x: Tensor, layer: Linear, gpu: Gpu, dtype: torch.dtype, *, exact: bool) -> Tensor:
    rows = len(x)
    out = x.new_empty(rows, layer.outputs, dtype=dtype)
    tiling, splits = _choose_tiling(rows, layer, gpu, exact)
    partials = x.new_empty(rows, splits, layer.outputs, dtype=torch.float32) if splits > 1 else out
    if layer.order is not None:
        x = rowwise.map_inputs(x, layer)
    _multiply(partials, x, layer, gpu, tiling, (programs(tiling, rows, layer.outputs), splits))
    if splits > 1:
        _add_splits[rows, triton.cdiv(layer.outputs, _COLUMNS)](
            out, partials, layer.outputs, splits, _COLUMNS, enable_fp_fusion=False
        )
    return out


def expert_linear(x: Tensor, layer: Linear, routing: Routing, by_token: bool, gpu: Gpu) -> Tensor:
    rows, sources = len(routing.tokens), routing.tokens if by_token else None
    out = x.new_empty(rows, layer.outputs)
    tiling = _expert_tiling(routing, layer, gpu)
    tiles = min(rows, len(layer.weight) + rows // tiling.rows) * programs(tiling, 1, layer.outputs)
    if layer.order is not None:
        x, sources = rowwise.map_inputs(x, layer, routing.experts, sources), None
    _multiply(out, x, layer, gpu, tiling, (tiles, 1), routing.starts, sources)
    return out


def _multiply(
    out: Tensor,
    x: Tensor,
    layer: Linear,
    gpu: Gpu,
    tiling: Tiling,
    grid: tuple[int, int],
    starts: Tensor | None = None,
    sources: Tensor | None = None,
) -> None:
    """The grid is tiles by splits. `starts` are those of a `Routing`, and `sources` the row of `x` for each of its."""
    weight, x_scales = layer.weight, None
    if layer.format == "fp8" and gpu.has_fp8:
        weight = weight.view(torch.float8_e4m3fn)
        x, x_scales = quantize_rows(x)
    weight_bytes = 1 if layer.format != "float" else weight.element_size()  # For int4, this covers the scales too.
    stage_bytes = (tiling.rows * x.element_size() + tiling.outputs * weight_bytes) * tiling.inputs
    is_small = tiling.outputs == TILINGS[-1].outputs
    shared_bytes = gpu.shared_bytes // _SMALL_PROGRAMS if is_small else gpu.shared_bytes
    _packed_linear[grid](
        out,
        x,
        x.stride(0),
        x_scales,
        weight,
        layer.scales,
        layer.bias,
        starts,
        sources,
        len(out),
        FORMAT=layer.format,
        GROUP=layer.group,
        EXPERTS=0 if starts is None else len(weight),
        OUTPUTS=layer.outputs,
        INPUTS=layer.inputs,
        ROW=weight.shape[-1],
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.inputs,
        SPLITS=grid[1],
        WAIT=gpu.wgmma and layer.format != "float" and x_scales is None,
        num_warps=tiling.warps,
        num_stages=min(tiling.stages, stages_within(shared_bytes, stage_bytes, gpu)),
        # Left to choose, the assembler spills there, to fit more programs than shared memory admits.
        maxnreg=MAX_REGISTERS if gpu.tensor_memory and is_small else None,
        enable_fp_fusion=False,
    )


def _tilings(layer: Linear, gpu: Gpu) -> tuple[Tiling, ...]:
    """Without asynchronous products, the largest would spill registers in 8-bit integers."""
    tilings = TILINGS if layer.format in ("float", "int8") else GROUP_TILINGS
    return tilings[1:] if layer.format in ("int8", "uint8") and not gpu.asynchronous_mma else tilings


def _choose_tiling(rows: int, layer: Linear, gpu: Gpu, exact: bool) -> tuple[Tiling, int]:
    """The largest that keeps the GPU busy, and how many programs share each sum.

    Rows round up to a power of two, so that a warm-up can meet every case.
    """
    rows = max(triton.next_power_of_2(rows), TILINGS[-1].rows)
    for tiling in (each for each in _tilings(layer, gpu) if each.rows <= rows):
        if programs(tiling, rows, layer.outputs) >= 0.9 * gpu.multiprocessors:
            return tiling, 1
        if tiling.outputs == TILINGS[-1].outputs:  # Those that follow would only read the weights more often.
            break
    if exact:
        return tiling, 1
    # A narrow layer has too few tiles to draw the memory's bandwidth.
    room = _SMALL_PROGRAMS * gpu.multiprocessors // programs(tiling, rows, layer.outputs)
    return tiling, max(min(room, layer.inputs // (_MIN_STEPS * tiling.inputs), _MAX_SPLITS), 1)


def _expert_tiling(routing: Routing, layer: Linear, gpu: Gpu) -> Tiling:
    """The largest that an expert with twice the mean number of rows would fill. Tokens round up to a power of two."""
    tokens, top_k = routing.rows.shape
    rows = min(2 * triton.next_power_of_2(tokens) * top_k // len(layer.weight), _MAX_EXPERT_ROWS)
    tilings = _tilings(layer, gpu)
    return next((tiling for tiling in tilings if tiling.rows <= rows), tilings[-1])


@triton.jit(do_not_specialize=["row_count"])
def _packed_linear(
    out: tl.tensor,  # [rows, SPLITS, OUTPUTS]
    x: tl.tensor,
    x_stride: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    row_count: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW: tl.constexpr,  # The elements in a row of `weight`.
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    WAIT: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (INPUTS + TILE_INPUTS - 1) // TILE_INPUTS
    if starts is None:
        first_row, first_output = tile_corner(row_count, OUTPUTS, TILE_ROWS, TILE_OUTPUTS)
    else:
        ACROSS: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
        expert, first_row, row_count = expert_rows(starts, tl.program_id(0) // ACROSS, EXPERTS, TILE_ROWS)
        if row_count == 0:
            return
        first_output = (tl.program_id(0) % ACROSS).to(tl.int64) * TILE_OUTPUTS
        weight += expert * OUTPUTS * ROW
        if bias is not None:
            bias += expert * OUTPUTS
        if FORMAT == "fp4":
            scales += expert * OUTPUTS * (1 + STEPS * TILE_INPUTS // (4 * GROUP))
        elif scales is not None:
            scales += expert * OUTPUTS * (1 if FORMAT == "int8" else STEPS * TILE_INPUTS // GROUP)
    split = tl.program_id(1) if SPLITS > 1 else 0
    weight += first_output * ROW
    out += (first_row * SPLITS + split) * OUTPUTS + first_output
    rows, outputs = tl.arange(0, TILE_ROWS)[None, :], tl.arange(0, TILE_OUTPUTS)[:, None]
    inputs = tl.arange(0, TILE_INPUTS)[:, None]
    real_rows = rows < (row_count - first_row).to(tl.int32)
    real_outputs = (outputs < (OUTPUTS - first_output).to(tl.int32)) | (OUTPUTS % TILE_OUTPUTS == 0)
    if scales is not None:
        scales += first_output + outputs
    if sources is None:
        x += first_row * x_stride
        x_offsets = rows * x_stride
    else:
        x_offsets = tl.load(sources + first_row + rows, real_rows, 0).to(tl.int64) * x_stride

    sums = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    for step in range(split, STEPS, SPLITS):
        packed = load_step(weight, step, real_outputs, FORMAT, ROW, TILE_INPUTS)
        real_inputs = (inputs < INPUTS - step * TILE_INPUTS) | (INPUTS % TILE_INPUTS == 0)
        right = tl.load(x + step * TILE_INPUTS + (x_offsets + inputs), real_rows & real_inputs, 0.0)
        if x_scales is None:
            left = widen_step(packed, scales, step, real_outputs, FORMAT, GROUP, OUTPUTS, right.dtype)
            sums = tl.dot(left, right, sums)
        else:  # Hopper sums fp8 products with few bits, so each step's sum is added outside its tensor cores.
            sums += tl.dot(packed, right) * tl.load(scales + step * OUTPUTS, real_outputs, 0.0)
        if WAIT:
            sums = _wait_for(sums)
    if FORMAT == "int8":
        sums *= tl.load(scales, real_outputs)
    if FORMAT == "fp4":
        sums *= tl.load(scales, real_outputs).to(tl.float32, bitcast=True)
    if x_scales is not None:
        x_rows = first_row + rows if sources is None else tl.load(sources + first_row + rows, real_rows, 0)
        sums *= tl.load(x_scales + x_rows, real_rows)
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + first_output + outputs, real_outputs).to(tl.float32), 0.0)
    tl.store(out + (rows * (SPLITS * OUTPUTS) + outputs), sums, real_rows & real_outputs)


@triton.jit
def _wait_for(sums: tl.tensor) -> tl.tensor:
    """Return `sums` unchanged, once the product that makes them has finished.

    Triton leaves a `wgmma` running while the next step widens its weights into the registers that the `wgmma` reads
    (triton-lang/triton#9433), unless the loop uses the result. No assembler mends that. This is such a use. Its
    condition is always true, which LLVM sees only after Triton has placed the wait, so nothing but the wait is left.
    """
    return tl.where(tl.program_id(0) >= 0, sums, 0.0)


@triton.jit
def _add_splits(
    out: tl.tensor, partials: tl.tensor, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((COLUMNS,), tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(partials + (row * SPLITS + split) * OUTPUTS + columns, columns < OUTPUTS)
    tl.store(out + row * OUTPUTS + columns, sums, columns < OUTPUTS)
