"""The operations that a model may ask of a back end. The values that they take are imported from here too.

`reference` implements them in plain torch, `cpu` in numba and `cuda` in Triton. Activations are `[tokens, width]`
matrices in the back end's `dtype`, and logits in float32. Their columns are contiguous, and rows may have any stride.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ropeway.kernels.errors import UnsupportedError as UnsupportedError
from ropeway.kernels.first_calls import make_first_calls
from ropeway.kernels.lora import Segments
from ropeway.kernels.operands import PLAIN_ATTENTION as PLAIN_ATTENTION
from ropeway.kernels.operands import PLAIN_ROUTING as PLAIN_ROUTING
from ropeway.kernels.operands import AttentionOptions as AttentionOptions
from ropeway.kernels.operands import Decay as Decay
from ropeway.kernels.operands import KVCache as KVCache
from ropeway.kernels.operands import Linear as Linear
from ropeway.kernels.operands import Norm as Norm
from ropeway.kernels.operands import RecurrentState as RecurrentState
from ropeway.kernels.operands import Routing as Routing
from ropeway.kernels.operands import RoutingOptions as RoutingOptions
from ropeway.kernels.sampling import Sampled, SamplingTable
from ropeway.kernels.step_inputs import BLOCK_TOKENS as BLOCK_TOKENS
from ropeway.kernels.step_inputs import MAX_DECODE_ROWS as MAX_DECODE_ROWS
from ropeway.kernels.step_inputs import NO_ROW as NO_ROW
from ropeway.kernels.step_inputs import Batch as Batch
from ropeway.kernels.step_inputs import ImageRows as ImageRows
from ropeway.kernels.step_inputs import LoraRows as LoraRows
from ropeway.kernels.step_inputs import PackedBatch as PackedBatch
from ropeway.kernels.step_inputs import SampleBatch as SampleBatch
from ropeway.kernels.step_inputs import StepInput as StepInput
from ropeway.kernels.weight import Weight, as_weight

make_first_calls()  # Every model and back end imports this module before it computes anything.

# GELU's tanh form is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
MIN_SCORE_TOTAL = 1e-20  # `route` adds it to the total of the chosen sigmoids, which may all be zero.
MIN_LENGTH = 1e-12  # `unit_length` divides by no less.
DELTA_NORM_EPS = 1e-6  # Gated DeltaNet adds it to the squared length of each query and key.

Activation = Literal["silu", "gelu", "gelu_erf", "sigmoid", "tanh", "relu"]  # "gelu" is the tanh form.
# "mean_sqrt_length" divides the sum by the root of the count. "weighted_mean" weighs an input's nth row by n, from 1.
PoolingMode = Literal["first", "last", "max", "mean", "mean_sqrt_length", "weighted_mean"]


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

    def pack_for_many_rows(self, matrix: Tensor, bias: Tensor | None = None) -> Linear:
        """Pack a matrix of floats that only `linear` and `activated_linear` take, and hundreds of rows at a time.

        Arithmetic bounds those, so a back end may round both operands to 16 bits. `quantize` does not apply.
        """
        return self.pack(Weight(matrix), bias)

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
