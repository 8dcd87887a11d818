"""Checks the merge of a decode's splits on a full GPU, where its programs really run side by side."""

import random
from collections.abc import Iterator

import torch

from ropeway.kernels.check.batches import Span
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.selftest.attention_layer import Layer
from ropeway.loadtest.selftest.findings import Bench, Check
from ropeway.loadtest.selftest.kernel_checks import close_by_row, equal, modes, shape_of, sixteen_bits

_SEQUENCES = 4
_REPEATS = 25


def check_crowded_decodes(bench: Bench) -> Iterator[Check]:
    """A race would read what the launch before left in its scratch memory, so two different batches take turns."""
    shape = shape_of(bench.scale.large_model)
    context = bench.scale.context + 300  # Long enough for splits to wrap around.
    draw = random.Random(0)
    positions = draw.sample(range(context), 2 * bench.scale.decoding_sequences)
    decodes = [Span(number % _SEQUENCES, at, at + 1) for number, at in enumerate(positions)]
    expected = None
    for kernels, mode in modes(bench):
        layer = Layer(kernels, shape, [context] * _SEQUENCES, dtype=kernels.dtype)
        layer.remember([Span(slot, 0, context) for slot in range(_SEQUENCES)])
        if expected is None:
            oracle = ReferenceKernels(kv_dtype=kernels.kv_dtype)
            reference = Layer(oracle, shape, [context] * _SEQUENCES, dtype=kernels.dtype)
            reference.remember([Span(slot, 0, context) for slot in range(_SEQUENCES)])
            expected = reference.step(decodes)

        first = layer.step(decodes)
        yield close_by_row(f"a crowd of decodes, {mode}", first, expected, sixteen_bits(kernels))
        repeats = []
        for _ in range(_REPEATS):
            repeats.append(layer.step(decodes[::-1]).flip(0))
            repeats.append(layer.step(decodes))
        steady = first.repeat(len(repeats), 1)
        yield equal(f"a crowd of decodes is the same every time, {mode}", torch.cat(repeats), steady)
        if kernels.exact:
            alone = torch.cat([layer.step([decode]) for decode in decodes])
            yield equal("a decode is the same alone and in a crowd", alone, first)
