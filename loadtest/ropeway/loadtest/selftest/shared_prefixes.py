"""Checks decodes that share prefixes against the reference, and against decodes that each have their own copy."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from ropeway.kernels.check.batches import Span, make_batch
from ropeway.kernels.interface import BLOCK_TOKENS, KVCache
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.selftest.attention_layer import Layer
from ropeway.loadtest.selftest.findings import Bench, Check
from ropeway.loadtest.selftest.kernel_checks import close_by_row, equal, modes, shape_of, sixteen_bits

_PREFIXES = 2
_OWN_TOKENS = 300
_MOST_ROWS = 3


def check_shared_prefixes(bench: Bench) -> Iterator[Check]:
    shape, prefix = shape_of(bench.scale.large_model), bench.scale.context
    length, draw = prefix + _OWN_TOKENS + _MOST_ROWS, random.Random(0)
    starts = list(enumerate(draw.sample(range(prefix, prefix + _OWN_TOKENS), bench.scale.decoding_sequences)))
    batches = {
        "decodes": [Span(number % _PREFIXES, at, at + 1) for number, at in starts],
        "drafts": [Span(number % _PREFIXES, at, at + 1 + number % _MOST_ROWS) for number, at in starts],
    }
    for kernels, mode in modes(bench):
        oracle = ReferenceKernels(kv_dtype=kernels.kv_dtype)
        layer, reference = (Layer(each, shape, [length] * _PREFIXES, dtype=kernels.dtype) for each in (kernels, oracle))
        for each in (layer, reference):
            each.remember([Span(slot, 0, length) for slot in range(_PREFIXES)])
        for name, decodes in batches.items():
            shared, expected = _attend(layer, decodes, prefix), reference.step(decodes)
            yield close_by_row(f"{name} over shared prefixes, {mode}", shared, expected, sixteen_bits(kernels))
            yield equal(f"sharing changes no bit of {name}, {mode}", shared, _attend(layer, decodes, prefix=0))


def _attend(layer: Layer, decodes: list[Span], prefix: int) -> Tensor:
    """Each decode gets a slot with a copy of its sequence, but reads the prefix from the first such copy."""
    sources = [decode.slot for decode in decodes]
    blocks = layer.block_tables[sources, : -(-len(layer.qkv[0]) // BLOCK_TOKENS)]
    cache = KVCache(layer.cache.keys[blocks.flatten()], layer.cache.values[blocks.flatten()])
    tables = torch.arange(blocks.numel(), dtype=torch.int32, device=blocks.device).view_as(blocks)
    tables[:, : prefix // BLOCK_TOKENS] = tables[[sources.index(each) for each in sources], : prefix // BLOCK_TOKENS]
    batch = make_batch(tables, [decode._replace(slot=slot) for slot, decode in enumerate(decodes)])
    return layer.kernels.self_attention(layer.rows(decodes), layer.rotary, cache, batch).clone()
