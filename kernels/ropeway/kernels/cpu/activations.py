"""Activation functions, alone and as gates. A task is a stretch of a row."""

from typing import get_args

from numba import float32

from ropeway.kernels.cpu.native import Float, Pointer, fma, from_bits, inline
from ropeway.kernels.cpu.softmax import exp2
from ropeway.kernels.cpu.tasks import STRETCH, stretch_of
from ropeway.kernels.cpu.vector import exp, times_sigmoid
from ropeway.kernels.interface import GELU_CUBIC, GELU_LINEAR, Activation

NUMBERS = {name: number for number, name in enumerate(get_args(Activation))}
NONE = -1  # In place of one of those numbers.
_SILU, _GELU, _GELU_ERF, _SIGMOID, _TANH = (NUMBERS[name] for name in ("silu", "gelu", "gelu_erf", "sigmoid", "tanh"))
# A minimax fit to log2 of the normal distribution's upper tail, the highest power first. It falls for ever.
_LOG_TAIL = -0.000492453, 0.0072291983, -0.052219682, -0.4595277, -1.1510174, -1.0000034


@inline
def _gelu(x: Float) -> Float:
    return times_sigmoid(x, x * (float32(GELU_LINEAR) + float32(GELU_CUBIC) * x * x))


@inline
def _relu(x: Float) -> Float:
    return float32(0) if x < 0 else x


@inline
def _gelu_erf(x: Float) -> Float:
    """It is `relu(x) - |x| * tail(|x|)`, which needs no division. The error is about one part in 10**6 of 1."""
    size = abs(x)
    a, b, c, d, e, f = _LOG_TAIL
    tail = exp2(fma(fma(fma(fma(fma(a, size, b), size, c), size, d), size, e), size, f))
    return fma(-size, tail, _relu(x))


@inline
def _tanh(x: Float) -> Float:
    small = exp(float32(-2) * abs(x))
    size = (float32(1) - small) / (float32(1) + small)
    return -size if x < 0 else size


@inline
def _clamp(x: Float, low: Float, high: Float) -> Float:
    """It keeps NaN."""
    return low if x < low else high if x > high else x


@inline
def apply(x: Pointer, count: int, activation: int) -> None:
    """Work in place. A loop with two pointers would not be run in vectors when they are equal."""
    if activation == _SILU:
        for i in range(count):
            x[i] = times_sigmoid(x[i], x[i])
    elif activation == _GELU:
        for i in range(count):
            x[i] = _gelu(x[i])
    elif activation == _GELU_ERF:
        for i in range(count):
            x[i] = _gelu_erf(x[i])
    elif activation == _SIGMOID:
        for i in range(count):
            x[i] = times_sigmoid(float32(1), x[i])
    elif activation == _TANH:
        for i in range(count):
            x[i] = _tanh(x[i])
    else:
        for i in range(count):
            x[i] = _relu(x[i])


def activate(task: int, _: Pointer, width: int, out: Pointer, x: Pointer, x_stride: int, activation: int) -> None:
    row, first, count = stretch_of(task, width, STRETCH)
    target, source = out + row * width + first, x + row * x_stride + first
    for i in range(count):
        target[i] = source[i]
    apply(target, count, activation)


def gated(
    task: int,
    _: Pointer,
    width: int,
    out: Pointer,
    x: Pointer,
    x_stride: int,
    gates: Pointer,
    gates_stride: int,
    activation: int,
) -> None:
    """The gates that decoders use take one pass."""
    row, first, count = stretch_of(task, width, STRETCH)
    target, source, gate = out + row * width + first, x + row * x_stride + first, gates + row * gates_stride + first
    if activation == _SILU:
        for i in range(count):
            target[i] = times_sigmoid(gate[i], gate[i]) * source[i]
    elif activation == _GELU:
        for i in range(count):
            target[i] = _gelu(gate[i]) * source[i]
    elif activation == _SIGMOID:
        for i in range(count):
            target[i] = times_sigmoid(source[i], gate[i])
    else:
        for i in range(count):
            target[i] = gate[i]
        apply(target, count, activation)
        for i in range(count):
            target[i] *= source[i]


def clamped_swiglu(
    task: int,
    _: Pointer,
    width: int,
    out: Pointer,
    x: Pointer,
    x_stride: int,
    gates: Pointer,
    gates_stride: int,
    limit_bits: int,
    alpha_bits: int,
) -> None:
    row, first, count = stretch_of(task, width, STRETCH)
    target, source, gate = out + row * width + first, x + row * x_stride + first, gates + row * gates_stride + first
    limit, alpha = from_bits(limit_bits), from_bits(alpha_bits)
    for i in range(count):
        capped = limit if gate[i] > limit else gate[i]
        target[i] = times_sigmoid(capped, alpha * capped) * (_clamp(source[i], -limit, limit) + float32(1))


def clamp(task: int, _: Pointer, width: int, x: Pointer, x_stride: int, low: int, high: int) -> None:
    row, first, count = stretch_of(task, width, STRETCH)
    target = x + row * x_stride + first
    for i in range(count):
        target[i] = _clamp(target[i], from_bits(low), from_bits(high))


def soft_cap(task: int, _: Pointer, width: int, x: Pointer, x_stride: int, cap_bits: int) -> None:
    row, first, count = stretch_of(task, width, STRETCH)
    target, cap = x + row * x_stride + first, from_bits(cap_bits)
    for i in range(count):
        target[i] = _tanh(target[i] / cap) * cap
