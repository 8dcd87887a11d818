"""How the 4-bit tiles read a group of int4 or of fp4. Either becomes unsigned bytes, a zero point and a scale.

A group of a panel starts with a head, which has the scales of its 16 columns.
"""

from typing import Any, Protocol

from llvmlite import ir

from ropeway.kernels import fp4
from ropeway.kernels.cpu.arm import IS_ARM
from ropeway.kernels.cpu.native import F32, FEATURES, I32, I64, call
from ropeway.kernels.cpu.vector import LANES, emit_load, emit_splat

_I8 = ir.IntType(8)
_FP4_ZERO = 12
_FP4_LEVELS = [int(2 * number) + _FP4_ZERO for number in fp4.NUMBERS]
# A scale's byte is shifted into a float32, whose exponent has a bias that is 120 larger than e4m3's.
_NV_SHIFT, _MX_SHIFT = 20, 23
FP4_SCALE_FACTORS = {fp4.NV_GROUP: 2.0**120 / 2, fp4.MX_GROUP: 1 / 2}  # The levels are twice the numbers.


class Nibbles(Protocol):
    head_words: int
    round_words: int  # So many words of a column give products that add up within 16 bits.

    def emit_levels(self, builder: Any, nibbles: Any) -> Any:
        """Return a register of levels, given one that has a nibble in each byte."""

    def emit_factors(self, builder: Any, head: Any, panel: Any, column: Any, lanes: int) -> tuple[Any, Any]:
        """Return the scales of some of a panel's columns, and their zero points negated."""


class Int4:
    head_words = LANES
    round_words = 4  # That is 8 products of pairs, each at most 2 * 15 * 127.

    def emit_levels(self, builder: Any, nibbles: Any) -> Any:
        return nibbles

    def emit_factors(self, builder: Any, head: Any, panel: Any, column: Any, lanes: int) -> tuple[Any, Any]:
        return emit_scale_and_minus_zero(builder, builder.gep(head, [column]), lanes)


class Fp4:
    """Its head has a byte for each column. Each column also has a scale for all of its groups."""

    head_words = LANES // 4
    round_words = 2  # That is 4 products of pairs, each at most 2 * 24 * 127.

    def __init__(self, builder: Any, group_words: Any, column_scales: Any) -> None:
        is_nv = builder.icmp_signed("==", group_words, I64(self.head_words + fp4.NV_GROUP * LANES // 8))
        self._shift = builder.select(is_nv, I32(_NV_SHIFT), I32(_MX_SHIFT))
        self._column_scales = column_scales

    def emit_levels(self, builder: Any, nibbles: Any) -> Any:
        octets = ir.VectorType(_I8, nibbles.type.count * nibbles.type.element.width // 8)
        codes, table = builder.bitcast(nibbles, octets), octets(_FP4_LEVELS * (octets.count // 16))
        if IS_ARM and octets.count == 16:
            levels = call(builder, "llvm.aarch64.neon.tbl1.v16i8", octets, table, codes)
        elif "+avx2" in FEATURES:
            name = "llvm.x86.avx512.pshuf.b.512" if octets.count == 64 else "llvm.x86.avx2.pshuf.b"
            levels = call(builder, name, octets, table, codes)
        else:
            levels = _emit_computed_levels(builder, codes)
        return builder.bitcast(levels, nibbles.type)

    def emit_factors(self, builder: Any, head: Any, panel: Any, column: Any, lanes: int) -> tuple[Any, Any]:
        floats, own_head = ir.VectorType(F32, lanes), builder.gep(builder.bitcast(head, _I8.as_pointer()), [column])
        words = builder.zext(emit_load(builder, own_head, ir.VectorType(_I8, lanes)), ir.VectorType(I32, lanes))
        of_groups = builder.bitcast(builder.shl(words, emit_splat(builder, self._shift, lanes)), floats)
        first = builder.add(builder.mul(panel, I64(LANES)), column)
        of_columns = emit_load(builder, builder.gep(self._column_scales, [first]), floats)
        return builder.fmul(of_groups, of_columns), floats([-float(_FP4_ZERO)] * lanes)


def emit_scale_and_minus_zero(builder: Any, pointer: Any, lanes: int = LANES) -> tuple[Any, Any]:
    """See `four_bit.group_words`."""
    words, floats = emit_load(builder, pointer, ir.VectorType(I32, lanes)), ir.VectorType(F32, lanes)
    scale = builder.bitcast(builder.and_(words, words.type([-256] * lanes)), floats)
    return scale, builder.fneg(builder.sitofp(builder.and_(words, words.type([255] * lanes)), floats))


def _emit_computed_levels(builder: Any, codes: Any) -> Any:
    """Do without a table. Up to 4, a code's low three bits are already twice its number's size."""

    def every(value: int) -> Any:
        return codes.type([value] * codes.type.count)

    sizes = low_bits = builder.and_(codes, every(7))
    for code in (5, 6, 7):
        sizes = builder.select(
            builder.icmp_signed("==", low_bits, every(code)), every(_FP4_LEVELS[code] - _FP4_ZERO), sizes
        )
    signed = builder.select(builder.icmp_signed(">", codes, every(7)), builder.neg(sizes), sizes)
    return builder.add(signed, every(_FP4_ZERO))
