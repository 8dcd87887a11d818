"""The operations that a model may ask of a back end, and the values that pass between them.

`reference` implements them in plain torch, `cpu` in numba and `cuda` in Triton. Activations are `[tokens, width]`
matrices in the back end's `dtype`, and logits in float32. Their columns are contiguous, and rows may have any stride.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ropeway.kernels.errors import UnsupportedError as UnsupportedError
from ropeway.kernels.first_calls import make_first_calls
from ropeway.kernels.lora import Segments
from ropeway.kernels.sampling import Sampled, SamplingTable
from ropeway.kernels.weight import Weight, as_weight

make_first_calls()  # Every model and back end imports this module before it computes anything.

BLOCK_TOKENS = 16
MAX_DECODE_ROWS = 32  # A token and its drafts.
# GELU's tanh form is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
NO_ROW = -1  # For a row that `replace_rows` leaves as it is.
MIN_SCORE_TOTAL = 1e-20  # `route` adds it to the total of the chosen sigmoids, which may all be zero.
MIN_LENGTH = 1e-12  # `unit_length` divides by no less.
DELTA_NORM_EPS = 1e-6  # Gated DeltaNet adds it to the squared length of each query and key.

Activation = Literal["silu", "gelu", "gelu_erf", "sigmoid", "tanh", "relu"]  # "gelu" is the tanh form.
# "mean_sqrt_length" divides the sum by the root of the count. "weighted_mean" weighs an input's nth row by n, from 1.
PoolingMode = Literal["first", "last", "max", "mean", "mean_sqrt_length", "weighted_mean"]


class StepInput:
    """The argument of a step that `Kernels.compile` can record and replay. Its tensors are int32.

    A padded input has one of a few layouts, so that a CUDA graph is worth capturing for it. Its spare rows belong to a
    slot that no request holds, and their results mean nothing.
    """

    padded: bool

    def layout(self) -> tuple[object, ...]:
        """Return everything but the tensors' values. A recorded step can be replayed for any input with its layout."""
        return self._layout

    @cached_property
    def _layout(self) -> tuple[object, ...]:
        return tuple(map(_layout_of, vars(self).values()))


class LoraRows(NamedTuple):
    """Says which rows of a matrix have which adapter. See `lora`."""

    pool: Tensor  # [elements] in the back end's `lora_dtype`: the adapters that are on the device
    tiles: Tensor  # int32 [tiles, TILE_WORDS]


class ImageRows(NamedTuple):
    """Says which tokens take their embeddings from an image. See `replace_rows`."""

    embeddings: Tensor  # [any, hidden] in the back end's `dtype`
    rows: Tensor  # int32 [tokens], each one's row in `embeddings`, or NO_ROW


