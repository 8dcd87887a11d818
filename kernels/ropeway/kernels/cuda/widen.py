"""Turns quantised weights, as `packing` lays them out, into 16-bit floats: a tile in registers, or a whole matrix."""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.cuda.packing import STEP_INPUTS
from ropeway.kernels.interface import Linear

_OUTPUTS_PER_PROGRAM = 64
# $4 is two 16-bit words of weights, and $5 is two floats whose last bit counts ones. Each output is $5 with one nibble
# of each word in its low bits: the table 0xEA makes `lop3` compute `a & b | c`.
_NIBBLES_TO_FLOATS = tl.constexpr("""
    shr.u32 $1, $4, 4;
    shr.u32 $2, $4, 8;
    shr.u32 $3, $4, 12;
    lop3.b32 $0, $4, 0x000F000F, $5, 0xEA;
    lop3.b32 $1, $1, 0x000F000F, $5, 0xEA;
    lop3.b32 $2, $2, 0x000F000F, $5, 0xEA;
    lop3.b32 $3, $3, 0x000F000F, $5, 0xEA;
""")
# $4 is two words of fp4 codes. Each output has one code of each word in a bfloat16's sign, in the two lowest bits of
# its exponent and in the highest of its fraction. That is the code's number times 2**-126, subnormal ones included.
_CODES_TO_BFLOAT16 = tl.constexpr("""
    shl.b32 $0, $4, 1;
    shr.u32 $2, $4, 3;
    and.b32 $0, $0, 0x80008000;
    lop3.b32 $2, $2, 0x01C001C0, $0, 0xEA;
    shl.b32 $0, $4, 2;
    shl.b32 $3, $4, 6;
    and.b32 $0, $0, 0x80008000;
    lop3.b32 $3, $3, 0x01C001C0, $0, 0xEA;
    shl.b32 $1, $4, 3;
    and.b32 $1, $1, 0x81C081C0;
    and.b32 $0, $4, 0x81C081C0;
""")


