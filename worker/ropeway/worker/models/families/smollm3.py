"""SmolLM3: Llama with no rotation in some layers, which may have a window instead."""

from dataclasses import replace

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import llama
from ropeway.worker.models.values import Settings, flag, listed, refuse, size
from ropeway.worker.models.windows import FULL, SLIDING, with_window

ARCHITECTURE = "SmolLM3ForCausalLM"
DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 4, "tie_word_embeddings": True}


def read(settings: Settings) -> ModelConfig:
    config = llama.read(settings, default_theta=2e6)
    period = size(settings, "no_rope_layer_interval", 4)
    # Despite the key's name, a 1 marks a layer that does rotate.
    rotates = listed(settings, "no_rope_layers") or [(index + 1) % period for index in range(config.layers)]
    if len(rotates) < config.layers:
        refuse("no_rope_layers", rotates, f"0 or 1 for each of {config.layers} layers")
    unrotated = tuple(index for index in range(config.layers) if not rotates[index])
    windowed = flag(settings, "use_sliding_window") and "sliding_window" in settings
    kinds = [SLIDING if windowed and index in unrotated else FULL for index in range(config.layers)]
    return replace(
        with_window(config, {"layer_types": kinds, **settings}, enabled=windowed), other_rope_layers=unrotated
    )