def _layout_of(value: object) -> object:
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.stride()
    return tuple(map(_layout_of, value)) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Batch(StepInput):
    """The tokens of one forward pass, as one flat list. A sequence's tokens are adjacent, at consecutive positions.

    A running sequence holds a slot, which is its row in `block_tables` and in the `SamplingTable`.

    Decodes come first, and prefill chunks follow from entry `counts[0]` of `query_starts`. A decode has one row. With
    `drafts` it has from 1 to MAX_DECODE_ROWS: its token, then its drafts. `decodes` is then an upper bound on the
    decodes' rows, and so on their number, which lets a recorded step depend on the rows alone.

    In a padded batch the shapes and integers are upper bounds, and the rows after the last sequence are at position 0.
    Only `counts` tells how many sequences there are. The spare ones are empty, at the end row, and touch no state.

    A replay of accepted drafts has no `drafts` and no chunks, yet its decodes may have several rows, and `decodes` is
    an upper bound on their number alone. Only `convolve` and `delta_rule` take such a batch.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    counts: Tensor  # [2], the number of decodes and of prefill chunks
    query_starts: Tensor  # [decodes + chunks + 1], the row of each sequence's first token, then the end row
    sample_rows: Tensor  # [samples], the rows whose next token is wanted
    block_tables: Tensor  # [slots, blocks]; entries past a sequence's last position mean nothing
    decodes: int  # The number of decodes, or an upper bound.
    longest_chunk: int  # The number of tokens in the longest prefill chunk, or 0.
    padded: bool = False
    drafts: bool = False
    # A batch has both of these or neither.
    lora: LoraRows | None = None  # Of the tokens.
    sample_lora: LoraRows | None = None  # Of `sample_rows`.
    attends_for_samples: bool = False  # Whether attention may skip all but `sample_rows`, as in the last layer.
    rotary_rows: Tensor | None = None  # [tokens], each one's row in the rotary table, if that is not its position
    images: ImageRows | None = None
    # [tokens], the last position that each one sees, if an image's tokens see each other. It is the token's own in a
    # decode. In a chunk it is at least that, never falls from one token to the next, and lies within the chunk.
    last_seen: Tensor | None = None

    @property
    def chunks(self) -> int:
        return len(self.query_starts) - 1 - self.decodes


@dataclass(frozen=True)
class PackedBatch(StepInput):
    """Whole inputs, end to end, for a forward pass that keeps no cache.

    The shapes and `longest` may be upper bounds, so that one recorded step serves any mix of lengths. Spare inputs are
    empty, at the end row. Spare rows follow the end row and hold valid ids, and their results are finite.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], each one's row in a table of positions, learned or rotary
    token_types: Tensor  # [tokens]
    starts: Tensor  # [inputs + 1], the row of each input's first token, then the end row
    skipped: Tensor  # [inputs], how many of each input's first tokens are left out of its pooling
    longest: int  # The number of tokens in the longest input.
    padded: bool = False


@dataclass(frozen=True)
class SampleBatch(StepInput):
    """Says whose logits each row holds, and which tokens it may sample."""

    slots: Tensor  # [samples]
    positions: Tensor  # [samples], the position of the token that the logits follow
    padded: bool = False
    # A batch has both of these or neither.
    mask_numbers: Tensor | None = None  # [samples], each row's place in `masks`, or NO_MASK
    masks: Tensor | None = None  # [masks, mask_words(the table's vocabulary)], contiguous
    lora: LoraRows | None = None  # Of the rows whose adapters change the head, if there are any.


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


class Fallback(NamedTuple):
    """Another implementation of one method of `Kernels`, for a start at which the usual one fails its check."""

    name: str
    function: Callable[..., Any]
    capturable: bool = True  # Whether a CUDA graph can hold it. If not, it takes no padded batch either.


Input = TypeVar("Input", bound=StepInput)
Output = TypeVar("Output")


