"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace

from ropeway.worker.models.architecture import ExpertNames, ModelConfig
from ropeway.worker.models.experts import USUAL_LAYOUTS, read_experts
from ropeway.worker.models.families import llama, mistral
from ropeway.worker.models.values import Settings

ARCHITECTURE = "MixtralForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_EXPERT = "block_sparse_moe.experts.{}."
_LAYOUT = ExpertNames("block_sparse_moe.gate", (f"{_EXPERT}w1", f"{_EXPERT}w3"), f"{_EXPERT}w2")
NAMES = replace(llama.NAMES, experts=(_LAYOUT, *USUAL_LAYOUTS))


def read(settings: Settings) -> ModelConfig:
    config = mistral.read(settings, default_theta=1e6)
    return replace(config, names=NAMES, experts=read_experts(settings, "intermediate_size", range(config.layers)))
