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

    def __init__(self, kernels, length=12):
        draw, device = torch.Generator().manual_seed(0), kernels.device
        self.kernels = kernels
        inputs = torch.randn(SLOTS, length, CHANNELS + 2 * HEADS, generator=draw)
        self.inputs = inputs.bfloat16().to(device, kernels.dtype)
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


@pytest.mark.parametrize("text", ["noise", "long memory", "one token repeated", "no memory"])
def test_the_chunked_form_matches_the_recurrence(text):
    """A repeated key that is written at full strength is the worst case for the inverse."""
    kernels = backend("triton-fast")
    layer, reference = Layer(kernels, 200), Layer(ReferenceKernels(), 200)
    for each in (layer, reference):
        each.decay.rate.mul_({"noise": 1, "no memory": 300}.get(text, 0.003))
        if text == "one token repeated":
            each.inputs[:, :, :CHANNELS] = each.inputs[:, :1, :CHANNELS].clone()
            each.inputs[:, :, CHANNELS:-HEADS] = 9

    for spans in (
        ([], [Span(2, 0, 130), Span(0, 0, 1), Span(1, 0, 64)]),
        ([Span(0, 1, 2)], [Span(1, 64, 129), Span(2, 130, 199)]),
        ([Span(2, 199, 200), Span(1, 129, 130)], []),
    ):
        assert_close(layer.step(*spans), reference.step(*spans), kernels.dtype)
    assert_close(layer.state.memories[:3], reference.state.memories[:3], kernels.dtype)


def test_the_chunked_form_leaves_the_room_in_a_padded_batch_alone():
    kernels = backend("triton-fast")
    padded, plain_layer = Layer(kernels), Layer(kernels)

    def with_room(batch):
        starts = ints([0, 5, *[2**30] * 5], kernels.device)
        return replace(batch, counts=ints([0, 1], kernels.device), query_starts=starts, decodes=3, padded=True)

    out = padded.step(chunks=[Span(1, 0, 5), Span(SLOTS - 1, 0, 4)], change=with_room)

    assert torch.equal(out[:5], plain_layer.step(chunks=[Span(1, 0, 5)]))
    assert torch.equal(padded.state.memories.nan_to_num(9), plain_layer.state.memories.nan_to_num(9))


def test_any_chunking_gives_the_same_bits_in_a_slot_that_was_used(kernels):
    layer = Layer(kernels)
    whole = layer.step(chunks=[Span(1, 0, 9)])

    parts = [layer.step(chunks=[Span(1, *ends)]) for ends in pairwise([0, 2, 3, 8])]

    assert torch.equal(torch.cat([*parts, layer.step(decodes=[Span(1, 8, 9)])]), whole)


def assert_same_state(layer, other):
    """The last slot is the padding's."""
    for ours, theirs in zip(vars(layer.state).values(), vars(other.state).values(), strict=True):
        assert torch.equal(ours[:-1].nan_to_num(9), theirs[:-1].nan_to_num(9))


def one_at_a_time(layer, spans):
    return torch.cat([layer.step([Span(slot, at, at + 1)]) for slot, start, end in spans for at in range(start, end)])


@pytest.mark.parametrize("name", ["reference", "cpu", "triton", "triton-fast"])
def test_drafts_have_the_bits_of_one_token_at_a_time_and_leave_no_state(name):
    kernels = ReferenceKernels() if name == "reference" else backend(name)
    drafted, single, undrafted = layers = [Layer(kernels) for _ in range(3)]
    decodes, chunks = [Span(1, 5, 12), Span(0, 0, 2)], [Span(2, 2, 7)]
    for layer in layers:
        layer.step(chunks=[Span(1, 0, 5), Span(2, 0, 2)])

    out = drafted.step(decodes, chunks)

    assert torch.equal(out[9:], undrafted.step([Span(1, 5, 6), Span(0, 0, 1)], chunks)[2:])
    assert_same_state(drafted, undrafted)
    if name == "reference":
        assert_close(out[:9], one_at_a_time(single, decodes), kernels.dtype)
    else:
        assert torch.equal(out[:9], one_at_a_time(single, decodes))


@pytest.mark.parametrize("name", ["cpu", "triton-fast"])
def test_a_replay_leaves_the_state_of_one_token_at_a_time(name):
    replayed, single = layers = [Layer(backend(name)) for _ in range(2)]
    accepted, device = [Span(1, 5, 11), Span(0, 1, 2), Span(2, 2, 4)], single.kernels.device
    for layer in layers:
        layer.step(chunks=[Span(0, 0, 1), Span(1, 0, 5), Span(2, 0, 2)])

    def as_replay(batch):
        starts = ints([0, 6, 7, 9, 9, 9], device)
        return replace(batch, counts=ints([3, 0], device), query_starts=starts, decodes=5, drafts=False)

    replayed.step([*accepted, *[Span(SLOTS - 1, 0, 1)] * 2], change=as_replay)
    one_at_a_time(single, accepted)

    assert_same_state(replayed, single)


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

    assert_same_state(padded, exact)
