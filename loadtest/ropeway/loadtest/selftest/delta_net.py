"""Gated DeltaNet's prefill: the chunked form against `reference`, and its speed against the recurrence."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ropeway.kernels.check.batches import Span, ints, make_batch
from ropeway.kernels.interface import Decay, Kernels, RecurrentState
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.selftest.findings import Bench, Check, Figure
from ropeway.loadtest.selftest.kernel_checks import close_by_row, modes, sixteen_bits
from ropeway.loadtest.selftest.rig import median_seconds

_DIM = 128
_CHECKED: tuple[tuple[list[Span], list[Span]], ...] = (
    ([], [Span(0, 0, 300), Span(1, 0, 1), Span(2, 0, 64)]),
    ([Span(1, 1, 2)], [Span(2, 64, 129), Span(0, 300, 330)]),
    ([Span(0, 330, 336), Span(1, 2, 4)], [Span(2, 129, 131)]),
    ([Span(0, 331, 332), Span(1, 3, 4)], []),
)


def check_delta_net(bench: Bench) -> Iterator[Check]:
    """Each batch reads the memories that the one before has left. The third has drafts, which must leave none."""

    def outputs(kernels: Kernels) -> Tensor:
        prepare = _layer(bench, kernels)
        return torch.cat([prepare(*spans)() for spans in _CHECKED])

    every_mode = modes(bench)
    expected = outputs(ReferenceKernels(every_mode[0][0].device)).cpu()
    for kernels, mode in every_mode:
        yield close_by_row(f"DeltaNet's prefill, {mode}", outputs(kernels), expected, sixteen_bits(kernels))


def time_delta_net(bench: Bench) -> Iterator[Figure]:
    """A CPU has only the recurrence, so there the gain is 1."""
    prompt = [Span(0, 0, bench.scale.context)]
    seconds = [median_seconds(bench, _layer(bench, kernels)([], prompt)) for kernels, _ in modes(bench)]
    yield Figure("DeltaNet's prefill, one layer", 1000 * seconds[0], "ms", {"recurrence_ms": 1000 * seconds[-1]})
    yield Figure("gain of the chunked form of DeltaNet", seconds[-1] / seconds[0], "times")


def _layer(bench: Bench, kernels: Kernels) -> Callable[[list[Span], list[Span]], Callable[[], Tensor]]:
    """Return a function that makes the launch for some decodes and chunks. Every back end gets equal inputs."""
    (key_heads, heads), device = bench.scale.delta_net_heads, kernels.device
    draw, tables = torch.Generator().manual_seed(0), ints([[0]] * 3, device)
    decay = Decay(torch.logspace(-3, 0, heads).to(device), torch.randn(heads, generator=draw).to(device))
    memories = torch.full((len(tables), heads, _DIM, _DIM), torch.nan, device=device)
    state = RecurrentState(inputs=memories[:, :0], memories=memories)

    def prepare(decodes: list[Span], chunks: list[Span]) -> Callable[[], Tensor]:
        batch = make_batch(tables, decodes, chunks)
        qkv, gates = (
            torch.randn(len(batch.slots), width, generator=draw).bfloat16().to(device, kernels.dtype)
            for width in ((2 * key_heads + heads) * _DIM, 2 * heads)
        )
        return partial(kernels.delta_rule, qkv, gates, decay, state, batch)

    return prepare
