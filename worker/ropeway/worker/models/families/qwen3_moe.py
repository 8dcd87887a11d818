"""Qwen3 with experts, which some layers may lack."""

from dataclasses import replace

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.experts import USUAL_LAYOUTS, read_experts
from ropeway.worker.models.families import qwen3
from ropeway.worker.models.values import Settings, flag, listed, size

ARCHITECTURE = "Qwen3MoeForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "moe_intermediate_size": 768,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
}
NAMES = replace(qwen3.NAMES, experts=USUAL_LAYOUTS)


def read(settings: Settings) -> ModelConfig:
    config = qwen3.read({**settings, "max_window_layers": 0})  # A window applies to every layer.
    step, dense = size(settings, "decoder_sparse_step", 1), listed(settings, "mlp_only_layers")
    layers = (index for index in range(step - 1, config.layers, step) if index not in dense)
    experts = read_experts(settings, "moe_intermediate_size", layers, renormalize=flag(settings, "norm_topk_prob"))
    return replace(config, names=NAMES, experts=experts)
