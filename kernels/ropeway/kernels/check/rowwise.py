"""Cases for the kernels that treat each token alone. One build of each serves every batch size."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ropeway.kernels.check.batches import ints
from ropeway.kernels.check.case import Bench, Case, Function, Strides, difference, worst
from ropeway.kernels.interface import NO_ROW, Activation, Norm, Routing, RoutingOptions

_ROWS = 7
_ROUTED_TOKENS = 70  # They make several blocks.
_NEAR_TIE = 1e-4  # Between two experts' scores. Two sigmoids differ by a thousandth of this.


def _noise(bench: Bench, strides: Strides | None, rows: int = _ROWS) -> Tensor | None:
    return None if strides is None else strides.copy_of(4 * bench.noise(rows, strides.width))


def _plain(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _against_reference(bench: Bench, method: str, *arguments: object, unit: bool = False) -> Iterator[Case]:
    """For a kernel that returns one matrix and changes no argument."""

    def error(outs: Sequence[Tensor]) -> Tensor:
        return bench.error(outs[0], getattr(bench.reference, method)(*map(_plain, arguments)).float(), unit=unit)

    yield Case(f"{_ROWS} rows", lambda function: [function(*arguments)], error)


def _in_place(bench: Bench, method: str, strides: Strides, *arguments: object, size: float = 4) -> Iterator[Case]:
    """For a kernel that changes its first argument. What lies between that matrix's rows must stay zero."""
    x = (size * bench.noise(_ROWS, strides.width)).to(strides.dtype)

    def run(function: Function) -> list[Tensor]:
        given = strides.copy_of(x)
        function(given, *arguments)
        return [given, given.as_strided((_ROWS, strides.stride), given.stride())[:, strides.width :]]

    def error(outs: Sequence[Tensor]) -> Tensor:
        expected = x.to(torch.float32, copy=True)
        getattr(bench.reference, method)(expected, *map(_plain, arguments))
        return worst(bench.error(outs[0], expected), difference(outs[1], torch.zeros_like(outs[1])))

    yield Case(f"{_ROWS} rows", run, error)


def synthetic_norm(bench: Bench, norm: Norm) -> Norm:
    """Return a norm of the same kind. A model's own gains may be so uneven that no one tolerance would fit."""
    gain, bias = (bench.noise(len(norm.weight)) for _ in range(2))
    return replace(norm, weight=1 + gain / 8, eps=0.25, bias=None if norm.bias is None else bias)


def take(bench: Bench, strides: Strides, out_strides: Strides | None) -> Iterator[Case]:
    x, rows = strides.copy_of(4 * bench.noise(_ROWS, strides.width)), ints([_ROWS - 1, 0, 3, 3, 1], bench.device)

    def run(function: Function) -> list[Tensor]:
        out = _noise(bench, out_strides, len(rows))
        taken = function(x, rows, out)
        return [taken if out is None else out]

    yield Case(f"{_ROWS} rows", run, lambda outs: bench.error(outs[0], x[rows].float()))


def scale(bench: Bench, strides: Strides, factor: float) -> Iterator[Case]:
    return _against_reference(bench, "scale", _noise(bench, strides), factor)


def replace_rows(bench: Bench, strides: Strides, source: Strides) -> Iterator[Case]:
    rows = ints([NO_ROW, 2, 0, NO_ROW, _ROWS - 1, 2, NO_ROW], bench.device)
    return _in_place(bench, "replace_rows", strides, _noise(bench, source), rows)


def clamp(bench: Bench, strides: Strides) -> Iterator[Case]:
    return _in_place(bench, "clamp", strides, -3.0, 5.0)


def soft_cap(bench: Bench, strides: Strides, cap: float) -> Iterator[Case]:
    return _in_place(bench, "soft_cap", strides, cap, size=cap)


def normalize_heads(bench: Bench, strides: Strides, norm: Norm) -> Iterator[Case]:
    return _in_place(bench, "normalize_heads", strides, synthetic_norm(bench, norm), size=1)


