"""Llama 2 and 3, and the base of the families that differ from them in a detail."""

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.models.architecture import ModelConfig, TensorNames
from ropeway.worker.models.rope import Rope
from ropeway.worker.models.values import MAX_LAYERS, Settings, flag, number, require, size

ARCHITECTURE = "LlamaForCausalLM"
DEFAULTS = {"max_position_embeddings": 2048}
NAMES = TensorNames(
    prefix="model.",
    embedding="embed_tokens",
    final_norm="norm",
    layers="layers",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
)


def read(settings: Settings, *, default_theta: float = 10_000, partial_rotary: bool = False) -> ModelConfig:
    require(settings, hidden_act=["silu", "swish"])
    heads, hidden_size = size(settings, "num_attention_heads"), size(settings, "hidden_size")
    kv_heads = size(settings, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise UnsupportedError(f"config.json: num_key_value_heads is {kv_heads}, which does not divide {heads} heads")
    positions = size(settings, "max_position_embeddings")
    head_dim = size(settings, "head_dim", hidden_size // heads)
    rope = Rope.from_config(settings, positions, default_theta, partial_rotary)
    rope.check(head_dim)
    return ModelConfig(
        vocab_size=size(settings, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size(settings, "intermediate_size"),
        layers=size(settings, "num_hidden_layers", maximum=MAX_LAYERS),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        positions=positions,
        norm_eps=number(settings, "rms_norm_eps", 1e-6),
        rope=rope,
        tied_embeddings=flag(settings, "tie_word_embeddings"),
        names=NAMES,
        qkv_bias=flag(settings, "attention_bias"),
        attention_out_bias=flag(settings, "attention_bias"),
        mlp_bias=flag(settings, "mlp_bias"),
    )
