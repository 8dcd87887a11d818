"""The forward pass of every family: an embedding, a stack of layers, a norm and a head."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from torch import Tensor

from ropeway.kernels.interface import Batch, Kernels, LoraRows
from ropeway.worker.loading.loader import Loader
from ropeway.worker.loading.weights import Weights
from ropeway.worker.models import multipliers
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.layers.decoder_layer import Cache, DecoderLayer, build_layer
from ropeway.worker.models.layers.layer_embeddings import LayerInputs
from ropeway.worker.models.layers.projection import Shard
from ropeway.worker.models.layers.vocabulary import Vocabulary
from ropeway.worker.models.multi_token_head import load_head
from ropeway.worker.models.rotary_tables import RotaryTables
from ropeway.worker.models.split import can_split_inputs, check_size, rank_config
from ropeway.worker.ranks import ALONE, Ranks


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        max_positions: int | None = None,
        ranks: Ranks = ALONE,
        head_weights: Weights | None = None,
        spare_rotary_rows: int = 0,
    ) -> None:
        """`max_positions` shortens the rotary table, for a caller whose sequences never fill the model's context.

        A multi-token head is loaded only from `head_weights`. It changes no answer, so it must stay out of the digest
        of `weights`. With `spare_rotary_rows`, a runner may write so many rows at the end of `spare_rotary`.
        """
        for layer in config.each_layer:
            kernels.check_attention(layer.heads, layer.kv_heads, layer.head_dim)
        check_size(config, ranks.size)
        self.kernels = kernels
        self.ranks = ranks
        row_parallel = not kernels.exact and can_split_inputs(config, ranks.size)
        self.shard = shard = Shard(kernels, ranks, row_parallel)
        self.max_positions = min(config.positions, max_positions or config.positions)
        names = config.names
        root = Loader(weights, kernels, config.quantization)
        bodies = [root.within(prefix) for prefix in (names.prefix, *names.other_prefixes, "")]
        body = next((each for each in bodies if each.has(names.final_norm)), bodies[0])
        tables = RotaryTables(config, self.max_positions, kernels.device, spare_rotary_rows)
        self.spare_rotary = tables.rotary(config) if spare_rotary_rows else None  # Every layer must use this table.
        self._layers: list[DecoderLayer] = []
        for index in range(config.layers):
            self._layers.append(build_layer(config, body, shard, index, tables, self._layers))
        sources = (config.shape_of(index).key_source for index in range(config.layers))
        self._cache_numbers = [index if source is None else source for index, source in enumerate(sources)]
        self._storing_layers = sum(config.shape_of(index).key_source is None for index in range(config.layers))
        self.shares_keys = self._storing_layers < config.layers
        self._layer_inputs = None
        if config.layer_embeddings:
            self._layer_inputs = LayerInputs(config, config.layer_embeddings, body, shard)
        eps = multipliers.residual_eps(config)
        final_norm = body.norm(
            names.final_norm, config.hidden_size, eps, bias=config.layer_norm, offset=config.norm_offset
        )
        self._final_norm = multipliers.with_logits_divisor(final_norm, config)
        self.vocabulary = Vocabulary(config, root, body, shard)
        self._embedding_scale = multipliers.embedding_scale(config)
        self._position_embedding = None
        if names.position_embedding:
            positions = body.matrix(names.position_embedding, config.positions, config.hidden_size)
            self._position_embedding = body.table(positions)
        self.head = None
        if head_weights is not None:
            head_shard = Shard(kernels, ranks, row_parallel)  # Adapters update every projection of the model's shard.
            head_root = Loader(head_weights, kernels, config.quantization)
            self.head = load_head(config, head_root, head_shard, self.vocabulary, tables)
        # It has only the heads whose cache this rank holds.
        self.config = replace(rank_config(config, ranks.size), head_layers=1 if self.head else 0)

    def forward(
        self, batch: Batch, caches: Sequence[Cache], out: Tensor | None = None, every_row: Tensor | None = None
    ) -> Tensor:
        """Add the batch to the caches, and return the final hidden states of `batch.sample_rows`, in `out` if given.

        With `every_row`, the first rows of that matrix get the final hidden states of all the batch's tokens.
        """
        kernels = self.kernels
        residual = self._embed(batch)
        layer_inputs = self._layer_inputs(batch.token_ids, residual, batch.lora) if self._layer_inputs else ()
        update = None
        if self._position_embedding:
            update = kernels.embed(batch.positions, self._position_embedding)
        # Once the last keys and values are stored, only the rows that sample are needed.
        drops_rows = batch.longest_chunk > 0 and every_row is None
        last_whole = self._layers[-1 if batch.sample_numbers is None else self._storing_layers - 1]
        for layer, number, layer_input in zip_longest(self._layers, self._cache_numbers, layer_inputs):
            own_input = layer_input
            if batch.attends_for_samples and layer_input is not None:
                own_input = kernels.take(layer_input, batch.sample_rows)
            rows = batch.sample_rows if drops_rows and layer is last_whole else None
            residual, update = layer(residual, update, caches[number], batch, rows, own_input)
            if rows is not None:
                if not len(rows):
                    break
                batch = replace(batch, attends_for_samples=True, lora=batch.sample_lora)
        if every_row is None:
            return kernels.normalize(residual, self._final_norm, update, out)
        hidden_states = kernels.normalize(residual, self._final_norm, update, every_row[: len(residual)])
        return kernels.take(hidden_states, batch.sample_rows, out)

    def replay_drafts(self, batch: Batch, caches: Sequence[Cache]) -> None:
        """See `Mixer.replay_drafts`."""
        for layer, own_cache in zip(self._layers, caches, strict=False):
            layer.mixer.replay_drafts(own_cache, batch)

    def logits(self, hidden_states: Tensor, lora: LoraRows | None = None, added_tokens: int = 0) -> Tensor:
        """Return `[rows, vocab]` in float32. With `lora` there are `added_tokens` more columns."""
        return self.vocabulary.logits(hidden_states, lora, added_tokens)

    def _embed(self, batch: Batch) -> Tensor:
        """Return the residual stream that enters the first layer."""
        embeddings = self.vocabulary.embed(batch.token_ids, batch.lora)
        if self._embedding_scale != 1:
            embeddings = self.kernels.scale(embeddings, self._embedding_scale)
        if batch.images:
            self.kernels.replace_rows(embeddings, *batch.images)
        return embeddings
