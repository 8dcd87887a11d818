"""The embedding and the head, which the ranks divide by token."""

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.interface import Linear, LoraRows
from ropeway.kernels.lora import Segments
from ropeway.kernels.weight import Weight
from ropeway.worker.loading.loader import Loader, Matrix, as_floats
from ropeway.worker.loading.part import Part
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.layers.projection import Shard

MAX_ADDED_TOKENS = 1 << 17  # Of an adapter.
ALIGNMENT = 16  # A GPU multiplies faster if the outputs are a multiple of this.
# An adapter's last segments are a `Replacement` and an `Update` for each of three parts: the rank's share of the
# embedding, its share of the head, and the head's rows for added tokens, which are whole on every rank.
_EMBEDDING, _HEAD, _ADDED, SEGMENTS = range(0, 7, 2)


class Vocabulary:
    """The ranks have equal shares, so the last token is repeated as padding.

    A rank's table ends with rows of zeros. It looks those up for the other ranks' tokens, so the sum is exact.
    """

    def __init__(self, config: ModelConfig, root: Loader, body: Loader, shard: Shard) -> None:
        self._config, self._shard = config, shard
        ranks = shard.ranks
        self._is_split = ranks.size > 1
        self._share, self._part = config.vocab_size, Part()
        if self._is_split:
            self._share = ALIGNMENT * -(-config.vocab_size // (ALIGNMENT * ranks.size))
            first = ranks.rank * self._share
            self._part = Part(torch.arange(first, first + self._share).clamp(max=config.vocab_size - 1))
        own = self.tokens_of(ranks.rank)
        # With one rank, only added tokens lack a row. Any will do for them, since their adapter replaces it.
        rows = torch.full([config.vocab_size + MAX_ADDED_TOKENS], self._share * self._is_split, dtype=torch.int32)
        rows[own.start : own.stop] = torch.arange(len(own))
        self._table_rows = rows[:, None].to(shard.kernels.device)
        self._first_segment = len(shard.segment_shapes)
        shard.segment_shapes += [(0, 0)] * SEGMENTS

        if root.within("language_model.").has(config.names.head):
            root = root.within("language_model.")
        self._head, self._embedding = self._load(root, body)
        self.is_tied = self._head is self._embedding
        # These name the modules in the checkpoint that hold the two matrices.
        embedding, head = body.prefix + config.names.embedding, root.prefix + config.names.head
        self.stored_head = embedding if config.tied_embeddings and not root.has(config.names.head) else head
        self.stored_embedding = self.stored_head if self.is_tied else embedding

    def tokens_of(self, rank: int) -> range:
        return range(self._config.vocab_size)[rank * self._share : (rank + 1) * self._share]

    def embed(self, token_ids: Tensor, lora: LoraRows | None) -> Tensor:
        kernels = self._shard.kernels
        rows = kernels.take(self._table_rows, token_ids)[:, 0] if self._is_split or lora else token_ids
        embeddings = kernels.embed(rows, self._embedding)
        if lora:
            kernels.adapt_embeddings(embeddings, token_ids, self._first_segment + _EMBEDDING, lora)
        return self._shard.summed(embeddings)

    def logits(self, hidden_states: Tensor, lora: LoraRows | None, added_tokens: int) -> Tensor:
        kernels, vocab_size = self._shard.kernels, self._config.vocab_size
        logits = kernels.logits(hidden_states, self._head)
        if lora:
            self._adapt(logits, hidden_states, _HEAD, lora)
        if self._is_split:
            logits = self._shard.gathered(logits[:, : self._share])[:, :vocab_size]
        if lora and added_tokens:
            logits = kernels.pad(logits, added_tokens)
            self._adapt(logits[:, vocab_size:], hidden_states, _ADDED, lora)
        if self._config.logits_cap:
            kernels.soft_cap(logits, self._config.logits_cap)
        return logits

    def _adapt(self, logits: Tensor, hidden_states: Tensor, part: int, lora: LoraRows) -> None:
        kernels, segment = self._shard.kernels, self._first_segment + part
        kernels.replace_logits(logits, hidden_states, segment, lora)
        kernels.add_lora(logits, hidden_states, Segments(segment + 1, total=1, widest=logits.shape[1]), lora)

    def _load(self, root: Loader, body: Loader) -> tuple[Linear, Linear]:
        """Return the head and the embedding. Tied ones are packed once. A checkpoint may store either, or both."""
        config = self._config

        def head() -> Matrix:
            return root.matrix(config.names.head, config.vocab_size, config.hidden_size, self._part)

        def embedding() -> Matrix:
            return body.matrix(config.names.embedding, config.vocab_size, config.hidden_size, self._part)

        def pack(matrix: Matrix) -> Linear:
            if self._is_split:
                matrix = functional.pad(as_floats(matrix), (0, 0, 0, ALIGNMENT))
            return root.table(matrix)

        def are_equal() -> bool:
            return all(self._shard.ranks.collect(torch.equal(as_floats(head()), as_floats(embedding()))))

        only_embedding = config.tied_embeddings and not root.has(config.names.head)
        if only_embedding or (not config.has_head and body.has(config.names.embedding)):
            shared = pack(embedding())
            return shared, shared
        # A fine-tune may have trained its head and kept the flag. Then the stored head counts, as in transformers.
        if config.tied_embeddings and (not body.has(config.names.embedding) or are_equal()):
            shared = pack(head())
            return shared, shared
        stored = head()
        return root.kernels.pack(stored) if isinstance(stored, Weight) else pack(stored), pack(embedding())
