"""GLM-4.5: dense first layers, then experts that are chosen by sigmoid scores, beside a shared one."""

from dataclasses import replace

from ropeway.worker.models.architecture import Experts, LayerShape, ModelConfig
from ropeway.worker.models.experts import USUAL_LAYOUTS, read_experts
from ropeway.worker.models.families import llama, qwen3
from ropeway.worker.models.values import Settings, flag, number, refuse, size

ARCHITECTURE = "Glm4MoeForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_SHARED = "mlp.shared_experts."
NAMES = replace(
    llama.NAMES,
    experts=USUAL_LAYOUTS,
    shared_expert=(f"{_SHARED}gate_proj", f"{_SHARED}up_proj", f"{_SHARED}down_proj"),
    choice_bias="mlp.gate.e_score_correction_bias",
)


def read(settings: Settings) -> ModelConfig:
    config = llama.read(settings, partial_rotary=True)
    experts = _experts(settings, config.layers)
    shared_size = experts.intermediate_size * size(settings, "n_shared_experts", 1, minimum=0)
    sizes = (shared_size if index in experts.layers else config.intermediate_size for index in range(config.layers))
    return replace(
        config,
        names=replace(NAMES, qk_norms=qwen3.NAMES.qk_norms if flag(settings, "use_qk_norm") else None),
        layer_shapes=tuple(LayerShape(config.kv_heads, config.head_dim, each) for each in sizes),
        experts=replace(experts, shared=shared_size > 0),
        attention_out_bias=False,
        mlp_bias=False,
    )


def _experts(settings: Settings, layers: int) -> Experts:
    routed = range(size(settings, "first_k_dense_replace", 1, minimum=0), layers)
    experts = read_experts(settings, "moe_intermediate_size", routed, renormalize=flag(settings, "norm_topk_prob"))
    groups = size(settings, "n_group", 1)
    if experts.count % groups or experts.count < 2 * groups:
        refuse("n_group", groups, f"a number of equal groups, of 2 or more, among {experts.count} experts")
    fewest = -(-experts.top_k * groups // experts.count)
    top_groups = size(settings, "topk_group", 1, minimum=fewest, maximum=groups)
    return replace(experts, groups=groups, top_groups=top_groups, scale=number(settings, "routed_scaling_factor", 1))
