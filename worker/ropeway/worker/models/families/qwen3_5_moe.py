"""Qwen3.5 with experts in every layer, and a shared one that has a gate."""

from dataclasses import replace

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.experts import USUAL_LAYOUTS, read_experts
from ropeway.worker.models.families import qwen3_5
from ropeway.worker.models.values import Settings, size

ARCHITECTURE = "Qwen3_5MoeForCausalLM"
DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
}
NAMES = replace(
    qwen3_5.NAMES,
    experts=USUAL_LAYOUTS,
    up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    down="mlp.shared_expert.down_proj",
    shared_gate="mlp.shared_expert_gate",
)


def read(settings: Settings) -> ModelConfig:
    config = qwen3_5.read({**settings, "intermediate_size": size(settings, "shared_expert_intermediate_size", 512)})
    experts = read_experts(settings, "moe_intermediate_size", range(config.layers), shared=True)
    return replace(config, names=NAMES, experts=experts)
