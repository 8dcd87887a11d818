"""ModernBERT: rotary positions, a gated MLP, a norm before each block, and local attention in most layers."""

from ropeway.worker.models.encoder_architecture import Classifier, EncoderConfig, EncoderNames, activation
from ropeway.worker.models.families import bert
from ropeway.worker.models.rope import Rope
from ropeway.worker.models.values import MAX_LAYERS, Settings, flag, listed, number, refuse, require, size, table

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
NAMES = EncoderNames(
    prefix="model.",
    embedding="embeddings.tok_embeddings",
    embedding_norm="embeddings.norm",
    layers="layers",
    attention_norm="attn_norm",
    qkv=("attn.Wqkv",),
    attention_out="attn.Wo",
    mlp_norm="mlp_norm",
    up="mlp.Wi",
    down="mlp.Wo",
    final_norm="final_norm",
)


def read(settings: Settings) -> EncoderConfig:
    require(settings, classifier_pooling=["cls", "mean"], is_causal=[False], causal_mask=[False])
    layers = size(settings, "num_hidden_layers", maximum=MAX_LAYERS)
    positions = size(settings, "max_position_embeddings", 8192)
    return EncoderConfig(
        vocab_size=size(settings, "vocab_size"),
        hidden_size=size(settings, "hidden_size"),
        intermediate_size=size(settings, "intermediate_size"),
        layers=layers,
        heads=_heads(settings),
        positions=positions,
        norm_eps=number(settings, "norm_eps", 1e-5),
        activation=activation(settings, "hidden_activation"),
        names=NAMES,
        classifier=Classifier(
            dense="head.dense",
            out="classifier",
            activation=activation(settings, "classifier_activation"),
            pooling="mean" if settings.get("classifier_pooling") == "mean" else "first",
            dense_bias=flag(settings, "classifier_bias"),
            norm="head.norm",
        ),
        gated=True,
        attention_bias=flag(settings, "attention_bias"),
        mlp_bias=flag(settings, "mlp_bias"),
        norm_bias=flag(settings, "norm_bias"),
        rope=_rope(settings, _GLOBAL, number(settings, "global_rope_theta", 160_000), positions),
        local_layers=_local_layers(settings, layers),
        reach=size(settings, "local_attention", 128, minimum=2) // 2,
        local_rope=_rope(settings, _LOCAL, number(settings, "local_rope_theta", 10_000), positions),
    )


def _heads(settings: Settings) -> int:
    count = bert.heads(settings)
    if size(settings, "hidden_size") // count % 2:
        refuse("num_attention_heads", count, "one that gives heads of an even size, since channels rotate in pairs")
    return count


def _local_layers(settings: Settings, layers: int) -> tuple[int, ...]:
    period = size(settings, "global_attn_every_n_layers", 3)
    kinds = listed(settings, "layer_types") or [_LOCAL if layer % period else _GLOBAL for layer in range(layers)]
    if len(kinds) != layers or any(kind not in (_GLOBAL, _LOCAL) for kind in kinds):
        refuse("layer_types", kinds, f"{_GLOBAL} or {_LOCAL} for each of {layers} layers")
    return tuple(layer for layer, kind in enumerate(kinds) if kind == _LOCAL)


def _rope(settings: Settings, kind: str, default_theta: float, positions: int) -> Rope:
    parameters = table(table(settings, "rope_parameters"), kind) | table(settings, "rope_scaling")
    require(parameters, rope_type=["default", "linear", "llama3", "yarn"], type=["default", "linear", "yarn"])
    return Rope.from_config({"rope_parameters": parameters}, positions, default_theta)