def widen_matrix(layer: Linear, dtype: torch.dtype) -> Tensor:
    """Return `[outputs, inputs]`. It multiplies inputs that have been through the layer's map, if it has one."""
    out = layer.weight.new_empty(layer.outputs, layer.inputs, dtype=dtype)
    _widen_matrix[triton.cdiv(layer.inputs, STEP_INPUTS), triton.cdiv(layer.outputs, _OUTPUTS_PER_PROGRAM)](
        out,
        layer.weight,
        layer.scales,
        FORMAT=layer.format,
        GROUP=layer.group,
        OUTPUTS=layer.outputs,
        INPUTS=layer.inputs,
        ROW=layer.weight.shape[-1],
        TILE_OUTPUTS=_OUTPUTS_PER_PROGRAM,
        TILE_INPUTS=STEP_INPUTS,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def load_step(
    weight: tl.tensor,
    step: tl.tensor,
    real_outputs: tl.tensor,
    FORMAT: tl.constexpr,
    ROW: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Return one step of some rows as they are stored. `weight` points at the first row, and a row has ROW elements."""
    ELEMENTS: tl.constexpr = TILE_INPUTS // 4 if FORMAT == "int4" or FORMAT == "fp4" else TILE_INPUTS
    outputs, elements = tl.arange(0, real_outputs.shape[0])[:, None], tl.arange(0, ELEMENTS)[None, :]
    real = real_outputs & ((elements < ROW - step * ELEMENTS) | (ROW % ELEMENTS == 0))
    return tl.load(weight + step * ELEMENTS + (outputs * ROW + elements), real, 0.0)


@triton.jit
def widen_step(
    packed: tl.tensor,
    scales: tl.tensor,
    step: tl.tensor,
    real_outputs: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return what `load_step` gave in DTYPE. `scales` is a column of pointers to the rows' first groups.

    The weights come with their groups' scales. int8 and fp4 have one for a whole row, which is left to the caller.
    """
    if FORMAT == "int4":
        first_scales = scales + step * (4 * packed.shape[1] // GROUP * OUTPUTS)
        widened = _widen_int4(packed, first_scales, real_outputs, GROUP, OUTPUTS, DTYPE)
    elif FORMAT == "fp4":
        widened = _widen_fp4(packed, scales + (1 + step * (32 // GROUP)) * OUTPUTS, real_outputs, GROUP, OUTPUTS, DTYPE)
    elif FORMAT == "uint8":
        first_scales = scales + step * (packed.shape[1] // GROUP * OUTPUTS)
        widened = _widen_uint8(packed, first_scales, real_outputs, GROUP, OUTPUTS)
    elif FORMAT == "fp8":
        widened = _widen_fp8(packed, tl.load(scales + step * OUTPUTS, real_outputs, 0.0))
    else:
        widened = packed
    return widened.to(DTYPE)


@triton.jit
def _widen_int4(
    packed: tl.tensor,
    scales: tl.tensor,
    real_outputs: tl.tensor,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Every instruction works on a pair of weights. One at a time, widening could not keep up with the memory."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    BASE: tl.constexpr = 2.0**HALF.fp_mantissa_width
    base = tl.full((), BASE, HALF)
    levels = tl.inline_asm_elementwise(
        _NIBBLES_TO_FLOATS, "=r,=r,=r,=r,r,r", [packed, base], (base.dtype,) * 4, is_pure=True, pack=2
    )
    QUARTER: tl.constexpr = packed.shape[1]
    first = _scaled(levels[0], scales, real_outputs, BASE, DTYPE)
    second = _scaled(levels[1], scales + QUARTER // GROUP * OUTPUTS, real_outputs, BASE, DTYPE)
    third = _scaled(levels[2], scales + 2 * QUARTER // GROUP * OUTPUTS, real_outputs, BASE, DTYPE)
    fourth = _scaled(levels[3], scales + 3 * QUARTER // GROUP * OUTPUTS, real_outputs, BASE, DTYPE)
    return _side_by_side(first, second, third, fourth)


@triton.jit
def _side_by_side(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Join the quarters of a step. That only renames registers."""
    joined = tl.join(tl.join(first, second), tl.join(third, fourth))
    return joined.permute(0, 3, 2, 1).reshape(first.shape[0], 4 * first.shape[1])


@triton.jit
def _scaled(
    levels: tl.tensor, scales: tl.tensor, real_outputs: tl.tensor, BASE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """`levels` are BASE too large, and the subtraction is exact. `scales` point at `four_bit.group_words`."""
    words = tl.load(scales, real_outputs, 0)
    zero = (BASE + (words & 255).to(tl.float32)).to(levels.dtype)
    return (levels - zero).to(DTYPE) * (words & -256).to(tl.float32, bitcast=True).to(DTYPE)


@triton.jit
def _widen_fp4(
    packed: tl.tensor,
    scales: tl.tensor,
    real_outputs: tl.tensor,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """A code times its group's scale has at most six bits, so bfloat16 holds it exactly."""
    bits = tl.inline_asm_elementwise(_CODES_TO_BFLOAT16, "=r,=r,=r,=r,r", [packed], (tl.int16,) * 4, True, 2)
    words = _load_groups(scales, real_outputs, packed.shape[1] // GROUP, OUTPUTS)
    first = _scaled_fp4(bits[0], words, GROUP, DTYPE)
    second = _scaled_fp4(bits[1], words >> 8, GROUP, DTYPE)
    third = _scaled_fp4(bits[2], words >> 16, GROUP, DTYPE)
    fourth = _scaled_fp4(bits[3], words >> 24, GROUP, DTYPE)
    return _side_by_side(first, second, third, fourth)


@triton.jit
def _scaled_fp4(bits: tl.tensor, words: tl.tensor, GROUP: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The low bytes of `words` are the scales of the quarter's groups."""
    if tl.bfloat16 == DTYPE:
        tiny = bits.to(tl.bfloat16, bitcast=True)
    else:
        tiny = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return (tiny * _by_input(_fp4_scale(words, GROUP).to(tiny.dtype), GROUP)).to(DTYPE)


@triton.jit
def _fp4_scale(words: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Return the scale in the low byte, times 2**126. NVFP4's bits are read as float16, so it is 256 times smaller."""
    if GROUP == 16:
        scale = ((words & 255) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        scale = ((words & 255) << 23).to(tl.float32, bitcast=True)
    return scale * 2.0**126


@triton.jit
def _widen_uint8(
    packed: tl.tensor, scales: tl.tensor, real_outputs: tl.tensor, GROUP: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """`scales` point at `four_bit.group_words`."""
    words = _load_groups(scales, real_outputs, packed.shape[1] // GROUP, OUTPUTS)
    centred = _plus_base(packed.to(tl.int32)) - _by_input(_plus_base(words & 255), GROUP)
    return centred * _by_input((words & -256).to(tl.float32, bitcast=True), GROUP)


@triton.jit
def _load_groups(scales: tl.tensor, real_outputs: tl.tensor, COUNT: tl.constexpr, OUTPUTS: tl.constexpr) -> tl.tensor:
    """Return the words of COUNT adjacent groups, as `[outputs, COUNT]`."""
    return tl.load(scales + tl.arange(0, COUNT)[None, :] * OUTPUTS, real_outputs, 0)


@triton.jit
def _by_input(by_group: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Repeat each column for its group's inputs.

    With a `tl.where` on the inputs' numbers, Triton would send the widened tile through shared memory.
    """
    OUTPUTS: tl.constexpr = by_group.shape[0]
    COUNT: tl.constexpr = by_group.shape[1]
    if COUNT > 1:
        by_group = by_group[:, :, None].broadcast_to(OUTPUTS, COUNT, GROUP).reshape(OUTPUTS, COUNT * GROUP)
    return by_group


@triton.jit
def _plus_base(octets: tl.tensor) -> tl.tensor:
    """Return each byte plus 2**23, as float32. A conversion would take four times as long."""
    return (octets | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _widen_fp8(packed: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The bits are read as float16, whose exponent has a bias that is 8 larger."""
    bits = packed.to(tl.uint16)
    bits = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * (scale * 256.0)


@triton.jit
def _widen_matrix(
    out: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    step, first_output = tl.program_id(0), tl.program_id(1).to(tl.int64) * TILE_OUTPUTS
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)[:, None]
    real_outputs = outputs < OUTPUTS
    packed = load_step(weight + first_output * ROW, step, real_outputs, FORMAT, ROW, TILE_INPUTS)
    if FORMAT == "int8":
        widened = packed.to(tl.float32) * tl.load(scales + outputs, real_outputs)
    else:
        widened = widen_step(packed, scales + outputs, step, real_outputs, FORMAT, GROUP, OUTPUTS, out.dtype.element_ty)
        if FORMAT == "fp4":
            widened = widened.to(tl.float32) * tl.load(scales + outputs, real_outputs).to(tl.float32, bitcast=True)
    inputs = step * TILE_INPUTS + tl.arange(0, TILE_INPUTS)[None, :]
    tl.store(out + outputs * INPUTS + inputs, widened, real_outputs & (inputs < INPUTS))
