"""The text model of Gemma 4 12B, which has neither experts nor embeddings for each layer."""

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import gemma4
from ropeway.worker.models.values import Settings

ARCHITECTURE = "Gemma4UnifiedForCausalLM"
DEFAULTS = gemma4.DEFAULTS | {"max_position_embeddings": 262_144, "sliding_window": 1024}


def read(settings: Settings) -> ModelConfig:
    return gemma4.read({**settings, "hidden_size_per_layer_input": 0, "enable_moe_block": False})
