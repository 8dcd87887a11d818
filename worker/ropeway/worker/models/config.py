"""Reads config.json, and refuses by name whatever the forward pass would get wrong."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ropeway.kernels.interface import UnsupportedError
from ropeway.worker.models.rope import Rope
from ropeway.worker.models.values import number, size

# Settings that change the arithmetic, with the values that are implemented. Leaving one out is always fine.
_IMPLEMENTED: dict[str, list[Any]] = {
    "model_type": ["llama"],
    "architectures": [["LlamaForCausalLM"]],
    "hidden_act": ["silu", "swish"],
    "quantization_config": [],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    positions: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool


def read_config(folder: Path) -> ModelConfig:
    raw = {key: value for key, value in read_json(folder / "config.json").items() if value is not None}
    if "model_type" not in raw:
        raise UnsupportedError("config.json has no model_type")
    for key, implemented in _IMPLEMENTED.items():
        if key in raw and raw[key] not in implemented:
            choices = " or ".join(map(json.dumps, implemented)) or "none"
            raise UnsupportedError(f"config.json: {key} is {json.dumps(raw[key])}; supported: {choices}")

    heads, hidden_size = size(raw, "num_attention_heads"), size(raw, "hidden_size")
    kv_heads = size(raw, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise UnsupportedError(f"config.json: num_key_value_heads is {kv_heads}, which does not divide {heads} heads")
    positions = size(raw, "max_position_embeddings", 2048)
    return ModelConfig(
        vocab_size=size(raw, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size(raw, "intermediate_size"),
        layers=size(raw, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=size(raw, "head_dim", hidden_size // heads),
        positions=positions,
        norm_eps=number(raw, "rms_norm_eps", 1e-6),
        rope=Rope.from_config(raw, positions),
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        attention_bias=bool(raw.get("attention_bias")),
        mlp_bias=bool(raw.get("mlp_bias")),
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UnsupportedError(f"cannot read {path}: {error}") from error
