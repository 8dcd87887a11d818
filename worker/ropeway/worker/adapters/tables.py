"""Finds what an adapter changes in the model's two tables, which are the embedding and the head.

PEFT saves a table whole, whether all of its rows were trained, a few were added, or none changed. Only the rows that
differ from the base model's are kept.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.lora import Replacement, Update
from ropeway.worker.adapters.peft import Pair, SavedModule
from ropeway.worker.loading.loader import Loader, as_floats
from ropeway.worker.loading.weights import Weights
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.layers.vocabulary import MAX_ADDED_TOKENS

ROWS_AT_ONCE = 256  # So many are converted to another format within the processor's cache.


class BaseRows:
    """Holds a hash of each row of the model's tables. The device's may be quantised or split, and files may change."""

    def __init__(self, model: Decoder, weights: Weights) -> None:
        config, vocabulary = model.config, model.vocabulary
        loader = Loader(weights, model.kernels, config.quantization)
        hashes = {
            name: _row_hashes(as_floats(loader.matrix(name, config.vocab_size, config.hidden_size)))
            for name in {vocabulary.stored_embedding, vocabulary.stored_head}
        }
        self.embedding = hashes[vocabulary.stored_embedding]
        self.head = hashes[vocabulary.stored_head]


class TableChange(NamedTuple):
    """Some rows are replaced, and then the pair's product is added to all."""

    rows: Replacement | None
    pair: Pair | None

    def within(self, tokens: range, first: int) -> tuple[Replacement | None, Update | None]:
        """Return the part for these tokens, numbered from `first`."""
        rows = update = None
        if self.rows:
            ends = torch.searchsorted(self.rows.numbers, torch.tensor([tokens.start, tokens.stop]))
            numbers, values = (each[slice(*ends.tolist())] for each in self.rows)
            rows = Replacement(numbers - tokens.start + first, values) if len(numbers) else None
        if self.pair and len(b := self.pair.b[tokens.start : tokens.stop]):
            update = Update(first, self.pair.a, b)
        return rows, update


class Tables(NamedTuple):
    vocab_size: int
    embedding: TableChange
    head: TableChange

    def segments_of(self, rank: int, model: Decoder) -> Iterator[Replacement | Update | None]:
        """Yield a rank's part, in the order of the `Vocabulary`'s segments. The last rank embeds the added tokens."""
        own = model.vocabulary.tokens_of(rank)
        added = range(model.config.vocab_size, max(self.vocab_size, model.config.vocab_size))
        embedded = range(own.start, added.stop) if rank == model.ranks.size - 1 else own
        yield from self.embedding.within(embedded, first=embedded.start)
        yield from self.head.within(own, first=0)
        yield from self.head.within(added, first=0)


def changes_to_tables(embedding: SavedModule, head: SavedModule, model: Decoder, base: BaseRows) -> Tables:
    vocab_size = _vocab_size(embedding, head, model)
    tied = model.vocabulary.is_tied
    # Tied tables share their original. PEFT also gives the head the embedding's trained tokens, unless it has its own.
    for_embedding = _own_rows(
        _first(embedding.copy, embedding.original, head.original if tied else None), base.embedding
    )
    for_head = _own_rows(_first(head.copy, head.original, embedding.original if tied else None), base.head)
    for_embedding = _overlaid(for_embedding, embedding.tokens)
    for_head = _overlaid(for_head, head.tokens or (embedding.tokens if tied else None))

    added = vocab_size - model.config.vocab_size
    for name, rows in ((model.config.names.embedding, for_embedding), (model.config.names.head, for_head)):
        if added > (int((rows.numbers >= model.config.vocab_size).sum()) if rows else 0):
            raise UnsupportedError(
                f"the adapter adds {added} tokens to the model's {model.config.vocab_size}, but its file lacks their "
                f"rows of {name}, which PEFT would fill at random. Train it with {name} in modules_to_save"
            )
    return Tables(vocab_size, TableChange(for_embedding, embedding.pair), TableChange(for_head, head.pair))


def _vocab_size(embedding: SavedModule, head: SavedModule, model: Decoder) -> int:
    """Return the number of tokens that the adapter was trained with, on which all its tensors must agree."""
    config = model.config
    shapes = {
        tuple(each.shape) for saved in (embedding, head) for each in (saved.original, saved.copy) if each is not None
    }
    shapes |= {(len(saved.pair.b), saved.pair.a.shape[1]) for saved in (embedding, head) if saved.pair}
    trained = [saved.tokens for saved in (embedding, head) if saved.tokens]
    needed = max((token + 1 for tokens in trained for token in tokens.numbers.tolist()), default=1)
    vocab_size = max(shapes)[0] if shapes else max(config.vocab_size, needed)
    shapes |= {(max(vocab_size, needed), tokens.values.shape[1]) for tokens in trained}
    if shapes - {(max(vocab_size, needed), config.hidden_size)}:
        raise UnsupportedError(
            f"the adapter's embedding and head are {' and '.join(str(list(each)) for each in sorted(shapes))}, "
            f"but the model's are {[config.vocab_size, config.hidden_size]}: the adapter is for another model"
        )
    if vocab_size - config.vocab_size > MAX_ADDED_TOKENS:
        raise UnsupportedError(
            f"the adapter adds {vocab_size - config.vocab_size} tokens; the most is {MAX_ADDED_TOKENS}"
        )
    return vocab_size


def _first(*matrices: Tensor | None) -> Tensor | None:
    return next((each for each in matrices if each is not None), None)


def _own_rows(matrix: Tensor | None, base_hashes: Tensor) -> Replacement | None:
    if matrix is None:
        return None
    shared = min(len(matrix), len(base_hashes))
    differs = torch.ones(len(matrix), dtype=torch.bool)
    differs[:shared] = _row_hashes(matrix[:shared]) != base_hashes[:shared]
    numbers = differs.nonzero()[:, 0]
    return Replacement(numbers, matrix[numbers]) if len(numbers) else None


def _overlaid(rows: Replacement | None, tokens: Replacement | None) -> Replacement | None:
    if tokens is None:
        return rows
    numbers, values = tokens
    if rows:
        kept = ~torch.isin(rows.numbers, numbers)
        numbers = torch.cat([numbers, rows.numbers[kept]])
        values = torch.cat([values, rows.values[kept]])
    order = numbers.argsort()
    return Replacement(numbers[order], values[order])


def _row_hashes(matrix: Tensor) -> Tensor:
    """The rows are rounded to both 16-bit formats, since a model is often trained in another than it is stored in."""
    rounded = (part.float().half().float().bfloat16() for part in matrix.split(ROWS_AT_ONCE))  # float32 is faster.
    parts = (part.view(torch.int16).cpu().numpy() for part in rounded)
    hashes = np.fromiter((xxhash.xxh3_64_intdigest(row.data) for part in parts for row in part), np.uint64)
    return torch.from_numpy(hashes.view(np.int64))
