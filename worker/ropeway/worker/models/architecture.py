"""All that can differ between the models that `Decoder` runs."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from ropeway.worker.cache_specs import AttentionSpec, CacheSpec, RecurrentSpec
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.models.rope import Rope


@dataclass(frozen=True)
class ExpertNames:
    """With `{}` for an expert's number, `up` and `down` name modules. Without, each is one tensor for all experts."""

    router: str
    up: tuple[str, str] | tuple[str]  # A gate comes first.
    down: str
    transposed: bool = False  # Whether each expert in one tensor of floats is stored as [inputs, outputs].
    interleaved: bool = False  # Whether the outputs of the gate and of the up projection alternate.


@dataclass(frozen=True)
class TensorNames:
    """Without `.weight` or `.bias`. Where there are several, their matrices are stacked in that order."""

    prefix: str  # Before every name but the head's. A checkpoint saved from the bare model lacks it.
    embedding: str
    final_norm: str
    layers: str  # The next six follow this and a layer's number.
    attention_norm: str | None  # Without this or `mlp_norm`, that block reads the residual stream as it is.
    qkv: tuple[str, str, str] | tuple[str]
    attention_out: str
    mlp_norm: str | None
    up: tuple[str, str] | tuple[str]  # A gate comes first.
    down: str
    head: str = "lm_head"
    qk_norms: tuple[str, str] | None = None  # In a layer: RMSNorms of each query head and each key head.
    position_embedding: str | None = None
    transposed: bool = False  # Whether a layer's matrices are stored as [inputs, outputs].
    other_prefixes: tuple[str, ...] = ()  # Those that a checkpoint with a vision tower has in place of `prefix`.
    attention_out_norm: str | None = None  # In a layer: norms of the two updates to the residual stream.
    mlp_out_norm: str | None = None
    experts: tuple[ExpertNames, ...] = ()  # In a layer: each way that checkpoints store them, the usual one first.
    shared_gate: str | None = None  # In a layer: the gate of the shared expert.
    shared_expert: tuple[str, str, str] | None = None  # In a layer: its three matrices, if not `up` and `down`.
    choice_bias: str | None = None  # In a layer: a tensor that is added to sigmoid scores, only to choose experts.
    expert_scales: str | None = None  # In a layer: a tensor that multiplies the chosen experts' weights.
    sinks: str | None = None  # In a layer: a tensor of one more score for each head's softmax.
    layer_scale: str | None = None  # In a layer: a tensor of one factor for the residual stream that leaves it.
    multi_token_head: str | None = None  # Before the names of that head's tensors, if the model may have one.


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    intermediate_size: int
    layers: tuple[int, ...]
    renormalize: bool = True  # Whether the chosen experts' weights add up to 1.
    shared: bool = False  # Whether every token goes through the model's dense MLP too.
    own_norms: bool = False  # Whether the router, the experts and that MLP each have norms of their own.
    bias: bool = False  # Whether the router and the experts have biases.
    scale: float = 1.0  # Of the chosen experts' weights.
    groups: int = 1  # A token's experts come from the best `top_groups` of so many equal groups.
    top_groups: int = 1


@dataclass(frozen=True)
class LayerShape:
    """What may differ between a model's layers, besides their windows, ropes and parts."""

    kv_heads: int
    head_dim: int
    intermediate_size: int
    keys_are_values: bool = False  # Whether the keys' projection also gives the values.
    key_source: int | None = None  # An earlier layer whose keys and values it reads. Such layers come last.
    always_causal: bool = False  # Whether not even the tokens of an image see ahead.


@dataclass(frozen=True)
class LayerEmbeddings:
    """Each layer has a small embedding of the token, which it gates and adds to the residual stream."""

    width: int
    vocab_size: int
    padding_id: int = 0
    placeholder_ids: tuple[int, ...] = ()  # Those of images and sounds, which take the embedding of `padding_id`.


@dataclass(frozen=True)
class DeltaNet:
    """The layers that have Gated DeltaNet in place of attention."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # Of the convolution.
    layers: tuple[int, ...]

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def cache_spec(self) -> RecurrentSpec:
        return RecurrentSpec(self.taps - 1, self.channels, self.value_heads, self.key_dim, self.value_dim)


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    positions: int
    norm_eps: float
    rope: Rope | None
    tied_embeddings: bool
    names: TensorNames
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    layer_norm: bool = False  # In place of RMSNorm.
    gated: bool = True  # Whether the MLP has a gate. Without one, its activation is GELU.
    window: int | None = None
    windowed_layers: tuple[int, ...] = ()
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0  # Of each update to the residual stream.
    attention_multiplier: float | None = None  # Of the scores, in place of `head_dim ** -0.5`.
    logits_divisor: float = 1.0
    gate_activation: Literal["silu", "gelu"] = "silu"
    norm_offset: float = 0.0  # It is added to the stored gain of each RMSNorm outside a DeltaNet.
    other_rope: Rope | None = None
    other_rope_layers: tuple[int, ...] = ()  # These have `other_rope` in place of `rope`.
    attention_gate: bool = False  # Whether the query projection also gives a sigmoid gate for attention's output.
    layer_shapes: tuple[LayerShape, ...] = ()  # Each layer's, if any is not of the sizes above.
    norms_span_heads: bool = False  # Whether each of `qk_norms` is one norm over all the heads.
    value_norm: bool = False  # Whether each value head has an RMSNorm, without a gain.
    query_growth: float = 0.0  # Queries are multiplied by 1 + this * ln(1 + position // rope's original context).
    swiglu_clamp: tuple[float, float] | None = None  # The limit and the alpha of `Kernels.clamped_swiglu`.
    logits_cap: float | None = None  # A logit becomes cap * tanh(logit / cap).
    layer_embeddings: LayerEmbeddings | None = None
    experts: Experts | None = None
    delta_net: DeltaNet | None = None
    quantization: Quantization | None = None
    has_vision_tower: bool = False  # Its own config is read apart, and only if it is to be loaded.
    has_head: bool = True  # Whether the matrix of logits is loaded. A model that embeds or scores needs none.
    head_layers: int = 0  # The attention layers of a multi-token head that has been loaded.

    def shape_of(self, layer: int) -> LayerShape:
        if self.layer_shapes:
            return self.layer_shapes[layer]
        return LayerShape(self.kv_heads, self.head_dim, self.intermediate_size)

    def of_layer(self, layer: int) -> Self:
        """Return the model as one layer sees it: with its own sizes, window and rope, and only its own parts."""
        shape = self.shape_of(layer)
        return replace(
            self,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            intermediate_size=shape.intermediate_size,
            window=self.window if layer in self.windowed_layers else None,
            rope=self.other_rope if layer in self.other_rope_layers else self.rope,
            experts=self.experts if self.experts and layer in self.experts.layers else None,
            delta_net=self.delta_net if self.delta_net and layer in self.delta_net.layers else None,
        )

    @property
    def each_layer(self) -> list[Self]:
        return [self.of_layer(layer) for layer in range(self.layers)]

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """What each layer keeps for a sequence, but for those that read another's. A multi-token head's come last."""
        specs: list[CacheSpec] = [
            own.delta_net.cache_spec if own.delta_net else AttentionSpec(own.kv_heads, own.head_dim, own.window)
            for layer, own in enumerate(self.each_layer)
            if self.shape_of(layer).key_source is None
        ]
        return specs + [AttentionSpec(self.kv_heads, self.head_dim)] * self.head_layers

    @property
    def original_context(self) -> int | None:
        """The length past which a sequence rotates by other factors, if there is one."""
        return self.rope.original_positions if self.rope and self.rope.has_two_tables else None