def clamped_swiglu(bench: Bench, strides: Strides, gate: Strides, limit: float, alpha: float) -> Iterator[Case]:
    return _against_reference(bench, "clamped_swiglu", _noise(bench, strides), _noise(bench, gate), limit, alpha)


def gated(bench: Bench, strides: Strides, gate: Strides, activation: Activation) -> Iterator[Case]:
    return _against_reference(bench, "gated", _noise(bench, strides), _noise(bench, gate), activation)


def activate(bench: Bench, strides: Strides, activation: Activation) -> Iterator[Case]:
    return _against_reference(bench, "activate", _noise(bench, strides), activation, unit=True)


def add(bench: Bench, strides: Strides, other: Strides) -> Iterator[Case]:
    return _against_reference(bench, "add", _noise(bench, strides), _noise(bench, other))


def unit_length(bench: Bench, strides: Strides) -> Iterator[Case]:
    return _against_reference(bench, "unit_length", _noise(bench, strides))


def normalize(bench: Bench, strides: Strides, norm: Norm, add_strides: Strides | None) -> Iterator[Case]:
    x = (bench.noise(_ROWS, strides.width) + 1).to(strides.dtype)
    norm, add = synthetic_norm(bench, norm), _noise(bench, add_strides)

    def run(function: Function) -> list[Tensor]:
        residual = strides.copy_of(x)
        return [function(residual, norm, add), residual]

    def error(outs: Sequence[Tensor]) -> Tensor:
        residual = x.float().clone()
        normed = bench.reference.normalize(residual, norm, None if add is None else add.float())
        return worst(bench.error(outs[0], normed), bench.error(outs[1], residual))

    yield Case(f"{_ROWS} rows", run, error)


def route(bench: Bench, strides: Strides, top_k: int, renormalize: bool, options: RoutingOptions) -> Iterator[Case]:
    noise = bench.noise(_ROUTED_TOKENS, strides.width)
    if options.scales is not None:
        options = replace(options, scales=1 + bench.noise(strides.width) / 8)
    if options.sigmoid_bias is not None:
        options = replace(options, sigmoid_bias=bench.noise(strides.width) / 8)
        noise = _without_near_ties(bench, noise, top_k, options)
    rule = top_k, renormalize, options

    def case(tokens: int) -> Case:
        logits = strides.copy_of(noise[:tokens])

        def error(outs: Sequence[Tensor]) -> Tensor:
            weights, *indexes = vars(bench.reference.route(logits.float(), *rule)).values()
            return worst(bench.error(outs[0], weights), *map(difference, outs[1:], indexes))

        return Case(f"batch size {tokens}", lambda function: [*vars(function(logits, *rule)).values()], error)

    return map(case, sorted({1, min(len(noise), bench.tokens)}))


def _without_near_ties(bench: Bench, logits: Tensor, top_k: int, options: RoutingOptions) -> Tensor:
    """Return the rows whose choice holds when the biases move a little, so that no sigmoid's last bit decides one."""
    assert options.sigmoid_bias is not None
    nudge = _NEAR_TIE * bench.noise(logits.shape[1])
    biases = options.sigmoid_bias + nudge, options.sigmoid_bias - nudge
    routings = [bench.reference.route(logits, top_k, False, replace(options, sigmoid_bias=bias)) for bias in biases]
    first, second = (routing.experts[routing.rows] for routing in routings)
    return logits[(first == second).all(1)]


def combine(bench: Bench, strides: Strides, top_k: int, shared: Strides | None, gate: Strides | None) -> Iterator[Case]:
    rows = ints(reversed(range(_ROWS * top_k)), bench.device)
    routing = Routing(bench.noise(_ROWS, top_k), rows.view(_ROWS, top_k), rows, rows, rows)  # It reads the first two.
    x = _noise(bench, strides, len(rows))
    return _against_reference(bench, "combine", x, routing, _noise(bench, shared), _noise(bench, gate))
