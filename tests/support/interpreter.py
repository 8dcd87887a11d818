"""Makes Triton's interpreter round as a GPU does, and promise no more than a GPU does.

The plain interpreter runs programs in order, zeroes masked lanes and reads any address, which hides real faults.
"""

import os
import random
import sys
from bisect import bisect_right
from dataclasses import replace
from functools import cache, wraps
from itertools import product
from types import SimpleNamespace

import numpy as np
import torch

ALLOCATORS = (
    (torch, "empty"),
    (torch, "empty_like"),
    (torch, "empty_strided"),
    (torch.Tensor, "new_empty"),
    (torch.Tensor, "new_empty_strided"),
)
_GPU_MODULES = ("ropeway.kernels.cuda", "ropeway.kernels.sampling")
_ORDER = random.Random(0)
_LIBRARY = torch.library.Library("aten", "IMPL")


@cache
def prepare():
    """Choose the interpreter and patch it. Call this before Triton is imported, unless TRITON_INTERPRET is set."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    if not isinstance(tl.cdiv, interpreter.InterpretedFunction):
        raise RuntimeError("Triton was imported without TRITON_INTERPRET=1; call prepare() before importing it")

    interpreter.InterpreterBuilder.create_dot = _dot_alike_for_every_row
    interpreter.InterpreterBuilder.create_fp_to_fp = _convert_fp8
    interpreter.InterpreterBuilder.create_inline_asm = _run_ptx
    _add_what_only_cuda_has()
    _skip_repeated_work(interpreter)
    _shuffle_programs(interpreter)
    _poison_allocations()
    _poison_masked_lanes(interpreter)
    _check_addresses(interpreter)


def reseed():
    """Restart the sequence of program orders, so that a test sees the same orders when it is run alone."""
    _ORDER.seed(0)


def _dot_alike_for_every_row(builder, a, b, sums, *precision):
    """Tensor cores round every row of a tile alike. The interpreter's float32 BLAS does not, so it works in float64."""
    wide = _as_float64(a) @ _as_float64(b)
    return type(sums)(wide.astype(sums.data.dtype) + sums.data, sums.dtype.scalar)


def _as_float64(operand):
    if operand.dtype.scalar.name == "fp8e4nv":  # It is held as its bits.
        return torch.tensor(operand.data).view(torch.float8_e4m3fn).double().numpy()
    return operand.data.astype("float64")


def _convert_fp8(builder, source, target, rounding):
    """A GPU rounds to the nearest, ties to even, as torch does. The interpreter drops carries and does not know NaN."""
    formats = {"fp8e4nv": torch.float8_e4m3fn, "fp16": torch.float16, "fp32": torch.float32}
    converted = torch.tensor(source.data).view(formats[source.dtype.scalar.name]).to(formats[target.scalar.name])
    return type(source)((converted.view(torch.uint8) if converted.itemsize == 1 else converted).numpy(), target.scalar)


def _run_ptx(builder, text, constraints, operands, types, is_pure, pack):
    """The interpreter has no inline assembly. This runs the few instructions that we use, on whole 32-bit registers."""
    shape, handle = operands[0].data.shape, type(operands[0])
    assert all(each.data.itemsize * pack == 4 for each in operands)
    words = [np.ascontiguousarray(np.broadcast_to(each.data, shape)).view(np.uint32) for each in operands]
    registers = {f"${number}": value for number, value in enumerate(words, len(types))}
    instructions = {"shr.u32": np.right_shift, "shl.b32": np.left_shift, "and.b32": np.bitwise_and, "lop3.b32": _lop3}
    for line in filter(str.strip, text.split(";")):
        name, target, *sources = line.replace(",", " ").split()
        values = [registers[each] if each in registers else np.uint32(int(each, 0)) for each in sources]
        registers[target] = instructions[name](*values)
    like = operands[-1]  # The results have its type.
    return SimpleNamespace(get_result=lambda number: handle(registers[f"${number}"].view(like.data.dtype), like.dtype))


def _lop3(a, b, c, table):
    """Bit 4a + 2b + c of the table is the result for those three bits."""
    terms = [
        (a if at & 4 else ~a) & (b if at & 2 else ~b) & (c if at & 1 else ~c) for at in range(8) if table >> at & 1
    ]
    return np.bitwise_or.reduce(terms)


def _add_what_only_cuda_has():
    def mm(left, right, out_dtype):
        return left.to(out_dtype) @ right.to(out_dtype)

    _LIBRARY.impl("mm.dtype", mm, "CPU")


def _skip_repeated_work(interpreter):
    # It repeats every integer operation in 64 bits, for an assertion that it drops unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the whole language at each call of a device function, though a patch lasts to the end of the launch.
    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _shuffle_programs(interpreter):
    """Run the programs of each launch in a new order, so that a result which depends on their order is wrong."""
    builder = interpreter.InterpreterBuilder
    set_grid = builder.set_grid_dim
    set_program = builder.set_grid_idx
    shuffled = {}

    def draw_order(self, *grid):
        programs = list(product(*map(range, grid)))
        order = _ORDER.sample(programs, len(programs))
        if order == programs:  # A small grid would often draw the one order that hides most races.
            order.reverse()
        shuffled.clear()
        shuffled.update(zip(programs, order, strict=True))
        set_grid(self, *grid)

    @wraps(set_program)
    def set_shuffled_program(self, *program):
        set_program(self, *shuffled[program])

    builder.set_grid_dim = draw_order
    builder.set_grid_idx = set_shuffled_program


