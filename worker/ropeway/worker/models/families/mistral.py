"""Mistral: Llama with a sliding window."""

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import llama
from ropeway.worker.models.values import Settings, require
from ropeway.worker.models.windows import with_window

ARCHITECTURE = "MistralForCausalLM"
DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}


def read(settings: Settings, *, default_theta: float = 10_000) -> ModelConfig:
    require(settings, attention_bias=[False], mlp_bias=[False])
    return with_window(llama.read(settings, default_theta=default_theta), settings)
