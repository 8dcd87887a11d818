"""Reads an adapter as PEFT saves it, and refuses by name whatever would give other logits than PEFT's."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.lora import MAX_RANK
from ropeway.worker import host
from ropeway.worker.loading.checkpoint_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ropeway.worker.loading.json_file import read_json
from ropeway.worker.loading.weights import FLOATS

_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_READING_COPIES = 4  # The file's bytes, its tensors, their float32 copies and the packed result exist at once.
# These are honoured, or change nothing once the tensors exist. Any other setting must be off, so that a variant of LoRA
# that is newer than this list is refused too.
_HARMLESS = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "megatron_config", "megatron_core", "runtime_config", "qalora_group_size"),
    *("ensure_weight_tying", "eva_config", "loftq_config", "corda_config"),
}
# With the other initialisations, PEFT changes the base model's weights as it loads the adapter.
_ALLOWED = {"peft_type": ("lora",), "bias": ("none",), "init_lora_weights": ("true", "gaussian", "eva", "orthogonal")}
_COMMON_NAMES = {"use_dora": " (DoRA)", "target_parameters": " (LoRA on experts)"}


class Pair(NamedTuple):
    """The module's result grows by `x @ a.T @ b.T`."""

    a: Tensor  # float32 [rank, inputs]
    b: Tensor  # float32 [outputs, rank], with the scaling in it


def read_adapter(folder: Path) -> dict[str, Pair]:
    """Return the pair of each module, by its name in transformers' model."""
    config = read_json(folder / ADAPTER_CONFIG)
    _check_settings(config)
    halves: dict[str, dict[str, Tensor]] = {}
    for name, tensor in _read_tensors(folder / ADAPTER_WEIGHTS).items():
        match = _TENSOR_NAME.fullmatch(name)
        if not match or tensor.ndim != 2:
            raise UnsupportedError(f"the tensor {name} is not the lora_A or lora_B matrix of a linear layer")
        if tensor.dtype not in FLOATS or not tensor.isfinite().all():
            raise UnsupportedError(f"the tensor {name} must hold finite floats of 16 or 32 bits")
        halves.setdefault(match[1], {})[match[2]] = tensor
    return {module: _pair(config, module, tensors) for module, tensors in halves.items()}


def digest_of(pairs: dict[str, Pair]) -> str:
    """Hash what decides the answer. It is part of a fingerprint, so it must not change between releases."""
    hashes = {
        module: [[each.shape, xxhash.xxh3_128_hexdigest(each.numpy().data)] for each in pair]
        for module, pair in pairs.items()
    }
    return xxhash.xxh3_128_hexdigest(json.dumps(hashes, sort_keys=True).encode())


def _check_settings(config: dict[str, Any]) -> None:
    for key, value in sorted(config.items(), key=lambda item: item[0] != "peft_type"):
        if value and key not in _HARMLESS and str(value).lower() not in _ALLOWED.get(key, ()):
            raise UnsupportedError(
                f"{ADAPTER_CONFIG} has {key} {json.dumps(value)[:80]}{_COMMON_NAMES.get(key, '')}, which is not "
                "supported. Merge the adapter into its base with PEFT's merge_and_unload(), and serve that as a model"
            )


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


def _pair(config: dict[str, Any], module: str, tensors: dict[str, Tensor]) -> Pair:
    if len(tensors) < 2:
        raise UnsupportedError(f"{module} has only one of lora_A and lora_B")
    a, b = tensors["A"], tensors["B"]
    rank, alpha = _setting(config, "r", "rank_pattern", module), _setting(config, "lora_alpha", "alpha_pattern", module)
    if not len(a) == b.shape[1] == rank:
        raise UnsupportedError(
            f"{module} has lora_A of {list(a.shape)} and lora_B of {list(b.shape)}, "
            f"but {ADAPTER_CONFIG} gives it the rank {rank}"
        )
    if not 1 <= rank <= MAX_RANK:
        raise UnsupportedError(f"{module} has the rank {rank}, which is not from 1 to {MAX_RANK}")
    scaling = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return Pair(a.to(torch.float32), b.to(torch.float32) * scaling)


def _setting(config: dict[str, Any], key: str, pattern_key: str, module: str) -> float:
    """Return the value of the first pattern that matches the end of the module's name, or else the general one."""
    try:
        patterns = dict(config.get(pattern_key) or {})
        matching = (value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module))
        value = next(matching, config.get(key, 8))  # PEFT's default, for both.
    except (TypeError, ValueError, re.error) as error:
        raise UnsupportedError(f"{ADAPTER_CONFIG}: {pattern_key} must map patterns to numbers: {error}") from None
    if not isinstance(value, int | float):
        raise UnsupportedError(f"{ADAPTER_CONFIG}: the {key} of {module} is {json.dumps(value)}, which is no number")
    return value
