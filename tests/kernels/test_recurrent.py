"""Gated DeltaNet's convolution and recurrence, in every back end."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from kernel_backends import assert_close, backend, plain, strided

from ropeway.kernels.check.batches import Span, ints, make_batch
from ropeway.kernels.interface import Decay, RecurrentState
from ropeway.kernels.reference.backend import ReferenceKernels

KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TAPS, SLOTS = 2, 4, 24, 32, 4, 4
CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM


@pytest.fixture(params=["cpu", "triton"])
def kernels(request):
    return backend(request.param)


class Layer:
    """Each slot has a fixed text. The state starts as NaN."""

    def __init__(self, kernels):
        draw, device = torch.Generator().manual_seed(0), kernels.device
        self.kernels = kernels
        self.inputs = torch.randn(SLOTS, 12, CHANNELS + 2 * HEADS, generator=draw).bfloat16().to(device, kernels.dtype)
        self.weight = (torch.randn(TAPS, CHANNELS, generator=draw) / 2).to(device)
        self.decay = Decay(*torch.rand(2, HEADS, generator=draw).to(device))
        shapes = (SLOTS, TAPS - 1, CHANNELS), (SLOTS, HEADS, KEY_DIM, VALUE_DIM)
        self.state = RecurrentState(*(torch.full(shape, torch.nan, device=device) for shape in shapes))

    def step(self, decodes=(), chunks=(), change=lambda batch: batch):
        kernels = self.kernels
        batch = change(make_batch(ints([[0]] * SLOTS, kernels.device), decodes, chunks))
        x = strided(self.inputs[batch.slots, batch.positions])
        qkv = kernels.convolve(x[:, :CHANNELS], self.weight, self.state, batch)
        return plain(kernels.delta_rule(qkv, x[:, CHANNELS:], self.decay, self.state, batch))


def test_chunks_and_decodes_match_the_reference(kernels):
    layer, reference = Layer(kernels), Layer(ReferenceKernels())

    for spans in (([], [Span(2, 0, 5), Span(0, 0, 1)]), ([Span(2, 5, 6), Span(1, 0, 1)], [Span(0, 1, 7)])):
        assert_close(layer.step(*spans), reference.step(*spans), kernels.dtype)


def test_any_chunking_gives_the_same_bits_in_a_slot_that_was_used(kernels):
    layer = Layer(kernels)
    whole = layer.step(chunks=[Span(1, 0, 9)])

    parts = [layer.step(chunks=[Span(1, *ends)]) for ends in pairwise([0, 2, 3, 8])]

    assert torch.equal(torch.cat([*parts, layer.step(decodes=[Span(1, 8, 9)])]), whole)


def test_padding_rows_touch_no_sequence_s_state():
    kernels = backend("triton")
    padded, exact = Layer(kernels), Layer(kernels)

    def as_padding(batch):
        slots = ints([1, SLOTS - 1, SLOTS - 1], kernels.device)
        return replace(batch, slots=slots, counts=ints([1, 0], kernels.device), padded=True)

    for layer in (padded, exact):
        layer.step(chunks=[Span(0, 0, 3), Span(1, 0, 3)])
    padded.step([Span(1, 3, 4), Span(0, 0, 1), Span(2, 0, 1)], change=as_padding)
    exact.step([Span(1, 3, 4)])

    for ours, theirs in zip(vars(padded.state).values(), vars(exact.state).values(), strict=True):
        assert torch.equal(ours[:-1].nan_to_num(9), theirs[:-1].nan_to_num(9))
