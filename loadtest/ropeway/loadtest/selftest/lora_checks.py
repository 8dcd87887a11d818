"""The kernel for LoRA adapters, against the plain products, and what adapters cost a whole model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ropeway.kernels.check.batches import Span, ints, make_batch
from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, KVCache, LoraRows
from ropeway.kernels.lora import Replacement, Segments, Update, pack_adapter, tiles_of
from ropeway.loadtest.selftest import rig
from ropeway.loadtest.selftest.findings import Bench, Check, Figure
from ropeway.loadtest.selftest.kernel_checks import close_by_row, equal, modes, sixteen_bits
from ropeway.worker.execution.cache_memory import plain_caches
from ropeway.worker.loading.weights import RandomWeights
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.layers import vocabulary

_RANKS = (8, 16, 100)
_ROWS = 150
_TIMED_RANK, _TIMED_ADAPTERS = 16, 8


def check_lora(bench: Bench) -> Iterator[Check]:
    """The rows have the adapters in turn, and a matrix has two segments, as a gated MLP's does."""
    hidden, kernels = bench.scale.small_model["hidden_size"], modes(bench)[-1][0]
    adapters = [
        [Update(first, _matrix(rank, hidden), _matrix(hidden, rank)) for first in (0, hidden)] for rank in _RANKS
    ]
    x = torch.randn(_ROWS, hidden).bfloat16().float()
    products = [torch.cat([x @ a.T @ b.T for _, a, b in updates], dim=1) for updates in adapters]
    expected = torch.stack([products[row % len(adapters)][row] for row in range(_ROWS)])

    whole, few = (_updates(kernels, adapters, x[:rows]) for rows in (_ROWS, 4))
    yield close_by_row("adapters of several ranks", whole, expected, sixteen_bits(kernels))
    yield equal("adapters are the same in any batch", few, whole[:4])

    head = Replacement(torch.arange(2 * hidden), _matrix(2 * hidden, hidden))
    whole, few = (_replaced_logits(kernels, head, x[:rows]) for rows in (_ROWS, 4))
    yield close_by_row("an adapter's own head", whole, x @ head.values.T, sixteen_bits(kernels))
    yield equal("an adapter's own head is the same in any batch", few, whole[:4])


def time_lora(bench: Bench) -> Iterator[Figure]:
    """Forward passes of the large model, with adapters on every linear layer and with none."""
    kernels, length = rig.kernels_of(bench), bench.scale.mean_length
    config = read_config(rig.folder_of(bench, bench.scale.large_model))
    model = Decoder(config, RandomWeights(kernels.device), kernels, length + 1)
    updates: list[Update | None] = []
    for _, layout in model.shard.layouts:
        for segment in layout.segments_of(model.ranks):
            a, b = _matrix(_TIMED_RANK, layout.modules.inputs), _matrix(len(segment.outputs), _TIMED_RANK)
            updates.append(Update(segment.outputs.start, a, b / 100))
    adapter = pack_adapter([*updates, *[None] * vocabulary.SEGMENTS], kernels.lora_dtype)
    pool = adapter.repeat(_TIMED_ADAPTERS).to(kernels.device)

    for rows in (1, bench.scale.decoding_sequences):
        per_slot = length // BLOCK_TOKENS + 1
        caches = plain_caches(config, kernels, rows * per_slot)
        for cache in caches:
            assert isinstance(cache, KVCache)
            cache.keys.zero_()
            cache.values.zero_()
        tables = ints(range(rows * per_slot), kernels.device).view(rows, per_slot)
        plain = replace(make_batch(tables, [Span(slot, length, length + 1) for slot in range(rows)]), padded=True)
        used = range(min(rows, _TIMED_ADAPTERS))
        tiles = [tile for number in used for tile in tiles_of(number * len(adapter), range(number, rows, len(used)))]
        lora = LoraRows(pool, ints(tiles, kernels.device))
        forward = kernels.compile(partial(model.forward, caches=caches))
        batches = plain, replace(plain, lora=lora, sample_lora=lora)
        without, with_adapters = (rig.median_seconds(bench, partial(forward, batch)) for batch in batches)
        name = "one stream" if rows == 1 else "a crowd"
        detail = {"ms": 1000 * with_adapters, "ms_without": 1000 * without, "decodes": rows, "adapters": len(used)}
        yield Figure(f"cost of adapters in {name}, large model", 100 * (with_adapters / without - 1), "%", detail)


def _matrix(outputs: int, inputs: int) -> Tensor:
    return torch.randn(outputs, inputs).mul(inputs**-0.5).bfloat16().float()


def _replaced_logits(kernels: Kernels, head: Replacement, x: Tensor) -> Tensor:
    pool = pack_adapter([head], kernels.lora_dtype).to(kernels.device)
    lora = LoraRows(pool, ints(tiles_of(0, range(len(x))), kernels.device))
    out = torch.zeros(len(x), len(head.values), device=kernels.device)
    kernels.replace_logits(out, x.to(kernels.device, kernels.dtype), 0, lora)
    return out


def _updates(kernels: Kernels, adapters: list[list[Update]], x: Tensor) -> Tensor:
    buffers = [pack_adapter(updates, kernels.lora_dtype) for updates in adapters]
    tiles: list[list[int]] = []
    for number in range(len(adapters)):
        tiles += tiles_of(sum(map(len, buffers[:number])), range(number, len(x), len(adapters)))
    lora = LoraRows(
        torch.cat(buffers).to(kernels.device), torch.tensor(tiles, dtype=torch.int32, device=kernels.device)
    )
    x = x.to(kernels.device, kernels.dtype)
    out = x.new_zeros(len(x), 2 * x.shape[1])
    kernels.add_lora(out, x, Segments(first=0, total=2, widest=x.shape[1]), lora)
    return out
