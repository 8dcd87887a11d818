"""gpt-oss: a window in every other layer, attention sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from ropeway.worker.models.architecture import ExpertNames, ModelConfig
from ropeway.worker.models.experts import read_experts
from ropeway.worker.models.families import llama
from ropeway.worker.models.values import Settings, number
from ropeway.worker.models.windows import in_turns, with_window

ARCHITECTURE = "GptOssForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
}
_LAYOUT = ExpertNames(
    "mlp.router", ("mlp.experts.gate_up_proj",), "mlp.experts.down_proj", transposed=True, interleaved=True
)
NAMES = replace(llama.NAMES, experts=(_LAYOUT,), sinks="self_attn.sinks")


def read(settings: Settings) -> ModelConfig:
    config = llama.read(settings, default_theta=150_000)
    experts = read_experts(settings, "intermediate_size", range(config.layers))
    return replace(
        with_window(config, {"layer_types": in_turns(config.layers, 2), **settings}),
        names=NAMES,
        experts=replace(experts, bias=True),
        swiglu_clamp=(number(settings, "swiglu_limit"), number(settings, "swiglu_alpha")),
    )
