"""The tiles for weights in groups. A step of their depth is a group, which starts with its scales.

A 4-bit group goes on with a word for each column and 8 inputs. Byte b has input b in its low half, and input b + 4 in
its high half. The activations are int8, with a scale for each group. A group's sum is exact, whichever instructions
make it, and the groups are added in order. Arm's `dot_tile` has its own order within a group.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ropeway.kernels.cpu.native import F32, FEATURES, I32, I64, UINT8_GROUPS, call
from ropeway.kernels.cpu.nibbles import Nibbles, emit_scale_and_minus_zero
from ropeway.kernels.cpu.tile_frame import TileFrame, emit_add_product
from ropeway.kernels.cpu.vector import LANES, VECTOR, emit_fma, emit_load, emit_shuffle, emit_spread, emit_store
from ropeway.kernels.weight import FP8_GROUP

FP8_SCALE_FACTOR = 256  # fp8's bits are read as float16, whose exponent has a bias that is 8 larger.
_I8, _I16 = ir.IntType(8), ir.IntType(16)
_WIDE = "+avx512bw" in FEATURES
_VNNI = "+avx512vnni" in FEATURES if _WIDE else "+avxvnni" in FEATURES
_REGISTER_WORDS = LANES if _WIDE else LANES // 2
_REGISTER = ir.VectorType(I32, _REGISTER_WORDS)
_BYTES, _SHORTS = ir.VectorType(_I8, 4 * _REGISTER_WORDS), ir.VectorType(_I16, 2 * _REGISTER_WORDS)
_PARTS = range(LANES // _REGISTER_WORDS)  # The registers of one vector.


class GroupTile(TileFrame):
    def in_fp8(self) -> None:
        builder = self._builder

        def widener(head: Any) -> Callable[[Any], Any]:
            scale = emit_load(builder, head)
            return lambda row: builder.fmul(_emit_widen_fp8(builder, row), scale)

        self._in_bytes(I64(FP8_GROUP), widener)

    def in_uint8(self) -> None:
        builder = self._builder

        def widener(head: Any) -> Callable[[Any], Any]:
            scale, minus_zero = emit_scale_and_minus_zero(builder, head)
            return lambda row: builder.fmul(builder.fadd(_emit_widen_uint8(builder, row), minus_zero), scale)

        group_bytes = builder.mul(self._w_stride, I64(UINT8_GROUPS.bitwidth // 8))
        self._in_bytes(builder.sub(builder.udiv(group_bytes, I64(LANES)), I64(4)), widener)

    def _in_bytes(self, group_inputs: Any, widener: Callable[[Any], Callable[[Any], Any]]) -> None:
        """Give the bits that the float tile gives for the same weights as float32.

        Given a group's address, `widener` returns a function from the address of one of its rows to those weights.
        """
        builder, sums = self._builder, self._starting_sums()
        with cgutils.for_range(builder, self._depth) as group:
            heads = [builder.bitcast(head, _I8.as_pointer()) for head in self._weights(group.index)]
            wideners = [widener(head) for head in heads]
            self._prefetch(self._panels)
            with cgutils.for_range_slice(builder, I64(0), group_inputs, I64(4)) as (first, _):
                self._prefetch(self._panels)
                for k in (builder.add(first, I64(i)) for i in range(4)):
                    at = builder.mul(builder.add(k, I64(4)), I64(LANES))
                    weights = [widen(builder.gep(head, [at])) for widen, head in zip(wideners, heads, strict=True)]
                    position = builder.add(builder.mul(group.index, group_inputs), k)
                    for row, panel in self._cells:
                        spread = emit_spread(builder, builder.gep(self._inputs[row], [position]))
                        emit_add_product(builder, sums[row, panel], spread, weights[panel], len(sums))
        self._store(sums)

    def in_four_bits(self, nibbles: Nibbles) -> None:
        """A group of `x` is its scale, the sum of its values as a float, and then the values."""
        builder, sums = self._builder, self._starting_sums()
        vectors = self._group_vectors(nibbles.head_words)
        with cgutils.for_range(builder, self._depth) as group:
            heads = self._weights(group.index)
            offset = builder.mul(group.index, builder.mul(vectors, I64(2)))
            inputs = [builder.gep(row, [offset]) for row in self._inputs]
            wholes = {at: [cgutils.alloca_once_value(builder, _REGISTER(None)) for _ in _PARTS] for at in self._cells}
            self._prefetch(self._panels)
            with cgutils.for_range_slice(builder, I64(1), vectors, I64(nibbles.round_words)) as (first, _):
                words = [self._group_vector(head, nibbles.head_words, first) for head in heads]
                self._round(nibbles, wholes, words, [builder.gep(row, [builder.mul(first, I64(2))]) for row in inputs])

            for panel, head in enumerate(heads):
                scale, minus_zero = nibbles.emit_factors(builder, head, self._panel(panel), I64(0), LANES)
                for row, x in enumerate(inputs):
                    parts = [builder.load(part) for part in wholes[row, panel]]
                    whole = builder.sitofp(emit_shuffle(builder, parts[0], parts[-1], list(range(LANES))), VECTOR)
                    emit_add_group(builder, sums[row, panel], whole, scale, minus_zero, x)
        self._store(sums)

    def _round(
        self, nibbles: Nibbles, wholes: dict[tuple[int, int], list[Any]], words: list[Any], inputs: list[Any]
    ) -> None:
        """Add the products of a few words. Without VNNI they are first summed in 16 bits."""
        builder = self._builder
        places = [(at, part) for at in self._cells for part in _PARTS]
        partial = {(at, part): builder.load(wholes[at][part]) if _VNNI else _SHORTS(None) for at, part in places}
        for word in range(nibbles.round_words):
            self._prefetch(self._panels)
            for half in (0, 1):
                codes = [_emit_nibbles(builder, builder.gep(each, [I64(word * LANES)]), half) for each in words]
                levels = [[nibbles.emit_levels(builder, part) for part in parts] for parts in codes]
                for row, x in enumerate(inputs):
                    spread = emit_spread(builder, builder.gep(x, [I64(2 * word + half)]), I32)
                    quads = emit_shuffle(builder, spread, spread, list(range(_REGISTER_WORDS)))
                    for panel in range(self._panels):
                        for part in _PARTS:
                            place = (row, panel), part
                            partial[place] = _emit_add_products(builder, partial[place], levels[panel][part], quads)
        for (at, part), value in partial.items():
            if not _VNNI:
                value = builder.add(builder.load(wholes[at][part]), _emit_add_pairs(builder, value))
            builder.store(value, wholes[at][part])

    def _starting_sums(self) -> dict[tuple[int, int], Any]:
        starts = {at: emit_load(self._builder, self._cell(self._start, *at)) for at in self._cells}
        return {at: cgutils.alloca_once_value(self._builder, start) for at, start in starts.items()}

    def _store(self, sums: dict[tuple[int, int], Any]) -> None:
        for at in self._cells:
            emit_store(self._builder, self._builder.load(sums[at]), self._cell(self._out, *at))


def _emit_widen_fp8(builder: Any, pointer: Any) -> Any:
    shorts = ir.VectorType(_I16, LANES)
    signed = builder.sext(emit_load(builder, pointer, ir.VectorType(_I8, LANES)), shorts)
    bits = builder.and_(builder.shl(signed, shorts([7] * LANES)), shorts([~0x4000] * LANES))
    return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), VECTOR)


def _emit_widen_uint8(builder: Any, pointer: Any) -> Any:
    octets = emit_load(builder, pointer, ir.VectorType(_I8, LANES))
    return builder.sitofp(builder.zext(octets, ir.VectorType(I32, LANES)), VECTOR)


def emit_add_group(builder: Any, total: Any, whole: Any, scale: Any, minus_zero: Any, x: Any) -> None:
    """Add a 4-bit group to the vector at `total`. `whole` is the sum of its products with the inputs at `x`."""
    lanes = whole.type.count
    centred = emit_fma(builder, minus_zero, emit_spread(builder, builder.gep(x, [I64(1)]), F32, lanes), whole)
    both_scales = builder.fmul(scale, emit_spread(builder, x, F32, lanes))
    emit_store(builder, emit_fma(builder, centred, both_scales, emit_load(builder, total, whole.type)), total)


def _emit_nibbles(builder: Any, pointer: Any, half: int) -> list[Any]:
    parts = [emit_load(builder, builder.gep(pointer, [I64(part * _REGISTER_WORDS)]), _REGISTER) for part in _PARTS]
    shift, mask = _REGISTER([4 * half] * _REGISTER_WORDS), _REGISTER([0x0F0F0F0F] * _REGISTER_WORDS)
    return [builder.and_(builder.lshr(part, shift), mask) for part in parts]


def _emit_add_products(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    """Multiply the bytes. With VNNI, add each four products to a word, and otherwise each two to a short."""
    if _VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * _REGISTER_WORDS}", _REGISTER, sums, weights, inputs)
    weights, inputs = builder.bitcast(weights, _BYTES), builder.bitcast(inputs, _BYTES)
    if "+avx2" not in FEATURES:
        wide = ir.VectorType(_I16, _BYTES.count)
        products = builder.mul(builder.zext(weights, wide), builder.sext(inputs, wide))
        return builder.add(sums, _emit_neighbours_added(builder, products))
    name = "llvm.x86.avx512.pmaddubs.w.512" if _WIDE else "llvm.x86.avx2.pmadd.ub.sw"
    # The sum never saturates. Unlike a plain one, LLVM cannot reorder it, which would keep every product in a register.
    products = call(builder, name, _SHORTS, weights, inputs)
    return call(builder, f"llvm.sadd.sat.v{_SHORTS.count}i16", _SHORTS, sums, products)


def _emit_add_pairs(builder: Any, shorts: Any) -> Any:
    if "+avx2" not in FEATURES:
        return _emit_neighbours_added(builder, builder.sext(shorts, ir.VectorType(I32, _SHORTS.count)))
    name = "llvm.x86.avx512.pmaddw.d.512" if _WIDE else "llvm.x86.avx2.pmadd.wd"
    return call(builder, name, _REGISTER, shorts, _SHORTS([1] * _SHORTS.count))


def _emit_neighbours_added(builder: Any, x: Any) -> Any:
    return builder.add(*(emit_shuffle(builder, x, x, list(range(first, x.type.count, 2))) for first in (0, 1)))
