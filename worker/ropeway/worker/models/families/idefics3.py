"""Idefics3 and SmolVLM: a decoder of another family, usually Llama, whose tensors lie beside a vision tower's."""

from dataclasses import replace

from ropeway.worker.models.architecture import ModelConfig

MODEL_TYPES = ("idefics3", "smolvlm")


def with_names(config: ModelConfig) -> ModelConfig:
    return replace(config, names=replace(config.names, prefix="model.text_model.", other_prefixes=("text_model.",)))
