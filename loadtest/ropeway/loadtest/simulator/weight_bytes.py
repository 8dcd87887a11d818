"""Estimates the memory of a model's weights, from its formats and the modules that its checkpoint leaves in floats."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import combinations, product
from statistics import fmean
from typing import NamedTuple

from ropeway.loadtest.simulator.shapes import Shape
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.image_memory import ImageMemory

_BYTES = {  # For a weight, with its share of the scales.
    None: 2,
    "int8": 1,
    "uint8": 1 + 4 / 128,
    "fp8": 1 + 4 / 128,
    "int4": 1 / 2 + 4 / 128,
    "nvfp4": 1 / 2 + 1 / 16,
    "mxfp4": 1 / 2 + 1 / 32,
}
# One matrix stands for each part of a layer, under the names that the families give it.
_PREFIXES = ("model", "model.language_model", "language_model.model")
_ATTENTION, _DELTA_NET = ("self_attn.o_proj",), ("linear_attn.out_proj",)
_MLP = ("mlp.down_proj", "mlp.shared_expert.down_proj", "mlp.shared_experts.down_proj")
_EXPERTS = ("mlp.experts.0.down_proj", "block_sparse_moe.experts.0.w2")
_EXPERTS_BESIDE_MLP = ("experts.0.down_proj", "moe.experts.0.down_proj")  # A pattern for the MLP must not match them.


class WeightBytes(NamedTuple):
    """The mean bytes of a weight."""

    layers: float  # In the matrices that every token uses.
    experts: float
    tables: int  # In the head and the embedding.


def model_bytes(shape: Shape, quantize: str | None) -> int:
    """Return the memory of all the weights."""
    each = weight_bytes(shape, quantize)
    in_layers = shape.layer_weights * each.layers + shape.expert_weights * each.experts
    return int(in_layers) + shape.table_weights * each.tables


def weight_bytes(shape: Shape, quantize: str | None) -> WeightBytes:
    stored, tables = shape.quantization, 1 if quantize else 2
    if stored is None or not stored.exceptions:
        usual = _BYTES[stored.format if stored else quantize]
        return WeightBytes(usual, usual, tables)
    formats = _Formats(stored)

    def mean(parts: Iterable[tuple[int, Sequence[str]]]) -> float:
        return fmean([_BYTES[formats.of(layer, names) or quantize] for layer, names in parts] or [0])

    layers, experts = range(shape.layers), shape.experts
    recurrent = shape.delta_net.layers if shape.delta_net else ()
    dense = [layer for layer in layers if not experts or experts.shared or layer not in experts.layers]
    mlp_share = len(dense) * (2 + shape.gated) * shape.hidden_size * shape.intermediate_size / shape.layer_weights
    mixers = mean((layer, _DELTA_NET if layer in recurrent else _ATTENTION) for layer in layers)
    of_layers = mlp_share * mean((layer, _MLP) for layer in dense) + (1 - mlp_share) * mixers
    names = _EXPERTS_BESIDE_MLP if experts and experts.own_norms else _EXPERTS
    return WeightBytes(of_layers, mean((layer, names) for layer in (experts.layers if experts else ())), tables)


class _Formats:
    """Finds a module among a checkpoint's exceptions, which may list thousands of names, and a few patterns."""

    def __init__(self, stored: Quantization) -> None:
        self._usual = stored.format
        self._exact = dict(stored.exceptions)
        self._patterns = [(name, format) for name, format in stored.exceptions if re.search(r"\*|^re:", name)]

    def of(self, layer: int, modules: Sequence[str]) -> str | None:
        names = [f"{prefix}.layers.{layer}.{module}" for prefix, module in product(_PREFIXES, modules)]
        for name in names:
            words = name.split(".")
            for first, end in combinations(range(len(words) + 1), 2):
                if (run := ".".join(words[first:end])) in self._exact:
                    return self._exact[run]
        matching = (format for pattern, format in self._patterns if any(_matches(name, pattern) for name in names))
        return next(matching, self._usual)


def _matches(name: str, pattern: str) -> bool:
    """compressed-tensors marks its regular expressions. The other tools' patterns have wildcards."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    with suppress(re.error):
        return re.match(pattern.removeprefix("re:"), name) is not None
    return False


def tower_bytes(shape: Shape, settings: WorkerSettings, device_type: str, spare_bytes: float = 0) -> int:
    """Return what each rank holds for images: a tower in 16 bits, and what it sets aside out of `spare_bytes`."""
    if shape.tower is None or settings.language_model_only:
        return 0
    memory = ImageMemory(settings, device_type, itemsize=2 if device_type == "cuda" else 4)
    tower = memory.within_limits(shape.tower, settings.max_context_tokens or shape.positions, spare_bytes)
    return memory.total_bytes(tower)
