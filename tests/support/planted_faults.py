"""Faults to plant in the Triton kernels, each a wrapper for a function that launches one and returns its result."""

import triton
import triton.language as tl


@triton.jit
def _racing(out):
    """The last program to run decides a value's lowest bits, which is well within any tolerance."""
    bits = out.to(tl.pointer_type(tl.int16))
    tl.store(bits, tl.load(bits) & -2 | (tl.program_id(0) % 2).to(tl.int16))
    tl.store(bits + 1, tl.load(bits + 1) & -2 | (tl.program_id(0) // 2 % 2).to(tl.int16))
    tl.store(bits + 2, tl.load(bits + 2) & -2 | (tl.program_id(0) // 4).to(tl.int16))


@triton.jit
def _not_compiling(out):
    tl.store(out + tl.arange(0, 3), 0)


def wrong_scale(launch):
    return lambda *arguments, **options: launch(*arguments, **options).mul_(1.05)


def race(launch):
    def racing(*arguments, **options):
        out = launch(*arguments, **options)
        _racing[(8,)](out)
        return out

    return racing


def no_build(launch):
    def not_compiling(*arguments, **options):
        out = launch(*arguments, **options)
        _not_compiling[(1,)](out)
        out.sum().item()  # A real build fails at once, but the stand-in interprets only when the host waits.
        return out

    return not_compiling


def plant_in_gated():
    from ropeway.kernels.cuda import rowwise

    rowwise.gated = wrong_scale(rowwise.gated)
