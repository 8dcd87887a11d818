"""Matches an adapter's modules to a model's projections, and packs each rank's part of it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.lora import Update, pack_adapter
from ropeway.worker.adapters.peft import Pair, digest_of, read_adapter
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.ranks import Ranks

_VISION_TOWERS = {"vision_tower", "visual", "multi_modal_projector"}


class PackedAdapter(NamedTuple):
    digest: str
    parts: list[Tensor]  # On the host, one for each rank. They have one size.


def load_adapter(folder: Path, model: Decoder) -> PackedAdapter:
    pairs = _by_layer_name(read_adapter(folder), model)
    every_rank = [replace(model.ranks, rank=rank) for rank in range(model.ranks.size)]
    parts = [pack_adapter(list(_updates(pairs, model, ranks)), model.kernels.lora_dtype) for ranks in every_rank]
    return PackedAdapter(digest_of(pairs), parts)


def _by_layer_name(pairs: dict[str, Pair], model: Decoder) -> dict[str, Pair]:
    """Take the prefix off each name, since it depends on the class that was trained, and check each pair's shape."""
    shapes = {
        _without_prefix(prefix + name, model): (width, layout.modules.inputs)
        for prefix, layout in model.shard.layouts
        for name, width in zip(layout.modules.names, layout.modules.widths, strict=True)
    }
    matched = {}
    for module, pair in pairs.items():
        if model.config.has_vision_tower and _VISION_TOWERS & set(module.split(".")):
            continue  # It changes no answer to text.
        name = _without_prefix(module, model)
        if name not in shapes or name in matched:
            raise UnsupportedError(
                f"{module} matches no layer that an adapter can update. Either the adapter is for another model, "
                "or it updates an embedding, the head or an expert, which is not supported"
            )
        if (shape := (len(pair.b), pair.a.shape[1])) != shapes[name]:
            raise UnsupportedError(
                f"{module} updates a matrix of {list(shape)}, but the model's is {list(shapes[name])}: "
                "the adapter is for another model"
            )
        if not all(each.to(model.kernels.lora_dtype).isfinite().all() for each in pair):
            raise UnsupportedError(f"{module} has values that overflow 16 bits, once they are scaled")
        matched[name] = pair
    if not matched:
        raise UnsupportedError("the adapter has no tensors for the model's layers")
    return matched


def _without_prefix(module: str, model: Decoder) -> str:
    names = model.config.names
    prefixes = sorted((names.prefix, *names.other_prefixes), key=len, reverse=True)
    return next((module.removeprefix(prefix) for prefix in prefixes if module.startswith(prefix)), module)


def _updates(pairs: dict[str, Pair], model: Decoder, ranks: Ranks) -> Iterator[Update | None]:
    """Yield what the adapter adds to each of a rank's segments. B's rows go wherever the base matrix's have gone."""
    for prefix, layout in model.shard.layouts:
        gains = None if layout.gains is None else layout.part_of(ranks).of_rows(layout.gains).cpu()
        for module, part, outputs in layout.segments_of(ranks):
            pair = pairs.get(_without_prefix(prefix + module, model))
            if pair is None:
                yield None
                continue
            b = part.of_rows(pair.b)
            if gains is not None:
                b = b * gains[outputs.start : outputs.stop, None]
            yield Update(outputs.start, pair.a[:, part.columns], b)