def _integer_poison(itemsize):
    """A value that is too large for an index, even after it is multiplied by a stride. No int8 format uses -128."""
    return -128 if itemsize == 1 else int.from_bytes(b"\x7f" * itemsize)


def _poison_allocations():
    """Fill the uninitialised tensors of the GPU back end, and of any module that imports Triton, with poison."""
    from torch.utils._device import _device_constructors

    _device_constructors()  # `with torch.device(...)` caches the functions that it redirects, and needs torch's own.
    for owner, name in ALLOCATORS:
        setattr(owner, name, _poisoning(getattr(owner, name)))


def _poisoning(allocate):
    @wraps(allocate)
    def allocate_poisoned(*arguments, **options):
        tensor = allocate(*arguments, **options)
        caller = sys._getframe(1).f_globals
        for_gpu = caller.get("__name__", "").startswith(_GPU_MODULES) or "triton" in caller
        if for_gpu and tensor.numel() and not tensor.is_meta:
            with torch._C._DisableTorchDispatch():  # It is no operation of the program's, so nothing may record it.
                tensor.fill_(torch.nan if tensor.is_floating_point() else _integer_poison(tensor.itemsize))
        return tensor

    return allocate_poisoned


def _poison_masked_lanes(interpreter):
    """A load with no `other` leaves its masked lanes undefined on a GPU, where the interpreter would zero them."""
    load = interpreter.InterpreterBuilder.create_masked_load

    @wraps(load)
    def load_poisoned(self, pointers, mask, other, *options):
        if other is None:
            element = pointers.get_element_ty()
            held_as = np.dtype(interpreter._get_np_dtype(element))
            if held_as.kind == "f":
                poison = np.nan
            elif element.is_floating():  # fp8 and bfloat16 are held as their bits, and NaN is all but the sign.
                poison = np.iinfo(held_as).max >> 1
            else:
                poison = _integer_poison(held_as.itemsize)
            other = interpreter.TensorHandle(np.full(pointers.data.shape, np.array(poison).astype(held_as)), element)
        return load(self, pointers, mask, other, *options)

    interpreter.InterpreterBuilder.create_masked_load = load_poisoned


def _check_addresses(interpreter):
    """Fail a load, store or atomic that reaches outside the storages of the launch's arguments."""
    builder = interpreter.InterpreterBuilder
    to_host = interpreter.GridExecutor._init_args_hst
    bounds = []  # Each storage's start and end, in order, so an address is inside if an odd number are at or below it.

    def note_storages(self, *arguments):
        positional, named = to_host(self, *arguments)
        storages = {(storage.data_ptr(), storage.nbytes()) for storage in _storages([*positional, *named.values()])}
        bounds.clear()
        for start, size in sorted(storages):
            if bounds and start < bounds[-1]:  # Two storages may wrap the same memory.
                bounds[-1] = max(bounds[-1], start + size)
            else:
                bounds.extend((start, start + size))
        return positional, named

    def check(kind, pointers, mask):
        addresses = pointers.data if mask is None or mask.data.all() else pointers.data[mask.data.astype(bool)]
        if not addresses.size:
            return
        last_byte = max(pointers.get_element_ty().primitive_bitwidth // 8, 1) - 1
        place = bisect_right(bounds, int(addresses.min()))
        if place % 2 and int(addresses.max()) + last_byte < bounds[place]:
            return
        # One access may choose between arguments lane by lane.
        places = np.searchsorted(np.array(bounds, np.uint64), [addresses, addresses + last_byte], side="right")
        if not (places % 2).all():
            program = interpreter.interpreter_builder.grid_idx
            raise IndexError(f"{kind} of program {program} is outside the storage of every argument")

    def guard(name, kind, pointers_at, mask_at):
        access = getattr(builder, name)

        @wraps(access)
        def checked(self, *arguments):
            check(kind, arguments[pointers_at], None if mask_at is None else arguments[mask_at])
            return access(self, *arguments)

        setattr(builder, name, checked)

    interpreter.GridExecutor._init_args_hst = note_storages
    guard("create_masked_load", "a load", pointers_at=0, mask_at=1)
    guard("create_masked_store", "a store", pointers_at=0, mask_at=2)
    guard("create_atomic_rmw", "an atomic", pointers_at=1, mask_at=3)
    guard("create_atomic_cas", "an atomic", pointers_at=0, mask_at=None)


def _storages(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _storages(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument.untyped_storage()
        elif hasattr(argument, "base"):  # A tensor descriptor, or a tensor that Triton reinterprets.
            yield from _storages([argument.base])
