"""Settings for a tiny model of each family."""

WINDOW = {"sliding_window": 21}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True}
SLIDING_FIRST = {"layer_types": ["sliding_attention", "full_attention"]}
# None is a power of two, which would hide a rounding.
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.263,
    "attention_multiplier": 0.11,
    "logits_scaling": 1.3,
}
DENSE = {"layer_types": ["full_attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 72}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 32,
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.1] * 6, "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 9.0]}
PHI = {"pad_token_id": 0, "partial_rotary_factor": 0.75}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
GEMMA4 = WINDOW | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 3.0, "pad_token_id": 0}
GEMMA4_SMALL = {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 258, "use_double_wide_mlp": True}
SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": SLIDING_FIRST["layer_types"] * 2, "num_kv_shared_layers": 2}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GLM = {"head_dim": 16, "n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
# Each with all that sets its family apart.
TYPICAL = {
    "mistral": WINDOW,
    "qwen2": QWEN_WINDOW | {"max_window_layers": 1},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "gpt2": {},
    "granite": MULTIPLIERS,
    "granitemoehybrid": MULTIPLIERS | DENSE | {"position_embedding_type": "rope", "tie_word_embeddings": True},
    "granitemoe": MULTIPLIERS | EXPERTS,
    "granitemoeshared": MULTIPLIERS | EXPERTS | {"shared_intermediate_size": 72},
    "mixtral": WINDOW | EXPERTS,
    "qwen3_moe": QWEN_EXPERTS | {"mlp_only_layers": [0]},
    "gemma3_text": WINDOW | SLIDING_FIRST | {"head_dim": 32, "query_pre_attn_scalar": 50},
    "phi3": WINDOW | PHI | {"original_max_position_embeddings": 20, "rope_parameters": LONGROPE | {"factor": 2.0}},
    "smollm3": QWEN_WINDOW | {"no_rope_layer_interval": 2, "pad_token_id": 0},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 24},
    "gemma4_text": GEMMA4 | GEMMA4_SMALL | SHARED_KEYS | GEMMA4_EXPERTS,
    "gemma4_unified_text": GEMMA4 | SLIDING_FIRST | KEYS_AS_VALUES,
    "gpt_oss": WINDOW | EXPERTS | {"head_dim": 16, "swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}},
    "ministral3": WINDOW | {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
    "olmo2": {},
    "olmo3": WINDOW | SLIDING_FIRST | {"rope_scaling": YARN},
    "glm4_moe": GLM | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 1.3},
}
# Its windowed layers take so much more memory that the other pool has more blocks.
UNEQUAL_POOLS = TYPICAL["gemma4_text"] | {"head_dim": 96, "global_head_dim": 16}


def stored_weights(shape):
    """Count a simulated model's weights as its checkpoint does, in which keys that double as values are there once."""
    twice = sum(each.kv_heads * each.head_dim for each in shape.layer_shapes if each.keys_are_values)
    return shape.weights - shape.hidden_size * twice
