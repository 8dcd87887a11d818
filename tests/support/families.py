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
}
