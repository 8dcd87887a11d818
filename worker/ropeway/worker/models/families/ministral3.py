"""Ministral 3 and Devstral 2: Mistral whose queries grow with their position."""

from dataclasses import replace

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import mistral
from ropeway.worker.models.values import Settings, number, table

ARCHITECTURE = "Ministral3ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16_384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    },
}


def read(settings: Settings) -> ModelConfig:
    rope = table(settings, "rope_scaling") or table(settings, "rope_parameters")
    growth = number(rope, "llama_4_scaling_beta") if rope.get("llama_4_scaling_beta") else 0.0
    return replace(mistral.read(settings), query_growth=growth)
