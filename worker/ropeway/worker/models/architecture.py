"""All that can differ between the models that `Decoder` runs."""

from dataclasses import dataclass
from typing import Literal

from ropeway.worker.cache_specs import AttentionSpec, CacheSpec, RecurrentSpec
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.models.rope import Rope


@dataclass(frozen=True)
class ExpertNames:
    """With `{}` for an expert's number, `up` and `down` name modules. Without, each is one tensor for all experts."""

    router: str
    up: tuple[str, str] | tuple[str]  # A gate comes first.
    down: str


@dataclass(frozen=True)
class TensorNames:
    """Without `.weight` or `.bias`. Where there are several, their matrices are stacked in that order."""

    prefix: str  # Before every name but the head's. A checkpoint saved from the bare model lacks it.
    embedding: str
    final_norm: str
    layers: str  # The next six follow this and a layer's number.
    attention_norm: str
    qkv: tuple[str, str, str] | tuple[str]
    attention_out: str
    mlp_norm: str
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
    multi_token_head: str | None = None  # Before the names of that head's tensors, if the model may have one.


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    intermediate_size: int
    layers: tuple[int, ...]
    renormalize: bool = True  # Whether the chosen experts' weights add up to 1.
    shared: bool = False  # Whether every token goes through the model's dense MLP too.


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
    experts: Experts | None = None
    delta_net: DeltaNet | None = None
    quantization: Quantization | None = None
    has_vision_tower: bool = False  # It is not loaded.
    has_head: bool = True  # Whether the matrix of logits is loaded. A model that embeds or scores needs none.
    head_layers: int = 0  # The attention layers of a multi-token head that has been loaded.

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """What each layer keeps for a sequence. Those of a multi-token head come last."""
        windows = [self.window if layer in self.windowed_layers else None for layer in range(self.layers)]
        specs: list[CacheSpec] = [AttentionSpec(self.kv_heads, self.head_dim, window) for window in windows]
        if self.delta_net:
            for layer in self.delta_net.layers:
                specs[layer] = self.delta_net.cache_spec
        return specs + [AttentionSpec(self.kv_heads, self.head_dim)] * self.head_layers

    @property
    def original_context(self) -> int | None:
        """The length past which a sequence rotates by other factors, if there is one."""
        return self.rope.original_positions if self.rope and self.rope.has_two_tables else None
