"""Reads config.json, and refuses by name whatever the forward pass would get wrong."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.loading.json_file import read_json
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import (
    gemma3,
    gpt2,
    granite,
    granitemoe,
    granitemoehybrid,
    granitemoeshared,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from ropeway.worker.models.quantization import read_quantization
from ropeway.worker.models.values import Settings, require, table


class Family(Protocol):
    ARCHITECTURE: str
    DEFAULTS: dict[str, Any]  # For keys that are left out, as transformers has them. A null is not left out.

    def read(self, settings: Settings) -> ModelConfig: ...


FAMILIES: dict[str, Family] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gpt2": gpt2,
    "granite": granite,
    "granitemoe": granitemoe,
    "granitemoeshared": granitemoeshared,
    "granitemoehybrid": granitemoehybrid,
    "mixtral": mixtral,
    "qwen3_moe": qwen3_moe,
    "gemma3_text": gemma3,
    "phi3": phi3,
    "smollm3": smollm3,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": qwen3_5_moe,
}
# Each has a vision tower, and in `text_config` a model of the family whose name ends in _text.
WITH_VISION = ("gemma3", "qwen3_5", "qwen3_5_moe")


def read_config(folder: Path) -> ModelConfig:
    return parse_config(read_json(folder / "config.json"))


def parse_config(given: Settings) -> ModelConfig:
    if "model_type" not in given:
        raise UnsupportedError("config.json has no model_type")
    require(given, model_type=[*FAMILIES, *WITH_VISION])
    if given["model_type"] in WITH_VISION:
        return replace(parse_config(_text_model(given)), has_vision_tower=True)
    family = FAMILIES[given["model_type"]]
    settings = {key: value for key, value in {**family.DEFAULTS, **given}.items() if value is not None}
    require(settings, architectures=[[family.ARCHITECTURE]], is_causal=[True])
    return replace(family.read(settings), quantization=read_quantization(settings))


def _text_model(given: Settings) -> Settings:
    outer = {key: value for key, value in given.items() if value is not None}
    model_type = f"{outer['model_type']}_text"
    require(outer, architectures=[[FAMILIES[model_type].ARCHITECTURE.replace("CausalLM", "ConditionalGeneration")]])
    shared = {key: outer[key] for key in ("tie_word_embeddings", "quantization_config") if key in outer}
    return table(outer, "text_config") | shared | {"model_type": model_type, "architectures": None}
