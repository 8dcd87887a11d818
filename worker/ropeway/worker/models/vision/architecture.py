"""All that can differ between the vision towers. It needs no torch, so the simulator can size a tower too."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ropeway.worker.models.rope import Rope

if TYPE_CHECKING:
    from ropeway.kernels.interface import Activation

CHANNELS = 3
_FLOAT32_BYTES = 4
# What a layer holds at once besides its MLP's, in rows of the hidden size: the residual stream and its update, a norm's
# result, queries, keys and values, a copy of the last two, and attention's result.
_HIDDEN_ROWS = 9


@dataclass(frozen=True)
class TowerConfig:
    """A tower cuts a crop into square patches. A square cell of `merge` by `merge` patches becomes one token."""

    family: Literal["idefics3", "gemma3", "qwen3_5", "gemma4"]
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    head_dim: int
    norm_eps: float
    activation: "Activation"
    patch_size: int
    merge: int
    out_size: int  # The decoder's hidden size.
    positions: int  # Along one side of the learned table.
    max_tokens: int  # Of one crop.
    # A channel's input is `pixel * scale + offset`.
    pixel_scales: tuple[float, ...] = (1.0,) * CHANNELS
    pixel_offsets: tuple[float, ...] = (0.0,) * CHANNELS
    side: int | None = None  # In pixels, if every crop is a square of one size.
    rope: Rope | None = None  # Of each of the two axes, which share a head equally.
    frames: int = 1  # A patch's matrix is stored for so many frames of a video, and an image fills them all.
    clipped: bool = False  # Whether a layer's products have bounds on their inputs and outputs.
    standardized: bool = False  # Whether the pooled states have a stored bias and scale.
    # These two say how the decoder treats an image's tokens.
    bidirectional: Literal["all", "windowed"] | None = None  # The layers in which a crop's tokens all see each other.
    position_axes: tuple[int, ...] | None = None  # For each rotated pair of a head: 0 is time, 1 rows and 2 columns.

    @property
    def token_side(self) -> int:
        """The pixels along one side of a token's cell."""
        return self.patch_size * self.merge

    @property
    def patch_values(self) -> int:
        return CHANNELS * self.patch_size**2

    @property
    def gated(self) -> bool:
        return self.family == "gemma4"

    @property
    def steps(self) -> int:
        """How many times `Tower.encode` must be resumed to finish a crop."""
        return self.layers

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """Return a crop's rows and columns of tokens. Raise `ValueError` for a size that the tower does not take."""
        rows, columns = height // self.token_side, width // self.token_side
        if self.side:
            wanted = None if height == width == self.side else f"{self.side} by {self.side}"
        elif min(rows, columns) < 1 or height % self.token_side or width % self.token_side:
            wanted = f"a multiple of {self.token_side} each way"
        elif rows * columns > self.max_tokens:
            wanted = f"at most {self.max_tokens * self.token_side**2} in all"
        else:
            wanted = None
        if wanted:
            raise ValueError(f"an image is {width} by {height} pixels, but this worker's vision tower takes {wanted}")
        return rows, columns

    def tokens(self, height: int, width: int) -> int:
        rows, columns = self.grid(height, width)
        return rows * columns

    def crop_of(self, tokens: int) -> tuple[int, int]:
        """Return the height and width of a crop that has so many tokens, or else of the only crop that there is."""
        return (self.side, self.side) if self.side else (self.token_side, tokens * self.token_side)

    def step_flops(self, height: int, width: int) -> int:
        """Return the arithmetic of one layer for a crop."""
        patches = self.tokens(height, width) * self.merge**2
        return 2 * patches * (self._layer_matrices + 2 * patches * self.heads * self.head_dim)

    def working_bytes(self, itemsize: int) -> int:
        """Return the most memory that the largest crop needs while it is encoded, with activations of that size."""
        mlp = (3 if self.gated else 2) * self.intermediate_size
        in_a_layer = (_HIDDEN_ROWS * self.heads * self.head_dim + mlp) * itemsize
        for_embedding = 3 * (self.patch_values + self.hidden_size) * _FLOAT32_BYTES
        return self.max_tokens * self.merge**2 * max(in_a_layer, for_embedding)

    @property
    def parameters(self) -> int:
        """The count of the tower and its connector, as transformers makes it."""
        hidden, cell = self.hidden_size, self.merge**2 * self.hidden_size
        patches = self.frames * self.patch_values * hidden
        if self.family == "gemma4":
            layer = self._layer_matrices + 4 * hidden + 2 * self.head_dim
            return patches + 2 * self.positions * hidden + self.layers * layer + hidden * self.out_size
        layer = self._layer_matrices + 9 * hidden + self.intermediate_size  # With biases, and two LayerNorms.
        connectors = {
            "idefics3": cell * self.out_size,
            "gemma3": hidden + hidden * self.out_size,
            "qwen3_5": (cell + 1) * (cell + self.out_size),
        }
        return patches + (self.positions**2 + 3) * hidden + self.layers * layer + connectors[self.family]

    @property
    def _layer_matrices(self) -> int:
        return self.hidden_size * (4 * self.heads * self.head_dim + (2 + self.gated) * self.intermediate_size)
