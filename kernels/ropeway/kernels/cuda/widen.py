"""Turns a tile of int4 or fp8 weights into float32, with integer operations, which are faster than conversions."""
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

_SIXTEEN = tl.constexpr(0x41800000)  # The bits of 16.0, whose mantissa counts whole numbers from its bit 19.


@triton.jit
def widen_int4(packed: tl.tensor, words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Return the weights in the low or high halves of the bytes. `words` are `four_bit.group_words`."""
    scale = (words & -256).to(tl.float32, bitcast=True)
    offset = (-16.0 - (words & 255).to(tl.float32)) * scale
    plus_sixteen = ((packed.to(tl.int32) << (19 - 4 * HALF)) & (15 << 19) | _SIXTEEN).to(tl.float32, bitcast=True)
    scale, offset = tl.broadcast_to(scale, packed.shape), tl.broadcast_to(offset, packed.shape)
    return tl.fma(plus_sixteen, scale, offset)


@triton.jit
def widen_fp8(packed: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The bits are read as float16, whose exponent has a bias that is 8 larger."""
    bits = packed.to(tl.uint16)
    bits = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * (scale * 256.0)
