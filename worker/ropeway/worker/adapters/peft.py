"""Reads an adapter's tensors as PEFT saves them, and refuses by name whatever would give other logits than PEFT's."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.lora import MAX_RANK, Replacement
from ropeway.worker import host
from ropeway.worker.adapters.peft_config import MERGE_INSTEAD, PeftConfig
from ropeway.worker.loading.checkpoint_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ropeway.worker.loading.weights import FLOATS

# What a tensor is to its module, by the end of its name.
_ROLES = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_embedding_A": "embedding A",
    "lora_embedding_B": "embedding B",
    "token_adapter.trainable_tokens_delta": "tokens",
    "token_adapter.base_layer.weight": "original",
    "base_layer.weight": "original",
    "original_module.weight": "original",
    "modules_to_save.weight": "copy",
    "weight": "weight",  # It is the copy if there is one, and otherwise the original.
}
_TENSOR_NAME = re.compile(rf"(?:base_model\.model\.)?(.+?)\.({'|'.join(map(re.escape, _ROLES))})")
_READING_COPIES = 4  # The file's bytes, its tensors, their float32 copies and the packed result exist at once.


class Pair(NamedTuple):
    """The module's matrix grows by `b @ a`. An embedding's outputs are its tokens, as the head's are."""

    a: Tensor  # float32 [rank, inputs]
    b: Tensor  # float32 [outputs, rank], with the scaling in it


@dataclass(frozen=True)
class SavedModule:
    pair: Pair | None = None
    original: Tensor | None = None  # The base model's matrix as the training had it, which may have been resized.
    copy: Tensor | None = None  # A matrix that was trained whole, and takes the original's place.
    tokens: Replacement | None = None  # Rows that were trained one by one. Their numbers are in any order.


def read_adapter(folder: Path, is_ignored: Callable[[str, Tensor], bool]) -> dict[str, SavedModule]:
    """Return each module by its name in transformers' model."""
    config = PeftConfig(folder)
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in _read_tensors(folder / ADAPTER_WEIGHTS).items():
        if is_ignored(name, tensor):
            continue
        match = _TENSOR_NAME.fullmatch(name)
        if not match or tensor.ndim != 2:
            raise UnsupportedError(
                f"the tensor {name} is not a LoRA matrix, the embedding or the head, and so is not supported. "
                + MERGE_INSTEAD
            )
        if tensor.dtype not in FLOATS or not tensor.isfinite().all():
            raise UnsupportedError(f"the tensor {name} must hold finite floats of 16 or 32 bits")
        modules.setdefault(match[1], {})[_ROLES[match[2]]] = tensor
    return {module: _saved_module(config, module, tensors) for module, tensors in modules.items()}


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """The file is not mapped, because the worker would crash if it were overwritten meanwhile."""
    try:
        if _READING_COPIES * (size := path.stat().st_size) > host.free_memory():
            raise UnsupportedError(f"{path} has {size >> 20} MiB, and too little of the host's memory is free")
        return load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        is_pickled = not path.exists() and path.with_suffix(".bin").exists()
        advice = ". A .bin file is not read: load it with PEFT, and save it again" if is_pickled else ""
        raise UnsupportedError(f"cannot read {path}: {error}{advice}") from None


def _saved_module(config: PeftConfig, module: str, tensors: dict[str, Tensor]) -> SavedModule:
    if "weight" in tensors:
        tensors["copy" if "copy" in tensors or config.copies(module) else "original"] = tensors["weight"]
    pair = _pair(config, module, tensors.get("A"), tensors.get("B"))
    if transposed := _pair(config, module, tensors.get("embedding A"), tensors.get("embedding B")):
        pair = Pair(transposed.b.T, transposed.a.T)
    tokens = None
    if "tokens" in tensors:
        tokens = Replacement(torch.tensor(config.trained_tokens(module), dtype=torch.int64), tensors["tokens"])
        if not len(tokens.values) == len(tokens.numbers) == len(tokens.numbers.unique()):
            raise UnsupportedError(
                f"{module} has {len(tokens.values)} trained rows, "
                f"but {ADAPTER_CONFIG} does not list as many distinct trainable_token_indices"
            )
    return SavedModule(pair, tensors.get("original"), tensors.get("copy"), tokens)


def _pair(config: PeftConfig, module: str, a: Tensor | None, b: Tensor | None) -> Pair | None:
    if a is None and b is None:
        return None
    if a is None or b is None:
        raise UnsupportedError(f"{module} has only one of lora_A and lora_B")
    rank = config.rank(module)
    if not len(a) == b.shape[1] == rank:
        raise UnsupportedError(
            f"{module} has lora_A of {list(a.shape)} and lora_B of {list(b.shape)}, "
            f"but {ADAPTER_CONFIG} gives it the rank {rank}"
        )
    if not 1 <= rank <= MAX_RANK:
        raise UnsupportedError(f"{module} has the rank {rank}, which is not from 1 to {MAX_RANK}")
    return Pair(a.to(torch.float32), b.to(torch.float32) * config.scaling(module))
