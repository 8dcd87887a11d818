"""Holds a model on a back end to the reference, when the reference makes the same rounding errors.

Rounding activations to 8 bits moves a tiny model's log-probabilities by tenths, so a bound that allowed for it would
hide faults. Nor can the reference round for itself: the least difference tips a value to the next level, and that error
tips more. So the back end runs first, the error that its format prescribes is worked out for each value that it rounds,
and the reference adds the same error to its own.
"""

from collections import deque
from copy import copy
from functools import partial

import torch
from fake_model import run_to_end
from kernel_backends import plain

from ropeway.kernels.eight_bit import quantize, restore
from ropeway.kernels.interface import BLOCK_TOKENS
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.worker.scheduling.sequence import Request, Sampling


def float_bound(kernels):
    """Return the gap that the back end's floats allow: epsilon times the size of the tiny models' logits, under 10.

    Each rounding is at most half an epsilon, and they add as squares. In 16 bits, only the result of each of a layer's
    ten kernels is rounded. In float32, so is each of the 128 or so terms of each kernel's sum, in each of two layers.
    """
    roundings = 10 * 128 * 2 if kernels.dtype == torch.float32 else 10
    return 10 * torch.finfo(kernels.dtype).eps / 2 * roundings**0.5


def highest_logprobs(engine, prompt_tokens=40, steps=6):
    """Return the 20 highest at each step after a random prompt, with the engine's adapter if it has one."""
    prompt = torch.randint(256, [prompt_tokens], generator=torch.Generator().manual_seed(1)).tolist()
    adapter = next(iter(getattr(engine, "adapters", ())), None)
    request = Request((b"", 0), tuple(prompt), steps, Sampling(258, top_logprobs=20), adapter=adapter)
    return torch.tensor([step.top_logprobs for step in run_to_end(engine, [request]).logprobs[0]])


def gap_beyond_rounding(engine_on, kernels, **lengths):
    """Return the largest difference in log-probability. `engine_on(kernels)` makes an engine."""
    errors = deque()

    def note_error(x, layer):
        errors.append(_rounded(kernels, plain(x), layer) - plain(x))
        return x

    leader = _with_inputs(note_error, kernels)
    follower = _with_inputs(lambda x, _: x + errors.popleft(), ReferenceKernels(quantize=kernels.quantize))
    if kernels.name == "cpu":
        leader.rope_and_store = partial(_store_and_note_errors, kernels, errors)
        follower.rope_and_store = partial(_store_with_errors, errors)
    ours = highest_logprobs(engine_on(leader), **lengths)
    theirs = highest_logprobs(engine_on(follower), **lengths)
    return (ours - theirs).abs().max()


def _with_inputs(function, original):
    """Return kernels whose products take `function(x, layer)` in place of `x`."""

    def product(name, x, layer, *routing, **options):
        return getattr(original, name)(function(x, layer), layer, *routing, **options)

    kernels = copy(original)
    kernels.compile = lambda step: step  # A compiled step computes nothing until its end.
    for name in ("linear", "expert_linear", "logits"):
        setattr(kernels, name, partial(product, name))
    return kernels


def _store_and_note_errors(kernels, errors, qkv, rotary, cache, batch, options):
    """A CPU rotates the keys where they are, and then stores them and the values as float16."""
    queries = kernels.rope_and_store(qkv, rotary, cache, batch, options)
    if options.stores:
        stored = qkv[:, queries.shape[1] :].unflatten(1, (2, -1, cache.keys.shape[-1]))
        errors.append(stored.half().float() - stored)
    return queries


def _store_with_errors(errors, qkv, rotary, cache, batch, options):
    queries = ReferenceKernels().rope_and_store(qkv, rotary, cache, batch, options)
    if not options.stores:
        return queries
    blocks = batch.block_tables[batch.slots, batch.positions // BLOCK_TOKENS]
    for stored, error in zip((cache.keys, cache.values), errors.popleft().unbind(1), strict=True):
        stored[blocks, :, batch.positions % BLOCK_TOKENS] += error
    return queries


def _rounded(kernels, x, layer):
    """Return the inputs of a product as the back end rounds them for the layer's format."""
    if kernels.name == "cpu" and layer.format == "int8":
        return _in_integers(x, torch.int16)
    if kernels.name == "cpu" and layer.format in ("int4", "fp4"):
        order = torch.arange(x.shape[1]) if layer.order is None else layer.order.long()
        groups = x[:, order].split(layer.group, dim=1)
        return torch.cat([_in_integers(group, torch.int8) for group in groups], dim=1)[:, order.argsort()]
    if kernels.name == "cuda" and layer.format == "fp8" and kernels.gpu.has_fp8:
        return restore(*quantize(x, torch.float8_e4m3fn))
    return x


def _in_integers(rows, dtype):
    """Like the kernel, this multiplies by the scale's inverse. A division would settle some ties the other way."""
    scales = rows.abs().amax(1, keepdim=True) / torch.iinfo(dtype).max
    return (rows * scales.reciprocal()).round() * scales
