"""Compiles kernels with numba, and gives them the few machine operations that numba lacks.

A kernel is `def kernel(task, scratch, *arguments)`: it does one numbered piece of an operation, on any thread.
Tensors arrive as bare pointers, and a float as its bits. Nothing checks bounds.
"""

# mypy: disable-error-code="untyped-decorator"

import logging
import operator
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any, TypeAlias, TypeVar, cast

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import default_manager
from numba.core.registry import cpu_target
from numba.extending import intrinsic, overload

from ropeway.kernels.cpu import disk_cache
from ropeway.kernels.errors import UnsupportedError

_log = logging.getLogger(__name__)

Pointer: TypeAlias = Any
Float: TypeAlias = Any  # float32. A bare Python literal would widen the arithmetic to float64.
Function = TypeVar("Function", bound=Callable[..., Any])

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))  # What numba compiles for.

# numba has no 16-bit floats, so the pointer's integer type stands for the format.
FLOAT16, BFLOAT16 = types.uint16, types.int16
# So it does for the formats whose packed groups have both scales and weights.
INT4_GROUPS, FP4_GROUPS, FP8_GROUPS, UINT8_GROUPS = _GROUPS = types.int32, types.uint32, types.uint8, types.int64
_ELEMENTS = {
    torch.float32: types.float32,
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
    torch.int8: types.int8,
    torch.uint8: types.uint8,
    torch.int32: types.int32,
    torch.uint32: types.uint32,
    torch.int64: types.int64,
}


@cache
def _link_float16_routines() -> None:
    """Without F16C, LLVM calls libgcc to convert float16, and aborts the process if it cannot find the routines."""
    if platform.machine() != "x86_64" or "+f16c" in FEATURES:
        return
    with suppress(RuntimeError):
        binding.load_library_permanently("libgcc_s.so.1")
    if not all(map(binding.address_of_symbol, ["__truncsfhf2", "__extendhfsf2"])):
        raise UnsupportedError(
            "this processor has no F16C instructions, so the kernels need libgcc_s.so.1 of GCC 12 or later. "
            "Install that, or give the virtual machine its host's type of CPU"
        )


@cache
def compiled(kernel: Callable[..., None], arguments: tuple[torch.dtype | None, ...]) -> Any:
    """The kernel as a C function, for pointers to the given dtypes and an integer for each None."""
    _link_float16_routines()
    rest = [types.int64 if dtype is None else types.CPointer(_ELEMENTS[dtype]) for dtype in arguments]
    signature = types.void(types.int64, types.CPointer(types.float32), *rest)
    if folder := disk_cache.cache_folder():
        try:
            with disk_cache.checked(folder, kernel.__name__):
                return numba.cfunc(signature, cache=True, error_model="numpy")(kernel)
        except OSError as error:
            _log.warning("The kernel %s cannot be cached: %s", kernel.__name__, error)
    return numba.cfunc(signature, error_model="numpy")(kernel)


def inline(function: Function) -> Function:
    """A helper for kernels."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy", "forceinline": True}
    return cast(Function, numba.njit(**options)(function))


def instruction(returns: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels. A type of None is whatever the first such argument has."""

    def wrap(emit: Callable[..., Any]) -> Any:
        @wraps(emit)
        def typed(_: Any, *given: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                return emit(builder, *values)

            wanted = [kind or actual for kind, actual in zip(parameters, given, strict=True)]
            return (returns or given[parameters.index(None)])(*wanted), generate

        return intrinsic(typed)

    return wrap


def call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_prefetch(builder: Any, pointer: Any, cache_level: int = 2) -> None:
    read, locality, data = I32(0), I32(4 - cache_level), I32(1)
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, locality, data)


@instruction(None, None, types.int64)
def _advance(builder: Any, pointer: Any, elements: Any) -> Any:
    return builder.gep(pointer, [elements])


@overload(operator.add, jit_options={"forceinline": True}, strict=False)
def _pointer_arithmetic(pointer: Any, elements: Any) -> Any:
    if isinstance(pointer, types.CPointer) and isinstance(elements, types.Integer):
        return lambda pointer, elements: _advance(pointer, elements)
    return None


@instruction(types.float32, types.int32)
def from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, F32)


@instruction(types.int32, types.float32)
def to_bits(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, I32)


@instruction(FLOAT16, types.float32)
def to_float16(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))


@instruction(types.float32, types.float32, types.float32, types.float32)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, "llvm.fma.f32", F32, a, b, c)


def pointer_to(element: Any) -> Any:
    """An instruction that reads the same memory as another type."""
    kind = types.CPointer(element)
    machine_type = default_manager[kind].get_value_type()
    return instruction(kind, None)(lambda builder, pointer: builder.bitcast(pointer, machine_type))


as_doubles, as_ints = pointer_to(types.float64), pointer_to(types.int32)
prefetch = instruction(types.void, None)(lambda builder, pointer: emit_prefetch(builder, pointer))


@intrinsic
def has_groups(_: Any, pointer: Any) -> Any:
    """Whether it points to weights in groups. It is a constant, like `is_int8`."""
    return types.boolean(pointer), lambda *_: ir.IntType(1)(pointer.dtype in _GROUPS)


@intrinsic
def is_int8(_: Any, pointer: Any) -> Any:
    """A constant in each compiled kernel, so the branch not taken costs nothing."""
    return types.boolean(pointer), lambda *_: ir.IntType(1)(pointer.dtype == types.int8)
