"""Qwen3.5's multi-token head: one more layer, which guesses the token after the next."""

import logging
from dataclasses import replace

from torch import Tensor

from ropeway.kernels.interface import Batch, Norm, UnsupportedError
from ropeway.worker.loading.loader import Loader, as_floats
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.layers.decoder_layer import Cache, build_layer
from ropeway.worker.models.layers.projection import Shard
from ropeway.worker.models.layers.vocabulary import Vocabulary
from ropeway.worker.models.rotary_tables import RotaryTables

_log = logging.getLogger(__name__)


class MultiTokenHead:
    """Turns a token's final hidden state and the token that follows it into a guess of that one's hidden state.

    It shares the model's embedding and the head of its vocabulary, and takes no adapter.
    """

    def __init__(
        self, config: ModelConfig, loader: Loader, shard: Shard, vocabulary: Vocabulary, tables: RotaryTables
    ) -> None:
        self._kernels = kernels = loader.kernels
        self._vocabulary = vocabulary
        width = config.hidden_size

        def norm(name: str) -> Norm:
            return loader.norm(name, width, config.norm_eps, offset=config.norm_offset)

        # One stored matrix multiplies the two inputs side by side. Each half is a layer here, so nothing joins them.
        of_embedding, of_hidden = as_floats(loader.matrix("fc", width, 2 * width)).split(width, dim=1)
        self._embedding_norm = norm("pre_fc_norm_embedding")
        self._embedding_linear = kernels.pack(of_embedding.contiguous())
        self._hidden_norm = norm("pre_fc_norm_hidden")
        self._hidden_linear = kernels.pack(of_hidden.contiguous())
        self._layer = build_layer(replace(config, delta_net=None), loader, shard, 0, tables)
        self._final_norm = norm("norm")

    def forward(self, batch: Batch, hidden_states: Tensor, cache: Cache, out: Tensor | None = None) -> Tensor:
        """Add the batch to the head's cache, and return the states of `batch.sample_rows`, in `out` if given.

        Each row has a hidden state, that state's position, and the token at the next position.
        """
        kernels = self._kernels
        embeddings = self._vocabulary.embed(batch.token_ids, None)
        residual = kernels.linear(kernels.normalize(embeddings, self._embedding_norm), self._embedding_linear)
        update = kernels.linear(kernels.normalize(hidden_states, self._hidden_norm), self._hidden_linear)
        rows = batch.sample_rows if batch.longest_chunk else None
        residual, last_update = self._layer(residual, update, cache, batch, rows)
        return kernels.normalize(residual, self._final_norm, last_update, out)


def load_head(
    config: ModelConfig, root: Loader, shard: Shard, vocabulary: Vocabulary, tables: RotaryTables
) -> MultiTokenHead | None:
    """Return None if any rank cannot load the head. The model gives the same answers without it."""
    prefix = config.names.multi_token_head
    assert prefix is not None
    head = None
    problem = None
    try:
        head = MultiTokenHead(config, root.within(prefix), shard, vocabulary, tables)
    except UnsupportedError as error:
        problem = str(error)
    if problem := shard.ranks.first_of(problem):
        _log.info("Guesses come from lookup alone, since the multi-token head cannot be loaded: %s", problem)
        return None
    _log.info("Guesses come from the checkpoint's multi-token head, and from lookup")
    return head
