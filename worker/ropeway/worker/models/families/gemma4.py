"""Gemma 4: Gemma 3 with wider heads in the layers that see everything, and a factor on each layer's output.

The small models have embeddings for each layer, and last layers that read earlier ones' keys. The large ones make keys
and values with one matrix in the layers that see everything, and may have experts beside each MLP.
"""

import math
from dataclasses import replace

from ropeway.worker.models.architecture import ExpertNames, Experts, LayerEmbeddings, LayerShape, ModelConfig
from ropeway.worker.models.experts import MAX_EXPERTS
from ropeway.worker.models.families import gemma3, llama
from ropeway.worker.models.values import Settings, flag, number, refuse, require, size, table
from ropeway.worker.models.windows import FULL, SLIDING, in_turns, with_ropes, with_window, without_rope

ARCHITECTURE = "Gemma4ForCausalLM"
DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
NAMES = replace(gemma3.NAMES, layer_scale="layer_scalar")
_EXPERT_NAMES = replace(
    NAMES,
    mlp_norm=None,
    expert_scales="router.per_expert_scale",
    experts=(
        ExpertNames("router.proj", ("experts.gate_up_proj",), "experts.down_proj"),
        *(
            ExpertNames("router.proj", (f"{expert}gate_proj", f"{expert}up_proj"), f"{expert}down_proj")
            for expert in ("experts.{}.", "moe.experts.{}.")  # Quantisers store each expert apart, in either place.
        ),
    ),
)
PLACEHOLDER_KEYS = ("image_token_id", "audio_token_id", "video_token_id")


def read(settings: Settings) -> ModelConfig:
    require(settings, hidden_activation=["gelu_pytorch_tanh"], use_bidirectional_attention=["vision"], rope_scaling=[])
    config = llama.read(without_rope(settings) | {"hidden_act": "silu"})
    kinds = settings.get("layer_types", in_turns(config.layers, 6))
    if isinstance(kinds, list):
        kinds = [*kinds[:-1], FULL]  # transformers lets the last layer see everything, whatever the list says.
    config = with_window(config, {**settings, "layer_types": kinds})
    ropes = table(settings, "rope_parameters")
    if not ropes.keys() >= set(kinds):
        refuse("rope_parameters", ropes, "set for each type of layer")
    experts = _experts(settings, config.layers) if flag(settings, "enable_moe_block") else None
    return replace(
        with_ropes(config, kinds, table(ropes, FULL), table(ropes, SLIDING)),
        names=_EXPERT_NAMES if experts else NAMES,
        layer_shapes=_layer_shapes(settings, config, kinds),
        layer_embeddings=_layer_embeddings(settings),
        experts=experts,
        mlp_bias=False,
        gate_activation="gelu",
        value_norm=True,
        embedding_multiplier=math.sqrt(config.hidden_size),
        attention_multiplier=1.0,
        logits_cap=number(settings, "final_logit_softcapping") if "final_logit_softcapping" in settings else None,
    )


def _layer_shapes(settings: Settings, config: ModelConfig, kinds: list[str]) -> tuple[LayerShape, ...]:
    """A layer that keeps no keys reads those of the last layer of its kind that does."""
    storing = config.layers - size(settings, "num_kv_shared_layers", 0, minimum=0, maximum=config.layers - 1)
    sources = {kind: index for index, kind in enumerate(kinds[:storing])}
    if sources.keys() != set(kinds):
        refuse("num_kv_shared_layers", config.layers - storing, "so few that a layer of each type keeps its own keys")
    shared_size = config.intermediate_size * (2 if flag(settings, "use_double_wide_mlp") else 1)
    shapes: list[LayerShape] = []
    for index, (kind, own) in enumerate(zip(kinds, _own_settings(settings, kinds), strict=True)):
        if index >= storing:
            shapes.append(replace(shapes[sources[kind]], intermediate_size=shared_size, key_source=sources[kind]))
            continue
        kv_heads = size(own, "num_key_value_heads", config.kv_heads)
        if config.heads % kv_heads:
            refuse(f"num_key_value_heads of layer {index}", kv_heads, f"a divisor of {config.heads} heads")
        shape = LayerShape(kv_heads, size(own, "head_dim", config.head_dim), config.intermediate_size)
        if kind == FULL:
            shape = replace(shape, keys_are_values=flag(settings, "attention_k_eq_v"), always_causal=True)
        shapes.append(shape)
    return tuple(shapes)


def _own_settings(settings: Settings, kinds: list[str]) -> list[Settings]:
    """Return what each layer has in place of the model's settings. transformers saves this as `per_layer_config`."""
    if "per_layer_config" not in settings:
        full = {"head_dim": size(settings, "global_head_dim", 512)}
        if flag(settings, "attention_k_eq_v") and "num_global_key_value_heads" in settings:
            full["num_key_value_heads"] = size(settings, "num_global_key_value_heads")
        return [full if kind == FULL else {} for kind in kinds]
    given = table(settings, "per_layer_config")
    by_layer: list[Settings] = [{}] * len(kinds)
    for key in given:
        own = table(given, key)
        if not key.isdecimal() or int(key) >= len(kinds) or own.keys() - {"head_dim", "num_key_value_heads"}:
            refuse("per_layer_config", {key: own}, "the head_dim or num_key_value_heads of some layers")
        by_layer[int(key)] = own
    return by_layer


def _layer_embeddings(settings: Settings) -> LayerEmbeddings | None:
    width = size(settings, "hidden_size_per_layer_input", 0, minimum=0)
    if not width:
        return None
    vocab_size = size(settings, "vocab_size_per_layer_input", 262_144)
    padding_id = size(settings, "pad_token_id", 0, minimum=0, maximum=vocab_size - 1)
    placeholders = tuple(size(settings, key, minimum=0) for key in PLACEHOLDER_KEYS if key in settings)
    return LayerEmbeddings(width, vocab_size, padding_id, placeholders)


def _experts(settings: Settings, layers: int) -> Experts:
    count = size(settings, "num_experts", maximum=MAX_EXPERTS)
    top_k = size(settings, "top_k_experts", maximum=count)
    inner = size(settings, "moe_intermediate_size")
    return Experts(count, top_k, inner, tuple(range(layers)), shared=True, own_norms=True)
