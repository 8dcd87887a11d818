"""BERT: learned positions and token types, and a LayerNorm after each block."""

from ropeway.worker.models.encoder_architecture import Classifier, EncoderConfig, EncoderNames, activation
from ropeway.worker.models.values import MAX_LAYERS, Settings, number, refuse, require, size

NAMES = EncoderNames(
    prefix="bert.",
    embedding="embeddings.word_embeddings",
    position_embedding="embeddings.position_embeddings",
    type_embedding="embeddings.token_type_embeddings",
    embedding_norm="embeddings.LayerNorm",
    layers="encoder.layer",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    mlp_norm="output.LayerNorm",
)


def read(settings: Settings) -> EncoderConfig:
    require(settings, position_embedding_type=["absolute"], is_decoder=[False], add_cross_attention=[False])
    types = size(settings, "type_vocab_size", 2)
    return EncoderConfig(
        vocab_size=size(settings, "vocab_size"),
        hidden_size=size(settings, "hidden_size"),
        intermediate_size=size(settings, "intermediate_size"),
        layers=size(settings, "num_hidden_layers", maximum=MAX_LAYERS),
        heads=heads(settings),
        positions=size(settings, "max_position_embeddings", 512),
        norm_eps=number(settings, "layer_norm_eps", 1e-12),
        activation=activation(settings, "hidden_act"),
        names=NAMES,
        classifier=Classifier(dense="bert.pooler.dense", out="classifier"),
        stored_types=types,
        token_types=types,
    )


def heads(settings: Settings) -> int:
    count, hidden_size = size(settings, "num_attention_heads"), size(settings, "hidden_size")
    if hidden_size % count:
        refuse("num_attention_heads", count, f"a divisor of a hidden_size of {hidden_size}")
    return count
