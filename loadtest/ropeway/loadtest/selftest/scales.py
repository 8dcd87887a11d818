"""The sizes that the self-test runs at: a GPU's, and a small form that keeps the same code working on a CPU."""

from dataclasses import dataclass
from typing import Any


def _llama(hidden: int, inner: int, layers: int, heads: int, kv_heads: int, vocab: int, tied: bool) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000,
    }


def _families(llama: dict[str, Any], gpt2_vocab: int) -> tuple[dict[str, Any], ...]:
    """A few layers of each, with all that sets it apart. They keep `llama`'s sizes, to share its compiled kernels."""
    base = llama | {"num_hidden_layers": 2, "max_position_embeddings": 1024, "sliding_window": 40}
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256}
    factors = {"rope_type": "longrope", "short_factor": [1] * 48, "long_factor": [4] * 48}
    longrope = {"rope_scaling": factors, "original_max_position_embeddings": 100}
    # Every token takes every expert, since a near tie could go another way in 16 bits. `experts` checks the choice.
    experts = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
    delta_net = {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    # Gemma's random gains are near 2, so its scores need a larger divisor to stay near 1.
    # Gemma 4 leaves that to its trained gains, so here the amplitude of its rope does it.
    damped = {"rope_type": "yarn", "factor": 1, "attention_factor": 0.2}
    gemma4 = {
        "model_type": "gemma4_text",
        "head_dim": 256,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_parameters": {"sliding_attention": damped, "full_attention": damped},
        "num_kv_shared_layers": 2,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": llama["num_attention_heads"] // 4,
        "vocab_size_per_layer_input": llama["vocab_size"],
        "final_logit_softcapping": 30,
        "enable_moe_block": True,
        "top_k_experts": 3,
    }
    growing = yarn | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.1}
    return (
        base | {"model_type": "mistral"},
        base | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1, "rope_scaling": yarn},
        base | {"model_type": "qwen3", "head_dim": 128},
        base | {"model_type": "gpt2", "vocab_size": gpt2_vocab},
        base | {"model_type": "granite", "residual_multiplier": 0.7, "attention_multiplier": 0.1},
        base
        | {"model_type": "gemma3_text", "head_dim": 128, "query_pre_attn_scalar": 2048, "sliding_window_pattern": 2},
        base | {"model_type": "phi3", "head_dim": 128, "partial_rotary_factor": 0.75} | longrope,
        base | {"model_type": "smollm3", "no_rope_layer_interval": 2},
        base | {"model_type": "mixtral"} | experts,
        base | {"model_type": "qwen3_5_moe_text", "head_dim": 128} | experts | delta_net,
        base | gemma4 | experts,
        base | {"model_type": "gpt_oss", "intermediate_size": 256, "swiglu_limit": 1.5} | experts,
        base | {"model_type": "ministral3", "rope_parameters": growing},
        base | {"model_type": "olmo3", "layer_types": ["sliding_attention", "full_attention"]},
        base | {"model_type": "glm4_moe", "head_dim": 128, "routed_scaling_factor": 1.5} | experts,
    )


def _bert(hidden: int, layers: int, heads: int, vocab: int) -> dict[str, Any]:
    return {
        "model_type": "bert",
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": vocab,
        "max_position_embeddings": 512,
    }


# At any scale these have MiniLM's width. The second scores, and the others embed.
ENCODER_FAMILIES = (
    _bert(384, 2, 12, 1001),
    _bert(384, 2, 6, 1001) | {"model_type": "xlm-roberta", "architectures": ["XLMRobertaForSequenceClassification"]},
    _bert(384, 2, 6, 1001) | {"model_type": "modernbert"},
)


