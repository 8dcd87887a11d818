"""Qwen3: Qwen2 with a norm of each query and key head in place of the biases."""

from dataclasses import replace

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import llama, qwen2
from ropeway.worker.models.values import Settings

ARCHITECTURE = "Qwen3ForCausalLM"
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}
NAMES = replace(llama.NAMES, qk_norms=("self_attn.q_norm", "self_attn.k_norm"))


def read(settings: Settings) -> ModelConfig:
    return replace(qwen2.read_any_qwen(settings), names=NAMES)
