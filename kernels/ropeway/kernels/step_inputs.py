"""What an iteration gives the kernels: its tokens, their sequences, and the rows that sample."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

BLOCK_TOKENS = 16
MAX_DECODE_ROWS = 32  # A token and its drafts.
NO_ROW = -1  # For a row that `replace_rows` leaves as it is.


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
    sample_numbers: Tensor | None = None  # [tokens], each one's place in `sample_rows`, or 0 if it has none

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
