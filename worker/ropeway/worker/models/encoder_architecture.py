"""All that can differ between the models that `Encoder` runs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.models.rope import Rope
from ropeway.worker.models.values import Settings, require

if TYPE_CHECKING:
    from ropeway.kernels.interface import Activation, PoolingMode

_ACTIVATIONS: "dict[str, Activation]" = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class EncoderNames:
    """Without `.weight` or `.bias`. Where there are several, their matrices are stacked in that order."""

    prefix: str  # Before every name. A checkpoint saved from the bare model lacks it.
    embedding: str
    embedding_norm: str
    layers: str  # The next six follow this and a layer's number.
    attention_norm: str
    qkv: tuple[str, str, str] | tuple[str]
    attention_out: str
    mlp_norm: str
    up: str  # Any gate is its first half.
    down: str
    position_embedding: str | None = None
    type_embedding: str | None = None
    final_norm: str | None = None  # A model that has one normalises each block's input, and not its output.


@dataclass(frozen=True)
class Classifier:
    """The head of a family's class for sequence classification. Its names are whole."""

    dense: str
    out: str
    activation: "Activation" = "tanh"
    pooling: "PoolingMode" = "first"
    dense_bias: bool = True
    norm: str | None = None  # It follows the activation.


@dataclass(frozen=True)
class EncoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    positions: int  # The most tokens of one input.
    norm_eps: float
    activation: "Activation"
    names: EncoderNames
    classifier: Classifier
    stored_types: int = 1  # The rows of the table of token types.
    token_types: int = 1  # Those of them that inputs use.
    padding_id: int | None = None  # If set, that token has this position, and the others count on from the next.
    gated: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True
    rope: Rope | None = None
    local_layers: tuple[int, ...] = ()  # In these a token sees only `reach` tokens on either side, with `local_rope`.
    reach: int | None = None
    local_rope: Rope | None = None
    quantization: Quantization | None = None

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    @property
    def first_position(self) -> int:
        return 0 if self.padding_id is None else self.padding_id + 1


def activation(settings: Settings, key: str) -> "Activation":
    """Return the kernels' name for the activation that a key names, which is exact GELU by default."""
    require(settings, **{key: list(_ACTIVATIONS)})
    return _ACTIVATIONS[settings.get(key, "gelu")]