def _towers(heads: int, inner: int, patches: int, out: int) -> tuple[dict[str, Any], ...]:
    """Two layers of each family, with heads of 72. `patches` is the count along a side where that is fixed."""
    tower = {"hidden_size": 72 * heads, "intermediate_size": inner, "num_hidden_layers": 2, "depth": 2}
    tower |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), heads)
    siglip = tower | {"patch_size": 14, "image_size": 14 * patches}
    return (
        {"model_type": "idefics3", "vision_config": siglip},
        {"model_type": "gemma3", "vision_config": siglip, "mm_tokens_per_image": (patches // 4) ** 2},
        {"model_type": "qwen3_5", "vision_config": tower | {"out_hidden_size": out}},
        {"model_type": "gemma4", "vision_config": tower | {"head_dim": 72, "standardize": True}},
    )


@dataclass(frozen=True)
class Scale:
    name: str
    large_model: dict[str, Any]
    small_model: dict[str, Any]
    encoder: dict[str, Any]
    towers: tuple[dict[str, Any], ...]  # Each feeds the small model.
    tower_layers: int  # Of the one that is timed.
    context: int  # For attention alone, at both models' head sizes.
    decoding_sequences: int
    requests: int  # For throughput, with this many slots and this mean length in and out.
    slots: int
    mean_length: int
    crowd: int  # Sequences decoding while idle time is measured, and clients under load.
    copy_bytes: int
    odd_vocab: int
    delta_net_heads: tuple[int, int]  # Of keys and of values.
    mxfp4_experts: tuple[int, int]  # Their number and width.
    iterations: int  # In each timed stretch of the engine.
    calls: int  # In each timed round of a kernel.

    @property
    def families(self) -> tuple[dict[str, Any], ...]:
        return _families(self.small_model, self.odd_vocab)


FULL = Scale(
    name="full",
    large_model=_llama(4096, 14_336, 32, 32, 8, 128_256, tied=False),  # Llama-3.1-8B
    small_model=_llama(2048, 8192, 16, 32, 8, 128_256, tied=True),  # Llama-3.2-1B
    encoder=_bert(768, 12, 12, 30_522),  # BERT-base
    towers=_towers(16, 4304, 64, 2048),  # Gemma 3's sizes
    tower_layers=27,
    context=4096,
    decoding_sequences=64,
    requests=1000,
    slots=512,
    mean_length=200,
    crowd=256,
    copy_bytes=1 << 30,
    odd_vocab=50_257,  # GPT-2's
    delta_net_heads=(16, 48),  # Qwen3.5-27B's
    mxfp4_experts=(32, 2880),  # gpt-oss-20b's
    iterations=100,
    calls=10,
)
SMALL = Scale(
    name="small",
    large_model=_llama(512, 768, 2, 4, 1, 5000, tied=False) | {"max_position_embeddings": 2048},
    small_model=_llama(256, 512, 2, 4, 2, 5000, tied=True) | {"max_position_embeddings": 2048},
    encoder=_bert(128, 2, 4, 1001),
    towers=_towers(1, 112, 8, 256),
    tower_layers=2,
    context=512,
    decoding_sequences=8,
    requests=24,
    slots=16,
    mean_length=24,
    crowd=8,
    copy_bytes=1 << 26,
    odd_vocab=1001,
    delta_net_heads=(1, 2),
    mxfp4_experts=(6, 96),
    iterations=20,
    calls=1,
)

# At full scale on one H100: by figure, ("at_least" or "at_most", the bound).
TARGETS = {
    "decode attention, large model": ("at_least", 80.0),
    "prefill attention, large model": ("at_least", 0.8),
    "one stream, large model": ("at_most", 7.0),
    "throughput, large model": ("at_least", 12_500.0),
    "one stream, small model": ("at_least", 650.0),
    "idle between decodes, large model": ("at_most", 3.0),
    "cost of --exact in throughput": ("at_most", 10.0),
    "start to ready, small model": ("at_most", 15.0),
    "the kernel check, large model": ("at_most", 5.0),
    "host time for 256 decodes": ("at_most", 1.0),
    "speed with lookup on noise, large model": ("at_least", 0.97),
    "gain of int4 in one stream": ("at_least", 1.9),
    "gain of fp8 in throughput": ("at_least", 1.3),
}