class Kernels(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    cache_layout: str = ""  # It tells apart any layouts of a block that share a back end and an arithmetic version.
    lora_dtype: torch.dtype
    quantize: str | None  # The format that `pack` gives a matrix of floats: int8, int4 or fp8.
    exact: bool  # Whether a row's result is the same, bit for bit, in any batch and any chunking.

    def check_attention(self, heads: int, kv_heads: int, head_dim: int) -> None:
        """Raise `UnsupportedError` for a shape that this back end cannot run."""

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return uninitialised memory that outlives a step, such as the KV cache."""

    def quantized(self, matrix: Tensor, sample: Tensor | None = None) -> Weight:
        """Return a matrix of floats in the format that `pack` would give it. See `as_weight` for `sample`."""
        return as_weight(matrix, self.quantize, self.device, sample)

    def pack(self, weight: Tensor | Weight, bias: Tensor | None = None) -> Linear:
        """Copy an `[outputs, inputs]` matrix into the back end's own layout. A `Weight` keeps its format."""

    def pack_experts(self, weights: Iterable[Tensor | Weight], count: int, biases: Tensor | None = None) -> Linear:
        """Pack a matrix for each of `count` experts. They must come to one format. `biases` is `[count, outputs]`."""

    def unpack(self, layer: Linear, outputs: slice) -> Weight:
        """Return some rows of a matrix from `pack`, with torch's operations alone. The first is a multiple of 16."""

    def fallbacks(self, method: str) -> Sequence[Fallback]:
        """Return what may replace a method, the fastest first. Nothing may if the results must be exact."""
        return ()

    def embed(self, ids: Tensor, table: Linear) -> Tensor:
        """Return rows of a packed matrix of floats or int8. A tied head and embedding can thus share their memory."""

    def take(self, x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        """Return a copy of the given rows, of which there may be none. `out` is memory for it, from `allocate`."""

    def replace_rows(self, x: Tensor, source: Tensor, rows: Tensor) -> None:
        """Overwrite each row of `x` with the row of `source` that `rows` names for it, unless that is NO_ROW."""

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """Return `x * factor`, multiplied in float32."""
        return x * factor

    def add(self, x: Tensor, other: Tensor) -> Tensor:
        """Return `x + other`."""
        return x + other

    def clamp(self, x: Tensor, low: float, high: float) -> None:
        """Clamp `x` in place. A bound may be infinite, and NaN stays NaN."""
        x.clamp_(low, high)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """Replace float32 logits by `cap * tanh(logits / cap)`, in place."""
        logits.div_(cap).tanh_().mul_(cap)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        """Return `x @ weight.T + bias`."""

    def activated_linear(self, x: Tensor, layer: Linear, activation: Activation) -> Tensor:
        """Do `linear` and then `activate`. A back end may fuse the two."""
        return self.activate(self.linear(x, layer), activation)

    def logits(self, x: Tensor, head: Linear) -> Tensor:
        """Do `linear`, with a result in float32. 16 bits could not tell the likeliest tokens apart."""

    def add_lora(self, out: Tensor, x: Tensor, segments: Segments, rows: LoraRows) -> None:
        """Add to `out`, a linear layer's result for `x`, the update of each row's adapter."""

    def adapt_embeddings(self, out: Tensor, ids: Tensor, segment: int, rows: LoraRows) -> None:
        """Change `out`, the embeddings of `ids`, as each row's adapter changes the table.

        `segment` has the adapter's `Replacement`, by token. The next has an `Update`, whose outputs are tokens.
        """

    def replace_logits(self, out: Tensor, x: Tensor, segment: int, rows: LoraRows) -> None:
        """Compute anew the columns of `out`, the logits for `x`, for which each row's adapter has a `Replacement`."""

    def pad(self, x: Tensor, columns: int) -> Tensor:
        """Return a copy of `x` with so many more columns, whose values mean nothing."""
        # The stride keeps its alignment. A GPU's sampler then reads the copy as it reads `x`, and sums in one order.
        out = x.new_empty(len(x), x.stride(0) + columns)[:, : x.shape[1] + columns]
        out[:, : x.shape[1]] = x
        return out

    def route(self, logits: Tensor, top_k: int, renormalize: bool, options: RoutingOptions = PLAIN_ROUTING) -> Routing:
        """Give each token its `top_k` experts, the lowest number first among equals.

        The weights are a softmax over all the experts, unless `options` says otherwise. With `renormalize` they are
        divided by their total over the chosen ones. `logits` may be in float32.
        """

    def expert_linear(self, x: Tensor, layer: Linear, routing: Routing, by_token: bool = False) -> Tensor:
        """Give each of the routing's rows its expert's `linear`. An expert that has no row is not read.

        `x` has the routing's rows, or with `by_token` one row for each token.
        """

    def combine(self, x: Tensor, routing: Routing, shared: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        """Return `shared * sigmoid(gate)` plus each token's weighted rows, best first. `gate` has one column."""

    def normalize(self, x: Tensor, norm: Norm, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Add `add` to `x` in place, then return `x` normalised. If `out` is given, it must be contiguous."""

    def normalize_heads(self, x: Tensor, norm: Norm) -> None:
        """Normalise in place each run of as many columns as the norm has weights. The norm has no bias."""

    def gated(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        """Return `activation(gate) * x`."""

    def clamped_swiglu(self, x: Tensor, gate: Tensor, limit: float, alpha: float) -> Tensor:
        """Return `(clamp(x, -limit, limit) + 1) * g * sigmoid(alpha * g)`, where `g` is `min(gate, limit)`."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """Return `activation(x)`."""

    def rope_and_store(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        """Rotate queries and keys, store keys and values, and return the queries, `[tokens, heads * head_dim]`.

        A row of `qkv` is its query heads, then key heads, then value heads; it may be overwritten. `rotary` is float32
        `[positions, head_dim]`, cosines then sines, and pairs a head's two halves.
        """

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        """Return causal attention over the cache, which already holds this batch, scaled by `head_dim ** -0.5`.

        A token sees up to its own position, or to `batch.last_seen`. Positions that no token sees may hold NaN.
        """

    def self_attention(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        """Do `rope_and_store` and then `attention`. A back end may fuse the two."""
        return self.attention(self.rope_and_store(qkv, rotary, cache, batch, options), cache, batch, options)

    def encoder_attention(
        self, qkv: Tensor, heads: int, batch: PackedBatch, rotary: Tensor | None = None, reach: int | None = None
    ) -> Tensor:
        """Return attention in both directions within each input, `[tokens, heads * head_dim]`.

        A row of `qkv` is its query heads, then as many key heads and value heads; it may be overwritten. `rotary` is as
        in `rope_and_store`, and the scale as in `attention`. With `reach`, a token sees only so many on either side.
        """

    def pool(self, x: Tensor, starts: Tensor, skipped: Tensor, modes: tuple[PoolingMode, ...]) -> Tensor:
        """Return a row for each input: its rows of `x` reduced in float32 by each mode, side by side.

        `starts` and `skipped` are as in `PackedBatch`. An input that has no row left gives zeros.
        """

    def unit_length(self, x: Tensor) -> Tensor:
        """Return each row divided by its Euclidean length, in float32. `x` may be in float32 too."""

    def convolve(self, x: Tensor, weight: Tensor, state: RecurrentState, batch: Batch) -> Tensor:
        """Return SiLU of each channel's causal convolution, and update `state.inputs`.

        `weight` is float32 `[taps, channels]`, and its last row is for the token itself.

        Drafts may be rejected, so with `batch.drafts` a decode leaves the state that follows its first row. Any other
        sequence leaves its final state. A decode's rows always have the bits of one token at a time.
        """

    def delta_rule(self, qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, batch: Batch) -> Tensor:
        """Run the gated delta rule on `state.memories`, and return `[tokens, value_heads * value_dim]`.

        A row of `qkv` is its query heads, then as many key heads, then the value heads, which share those in equal
        groups. A row of `gates` is each value head's write strength, as a logit, and then each one's step for `decay`.
        Drafts and replays are treated as in `convolve`.
        """

    def sample(self, logits: Tensor, table: SamplingTable, samples: SampleBatch) -> Sampled:
        """Choose a token for each row, and record it in the table. `logits` may be overwritten."""

    def score(self, logits: Tensor, table: SamplingTable, slots: Tensor, tokens: Tensor) -> Sampled:
        """Return the log-probabilities that `sample` would, bit for bit, had each row chosen its entry of `tokens`.

        The slots must ask for log-probabilities and have no adjustments. The table is left as it is, and the result's
        `tokens` mean nothing. A row that holds NaN or +inf, or nothing finite, has a log-probability of NaN.
        """

    def collective(self, operation: Callable[[Tensor, Tensor], None], x: Tensor, width: int | None = None) -> Tensor:
        """Call `operation(out, x)`, which talks to other ranks, after the kernels so far. Return `out`.

        `out` is a new matrix with `width` columns, or without a width, `x` itself. A compiled step may do this too.
        """
        out = x if width is None else x.new_empty(len(x), width)
        if len(x):
            operation(out, x)
        return out

    def compile(self, step: Callable[[Input], Output]) -> Callable[[Input], Output]:
        """Return a faster equivalent of `step`. Its result holds until any compiled step is next called.

        `step` may do nothing but call these kernels and take views. It may depend on its input's shapes, but not on its
        values. What it leaves for another step must be in memory from `allocate`. A step that returns nothing may not
        run until the next step or kernel is called, so its input must stay unchanged until then.
        """
