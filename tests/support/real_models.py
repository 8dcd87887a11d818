"""The sizes of published models, each cut to one layer of each of its kinds, and the formats that they come in."""

FORMATS = ("bf16", "int8", "int4", "int4 in groups of 128", "fp8")
_KEYS = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"


def _model(family, *sizes, **rest):
    common = {"num_hidden_layers": 2, "max_position_embeddings": 8192, "tie_word_embeddings": False}
    return {"model_type": family} | dict(zip(_KEYS, sizes, strict=True)) | common | rest


def _experts(count, top_k, size):
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": size}


def _delta_net(value_heads):
    return {"full_attention_interval": 2, "linear_num_key_heads": 16, "linear_num_value_heads": value_heads}


_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 30}
MODELS = {
    "Llama-3.1-70B": _model("llama", 8192, 28672, 64, 8, 128, 128256),
    "Mixtral-8x7B": _model("mixtral", 4096, 14336, 32, 8, 128, 32000, num_local_experts=8, num_experts_per_tok=2),
    "Qwen3-30B-A3B": _model("qwen3_moe", 2048, 6144, 32, 4, 128, 151936, **_experts(128, 8, 768)),
    "Qwen3-32B": _model("qwen3", 5120, 25600, 64, 8, 128, 151936),
    "Qwen3.5-27B": _model("qwen3_5_text", 5120, 17408, 24, 4, 256, 248320, **_delta_net(48)),
    "Qwen3.5-35B-A3B": _model("qwen3_5_moe_text", 2048, 512, 16, 2, 256, 248320, **_delta_net(32))
    | _experts(256, 8, 512)
    | {"shared_expert_intermediate_size": 512},
    "gemma-3-1b": _model("gemma3_text", 1152, 6912, 4, 1, 256, 262144, sliding_window=512, sliding_window_pattern=2),
    "gemma-3-27b": _model(
        "gemma3_text", 5376, 21504, 32, 16, 128, 262208, sliding_window=1024, sliding_window_pattern=2
    ),
    "gemma-4-26B-A4B": _model("gemma4_text", 2816, 2112, 16, 8, 256, 262144, **_GEMMA4, sliding_window=1024)
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gemma-4-E2B": _model("gemma4_text", 1536, 6144, 8, 1, 256, 262144, **_GEMMA4, use_double_wide_mlp=True)
    | {"num_hidden_layers": 4, "layer_types": _GEMMA4["layer_types"] * 2, "num_kv_shared_layers": 2},
    "gpt-oss-20b": _model("gpt_oss", 2880, 2880, 64, 8, 64, 201088, num_local_experts=32),
    "phi-4": _model("phi3", 5120, 17920, 40, 10, 128, 100352),
}
