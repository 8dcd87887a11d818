"""Phi-3 and Phi-4: Llama with its matrices stored stacked, and often with LongRoPE or a partial rotation."""

from dataclasses import replace

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import llama
from ropeway.worker.models.values import Settings, require, table
from ropeway.worker.models.windows import with_window

ARCHITECTURE = "Phi3ForCausalLM"
DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
NAMES = replace(llama.NAMES, qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))


def read(settings: Settings) -> ModelConfig:
    require(settings, attention_bias=[False], mlp_bias=[False])
    scaling = table(settings, "rope_scaling")
    if scaling.get("type") in ("su", "yarn"):  # The first checkpoints' names for it.
        settings = {**settings, "rope_scaling": scaling | {"rope_type": "longrope"}}
    return replace(with_window(llama.read(settings, partial_rotary=True), settings), names=NAMES)
