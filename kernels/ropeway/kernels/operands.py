"""What a layer gives the kernels beside its activations: its weights, options, caches and routing."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Linear:
    """A `Weight` as `Kernels.pack` laid it out. From `pack_experts`, its tensors are by expert."""

    weight: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    scales: Tensor | None = None
    format: str = "float"
    group: int = 0
    order: Tensor | None = None  # This and the next are `Weight.input_map`.
    input_scales: Tensor | None = None
    scaled_by_row: bool = False


@dataclass(frozen=True)
class Routing:
    """Each token has a row for each of its experts. The rows are sorted by expert. All but `weights` are int32."""

    weights: Tensor  # float32 [tokens, top_k], the best expert first
    rows: Tensor  # [tokens, top_k]
    tokens: Tensor  # [tokens * top_k], each row's token
    experts: Tensor  # [tokens * top_k], each row's expert
    starts: Tensor  # [experts + 1], each expert's first row, then the number of rows


@dataclass(frozen=True)
class RoutingOptions:
    """How a layer's routing differs from a softmax. Its tensors are float32 `[experts]`, on the device.

    With `sigmoid_bias`, an expert's weight is the sigmoid of its logit, and its rank follows that plus its bias. Only
    then may the experts form several `groups`, of adjacent numbers. A group's rank follows the sum of its best two, and
    a token's experts all come from its `top_groups` best, the lowest number first among equals.
    """

    sigmoid_bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    scales: Tensor | None = None  # They multiply the weights last, and change no choice.


@dataclass(frozen=True)
class Norm:
    """An RMSNorm. With a bias it is a LayerNorm, which first subtracts the row's mean.

    A LayerNorm that has no bias is given one of zeros.
    """

    weight: Tensor  # [width], float32, on the device
    eps: float
    bias: Tensor | None = None  # [width], float32, on the device


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values. The dtype is their format. A back end chooses the order within a block's head."""

    keys: Tensor  # [blocks, kv_heads, BLOCK_TOKENS, head_dim]
    values: Tensor  # [blocks, kv_heads, BLOCK_TOKENS, head_dim]
    key_scales: Tensor | None = None  # For 8-bit formats: float32 [blocks, kv_heads, BLOCK_TOKENS]. See `eight_bit`.
    value_scales: Tensor | None = None
    block_tables: Tensor | None = None  # If layers share this memory, the table that this one's batch must have.


@dataclass(frozen=True)
class AttentionOptions:
    """How a layer differs from plain causal attention. Its tensors are float32, on the device."""

    norms: tuple[Norm, Norm] | None = None  # For each query head and each key head, before they rotate. No biases.
    window: int | None = None  # A token sees no further back than this many positions, its own included.
    sinks: Tensor | None = None  # [heads], one more score in each head's softmax, which has no value
    query_scales: Tensor | None = None  # [positions], a factor for the queries at each
    stores: bool = True  # If not, the layer has no key or value heads, and reads a cache that another has written.


PLAIN_ATTENTION = AttentionOptions()
PLAIN_ROUTING = RoutingOptions()


@dataclass(frozen=True)
class RecurrentState:
    """One Gated DeltaNet layer's state, in float32, with a row for each slot. A sequence at position 0 reads none."""

    inputs: Tensor  # [rows, taps - 1, channels], the convolution's last inputs, each at its position modulo taps - 1
    memories: Tensor  # [rows, value_heads, key_dim, value_dim]


@dataclass(frozen=True)
class Decay:
    """A token multiplies each head's memory by `exp(-rate * softplus(step + bias))`."""

    rate: Tensor  # [value_heads], float32, on the device
    bias: Tensor  # [value_heads], float32, on the device
