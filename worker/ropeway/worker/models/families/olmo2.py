"""OLMo 2: Llama with its norms after each block, and one norm over all the query heads and one over all key heads."""

from dataclasses import replace

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import llama, qwen3
from ropeway.worker.models.values import Settings

ARCHITECTURE = "Olmo2ForCausalLM"
DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
NAMES = replace(
    qwen3.NAMES,
    attention_norm=None,
    attention_out_norm="post_attention_layernorm",
    mlp_norm=None,
    mlp_out_norm="post_feedforward_layernorm",
)


def read(settings: Settings) -> ModelConfig:
    return replace(llama.read(settings), names=NAMES, norms_span_heads=True, mlp_bias=False)
