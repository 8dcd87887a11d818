"""Idefics3 and SmolVLM: a decoder of another family, usually Llama, whose tensors lie beside a vision tower's."""

from dataclasses import replace

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.values import Settings, require, table

MODEL_TYPES = ("idefics3", "smolvlm")
_TEXT_TYPES = ["llama", "mistral", "qwen2", "qwen3"]


def text_type(given: Settings) -> str:
    """Return the family of the decoder."""
    text = table(given, "text_config")
    require(text, model_type=_TEXT_TYPES)
    return str(text.get("model_type", "llama"))


def with_names(config: ModelConfig) -> ModelConfig:
    return replace(config, names=replace(config.names, prefix="model.text_model.", other_prefixes=("text_model.",)))
