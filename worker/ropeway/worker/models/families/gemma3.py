"""Gemma 3: norms after each block too, a GELU gate, and windowed layers with a rope of their own."""

import math
from dataclasses import replace

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import llama, qwen3
from ropeway.worker.models.values import Settings, number, require, size, table
from ropeway.worker.models.windows import FULL, SLIDING, in_turns, with_ropes, with_window, without_rope

ARCHITECTURE = "Gemma3ForCausalLM"
DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
NAMES = replace(
    qwen3.NAMES,
    other_prefixes=("language_model.model.", "model.language_model."),
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)


def read(settings: Settings) -> ModelConfig:
    require(
        settings,
        hidden_activation=["gelu_pytorch_tanh"],
        final_logit_softcapping=[],
        attn_logit_softcapping=[],
        use_bidirectional_attention=[False],
    )
    config = llama.read(without_rope(settings) | {"hidden_act": "silu"})
    kinds = settings.get("layer_types", in_turns(config.layers, size(settings, "sliding_window_pattern", 6)))
    ropes = table(settings, "rope_parameters")
    full = {"rope_theta": settings.get("rope_theta", 1e6)} | table(ropes, FULL) | table(settings, "rope_scaling")
    local = {"rope_theta": settings.get("rope_local_base_freq", 1e4)} | table(ropes, SLIDING)
    return replace(
        with_ropes(with_window(config, {**settings, "layer_types": kinds}), kinds, full, local),
        names=NAMES,
        mlp_bias=False,
        gate_activation="gelu",
        norm_offset=1.0,
        embedding_multiplier=math.sqrt(config.hidden_size),
        attention_multiplier=1 / math.sqrt(number(settings, "query_pre_attn_scalar")),
    )
