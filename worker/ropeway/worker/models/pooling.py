"""A model that embeds or scores: an encoder or a decoder, the pooling of its states, and a head."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.interface import Kernels, PackedBatch, PoolingMode
from ropeway.protos.pipeline_modules import Normalize
from ropeway.worker.loading.loader import Loader
from ropeway.worker.loading.weights import Weights
from ropeway.worker.models import pooling_head
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.encoder import Encoder
from ropeway.worker.models.encoder_architecture import EncoderConfig
from ropeway.worker.models.pooling_config import PoolingConfig
from ropeway.worker.models.uncached_decoder import UncachedDecoder

_MODES: dict[str, PoolingMode] = {
    "cls": "first",
    "lasttoken": "last",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_length",
    "weightedmean": "weighted_mean",
}


class LoadedPoolingModel:
    """A `PoolingModel`."""

    def __init__(
        self, config: PoolingConfig, open_weights: Callable[[Path], Weights], kernels: Kernels, max_positions: int
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.pipeline = config.pipeline
        self.max_positions = max_positions
        body = config.body
        self.vocab_size = body.vocab_size
        self.recordable = isinstance(body, EncoderConfig)
        self.token_types = body.token_types if isinstance(body, EncoderConfig) else 1
        self._modes = tuple(_MODES[mode] for mode in self.pipeline.head.pooling)
        self._head: list[pooling_head.HeadLayer] = []
        root = Loader(open_weights(config.folder), kernels, body.quantization)
        self._pooled = self._encoder(body, root) if isinstance(body, EncoderConfig) else self._decoder(body, root)
        self.weights_digests = [root.weights.digest()]  # The model's, and then each module's.
        for step in self.pipeline.head.steps:
            if isinstance(step, Normalize):
                self._head.append(lambda x: kernels.unit_length(x).to(kernels.dtype))
                continue
            loader = Loader(open_weights(config.folder / step.path), kernels)
            self._head.append(pooling_head.module_layer(step, loader))
            self.weights_digests.append(loader.weights.digest())
        if self.pipeline.head.steps[-1:] == (Normalize(),):
            self._head[-1] = kernels.unit_length  # The result keeps its 32 bits.

    def positions(self, token_ids: NDArray[np.int32], starts: NDArray[np.int32]) -> NDArray[np.int32]:
        body, lengths = self.config.body, np.diff(starts)
        if not isinstance(body, EncoderConfig) or body.padding_id is None:
            return np.arange(len(token_ids), dtype=np.int32) - np.repeat(starts[:-1], lengths)
        counted = token_ids != body.padding_id
        totals = np.concatenate([[0], counted.cumsum()])
        places = totals[1:] - np.repeat(totals[starts[:-1]], lengths)
        return np.asarray(places * counted + body.padding_id, dtype=np.int32)

    def forward(self, batch: PackedBatch) -> Tensor:
        x = self._pooled(batch)
        for layer in self._head:
            x = layer(x)
        return x.float()

    def _encoder(self, body: EncoderConfig, root: Loader) -> Callable[[PackedBatch], Tensor]:
        encoder, head = Encoder(body, root, self.max_positions), self.pipeline.head
        if head.is_classifier:
            self._modes = (body.classifier.pooling,)
            self._head += pooling_head.encoder_classifier(body, root, head.width)
        if self._modes == ("first",):
            return lambda batch: encoder.forward(batch, first_only=True)
        return lambda batch: self._pool(encoder.forward(batch), batch)

    def _decoder(self, body: ModelConfig, root: Loader) -> Callable[[PackedBatch], Tensor]:
        decoder, head = Decoder(body, root.weights, self.kernels, self.max_positions), self.pipeline.head
        if head.is_classifier:
            self._head.append(pooling_head.decoder_classifier(body, root, head.width))
        if head.score_tokens:
            self._head.append(pooling_head.token_scorer(body, root, decoder.vocabulary.stored_head, head.score_tokens))
        uncached = UncachedDecoder(decoder, self.config.padding_id)
        if self._modes in ((), ("last",)):
            return lambda batch: uncached.forward(batch, last_only=True)
        return lambda batch: self._pool(uncached.forward(batch), batch)

    def _pool(self, states: Tensor, batch: PackedBatch) -> Tensor:
        return self.kernels.pool(states, batch.starts, batch.skipped, self._modes)


def load_pooling_model(
    config: PoolingConfig, open_weights: Callable[[Path], Weights], kernels: Kernels, max_positions: int | None = None
) -> LoadedPoolingModel:
    """By default an input may have as many tokens as the folder allows any."""
    pipeline, positions = config.pipeline, config.body.positions
    if max_positions and max_positions > positions:
        raise UnsupportedError(f"--max-context-tokens is {max_positions}, but the model has {positions} positions")
    limit = max(pipeline.max_tokens, pipeline.max_query_tokens, pipeline.max_document_tokens)
    return LoadedPoolingModel(config, open_weights, kernels, min(limit, max_positions or positions))
