"""Matches an adapter's modules to a model's projections, and packs each rank's part of it."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import xxhash
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.lora import Replacement, Update, pack_adapter
from ropeway.worker.adapters.peft import Pair, SavedModule, read_adapter
from ropeway.worker.adapters.peft_config import MERGE_INSTEAD
from ropeway.worker.adapters.tables import ROWS_AT_ONCE, BaseRows, Tables, changes_to_tables
from ropeway.worker.adapters.text import Text, read_text
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.ranks import Ranks
from ropeway.worker.scheduling.sequence import Adapter

_VISION_TOWERS = {"vision_tower", "vision_model", "visual", "multi_modal_projector", "connector", "embed_vision"}
_AUDIO_TOWERS = {"audio_tower", "embed_audio"}


class PackedAdapter(NamedTuple):
    adapter: Adapter
    parts: list[Tensor]  # On the host, one for each rank. They have one size.
    own_row_elements: int = 0  # How much of a part may be rows of the embedding and the head.
    text: Text | None = None

    @property
    def digest(self) -> str:
        return self.adapter.digest


def load_adapter(folder: Path, model: Decoder, base: BaseRows) -> PackedAdapter:
    changes_tower = False

    def changes_no_text(name: str, tensor: Tensor) -> bool:
        """Training on text alone leaves a tower's B matrices at zero, and the tower as it was."""
        nonlocal changes_tower
        parts = set(name.split(".")) if model.config.has_vision_tower else set()
        if parts & _VISION_TOWERS and "lora_A" not in parts and tensor.any():
            changes_tower = True
        return bool(parts & (_VISION_TOWERS | _AUDIO_TOWERS))

    modules = read_adapter(folder, changes_no_text)
    if not modules:
        raise UnsupportedError("the adapter has no tensors for the model's layers")
    _check_range(modules, model)
    embedding, head = (_take(modules, name) for name in (model.config.names.embedding, model.config.names.head))
    pairs = _by_layer_name(modules, model)
    tables = changes_to_tables(embedding, head, model, base)

    parts = []
    own_row_elements = 0
    for rank in range(model.ranks.size):
        changes = [*_updates(pairs, model, replace(model.ranks, rank=rank)), *tables.segments_of(rank, model)]
        parts.append(pack_adapter(changes, model.kernels.lora_dtype))
        own_rows = sum(each.values.numel() for each in changes if isinstance(each, Replacement))
        own_row_elements = max(own_row_elements, own_rows)
    size = max(map(len, parts))
    parts = [functional.pad(part, (0, size - len(part))) for part in parts]
    text = read_text(folder, tables.vocab_size, is_resized=tables.vocab_size != model.config.vocab_size)
    adapter = Adapter(_digest(pairs, tables, text), size, tables.vocab_size, any(tables.head), changes_tower)
    return PackedAdapter(adapter, parts, own_row_elements, text)


def _check_range(modules: dict[str, SavedModule], model: Decoder) -> None:
    for module, saved in modules.items():
        for matrix in (*(saved.pair or ()), saved.original, saved.copy, saved.tokens and saved.tokens.values):
            if isinstance(matrix, Tensor) and not matrix.to(model.kernels.lora_dtype).isfinite().all():
                raise UnsupportedError(f"{module} has values that overflow 16 bits, once they are scaled")


def _take(modules: dict[str, SavedModule], name: str) -> SavedModule:
    """Remove and return the module of this name, whatever its prefix."""
    module = next((module for module in modules if module.rpartition(".")[2] == name), None)
    return modules.pop(module) if module else SavedModule()


def _by_layer_name(modules: dict[str, SavedModule], model: Decoder) -> dict[str, Pair]:
    """Take the prefix off each name, since it depends on the class that was trained, and check each pair's shape."""
    shapes = {
        _without_prefix(prefix + name, model): (width, layout.modules.inputs)
        for prefix, layout in model.shard.layouts
        for name, width in zip(layout.modules.names, layout.modules.widths, strict=True)
    }
    matched = {}
    for module, saved in modules.items():
        name, pair = _without_prefix(module, model), saved.pair
        if pair is None or saved.tokens or saved.original is not None or saved.copy is not None:
            raise UnsupportedError(
                f"{module} is saved whole, as only the embedding and the head may be. {MERGE_INSTEAD}"
            )
        if name not in shapes or name in matched:
            raise UnsupportedError(
                f"{module} matches no layer that an adapter can update. Either the adapter is for another model, "
                f"or it updates an expert or the embedding of positions, which is not supported. {MERGE_INSTEAD}"
            )
        if (shape := (len(pair.b), pair.a.shape[1])) != shapes[name]:
            raise UnsupportedError(
                f"{module} updates a matrix of {list(shape)}, but the model's is {list(shapes[name])}: "
                "the adapter is for another model"
            )
        matched[name] = pair
    return matched


def _digest(pairs: dict[str, Pair], tables: Tables, text: Text | None) -> str:
    """Hash what decides the answer. It is part of a fingerprint, so it must not change between releases."""
    matrices: dict[str, Pair | Replacement | None] = {
        **pairs,
        "embedding rows": tables.embedding.rows,
        "embedding pair": tables.embedding.pair,
        "head rows": tables.head.rows,
        "head pair": tables.head.pair,
    }
    facts: dict[str, object] = {name: list(map(_hashed, each)) for name, each in matrices.items() if each}
    if text:
        facts["text digest"] = text.digest
    return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())


def _hashed(tensor: Tensor) -> list[object]:
    digest = xxhash.xxh3_128()
    for part in tensor.split(ROWS_AT_ONCE):
        digest.update(part.float().contiguous().numpy().data)
    return [tensor.shape, digest.hexdigest()]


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
