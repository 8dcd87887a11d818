"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import llama
from ropeway.worker.models.values import Settings, require
from ropeway.worker.models.windows import with_window

ARCHITECTURE = "MistralForCausalLM"
DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
NAMES = replace(llama.NAMES, other_prefixes=("language_model.model.", "model.language_model."))


def read(settings: Settings, *, default_theta: float = 10_000) -> ModelConfig:
    require(settings, attention_bias=[False], mlp_bias=[False])
    return replace(with_window(llama.read(settings, default_theta=default_theta), settings), names=NAMES)
