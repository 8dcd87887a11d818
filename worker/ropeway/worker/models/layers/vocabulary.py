"""The embedding and the head, which the ranks divide by token."""

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.interface import Linear
from ropeway.kernels.weight import Weight
from ropeway.worker.loading.loader import Loader, Matrix, as_floats
from ropeway.worker.loading.part import Part
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.layers.projection import Shard

_ALIGNMENT = 16  # A GPU multiplies faster if the outputs are a multiple of this.


class Vocabulary:
    """The ranks have equal shares, so the last token is repeated as padding.

    A rank's table ends with rows of zeros. It looks those up for the other ranks' tokens, so the sum is exact.
    """

    def __init__(self, config: ModelConfig, root: Loader, body: Loader, shard: Shard) -> None:
        self._config, self._shard = config, shard
        self._share, self._part, self._table_rows = config.vocab_size, Part(), None
        ranks = shard.ranks
        if ranks.size > 1:
            self._share = _ALIGNMENT * -(-config.vocab_size // (_ALIGNMENT * ranks.size))
            first = ranks.rank * self._share
            self._part = Part(torch.arange(first, first + self._share).clamp(max=config.vocab_size - 1))
            rows = torch.arange(config.vocab_size, dtype=torch.int32) - first
            rows[(rows < 0) | (rows > self._share)] = self._share
            self._table_rows = rows[:, None].to(shard.kernels.device)
        self._head, self._embedding = self._load(root, body)

    def embed(self, token_ids: Tensor) -> Tensor:
        kernels = self._shard.kernels
        rows = token_ids if self._table_rows is None else kernels.take(self._table_rows, token_ids)[:, 0]
        return self._shard.summed(kernels.embed(rows, self._embedding))

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = self._shard.kernels.logits(hidden_states, self._head)
        if self._table_rows is None:
            return logits
        return self._shard.gathered(logits[:, : self._share])[:, : self._config.vocab_size]

    def _load(self, root: Loader, body: Loader) -> tuple[Linear, Linear]:
        """Return the head and the embedding. Tied ones are packed once. A checkpoint may store either, or both."""
        config = self._config
        if root.within("language_model.").has(config.names.head):
            root = root.within("language_model.")

        def head() -> Matrix:
            return root.matrix(config.names.head, config.vocab_size, config.hidden_size, self._part)

        def embedding() -> Matrix:
            return body.matrix(config.names.embedding, config.vocab_size, config.hidden_size, self._part)

        def pack(matrix: Matrix) -> Linear:
            if self._table_rows is not None:
                matrix = functional.pad(as_floats(matrix), (0, 0, 0, _ALIGNMENT))
            return root.table(matrix)

        def are_equal() -> bool:
            return all(self._shard.ranks.collect(torch.equal(as_floats(head()), as_floats(embedding()))))

        if config.tied_embeddings:
            if not root.has(config.names.head):
                shared = pack(embedding())
                return shared, shared
            # A fine-tune may have trained its head and kept the flag. Then the stored head counts, as in transformers.
            if not body.has(config.names.embedding) or are_equal():
                shared = pack(head())
                return shared, shared
        stored = head()
        return root.kernels.pack(stored) if isinstance(stored, Weight) else pack(stored), pack(embedding())
