"""Granite 3 with experts in every layer."""

from dataclasses import replace

from ropeway.worker.models.architecture import ExpertNames, ModelConfig
from ropeway.worker.models.experts import read_experts
from ropeway.worker.models.families import granite, llama
from ropeway.worker.models.values import Settings

ARCHITECTURE = "GraniteMoeForCausalLM"
DEFAULTS = granite.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
_BLOCK = "block_sparse_moe."
NAMES = replace(
    llama.NAMES,
    up=("shared_mlp.input_linear",),
    down="shared_mlp.output_linear",
    experts=(
        ExpertNames(f"{_BLOCK}router.layer", (f"{_BLOCK}input_linear.weight",), f"{_BLOCK}output_linear.weight"),
        ExpertNames(f"{_BLOCK}router", (f"{_BLOCK}experts.gate_up_proj",), f"{_BLOCK}experts.down_proj"),
    ),
)


def read(settings: Settings, shared_size: int = 0) -> ModelConfig:
    config = granite.read(settings)
    experts = read_experts(settings, "intermediate_size", range(config.layers), shared=shared_size > 0)
    size = shared_size or config.intermediate_size
    return replace(config, names=NAMES, experts=experts, intermediate_size=size, mlp_bias=False)
