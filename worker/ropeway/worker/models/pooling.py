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

_MODES: dict[str, PoolingMode] = {
    "cls": "first",
    "lasttoken": "last",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_length",
    "weightedmean": "weighted_mean",
}


class PoolingModel:
    """What follows the last layer of either kind of model: the pooling of each input's states, and the head."""

    def __init__(self, config: PoolingConfig, kernels: Kernels, max_positions: int) -> None:
        self.config = config
        self.kernels = kernels
        self.pipeline = config.pipeline
        self.max_positions = max_positions  # The most tokens of one input.
        self.vocab_size = config.body.vocab_size
        self.weights_digests: list[str] = []  # The model's, and then each module's.
        self._modes = tuple(_MODES[mode] for mode in self.pipeline.head.pooling)
        self._head: list[pooling_head.HeadLayer] = []

    def pool(self, states: Tensor, starts: Tensor, skipped: Tensor) -> Tensor:
        """See `Kernels.pool`."""
        return self.kernels.pool(states, starts, skipped, self._modes)

    def head(self, pooled: Tensor) -> Tensor:
        """Return `[inputs, width]` in float32."""
        for layer in self._head:
            pooled = layer(pooled)
        return pooled.float()

    def _load_modules(self, root: Loader, open_weights: Callable[[Path], Weights]) -> None:
        """Load what follows the pooling, once all has been read from `root`."""
        kernels = self.kernels
        self.weights_digests.append(root.weights.digest())
        for step in self.pipeline.head.steps:
            if isinstance(step, Normalize):
                self._head.append(lambda x: kernels.unit_length(x).to(kernels.dtype))
                continue
            loader = Loader(open_weights(self.config.folder / step.path), kernels)
            self._head.append(pooling_head.module_layer(step, loader))
            self.weights_digests.append(loader.weights.digest())
        if self.pipeline.head.steps[-1:] == (Normalize(),):
            self._head[-1] = lambda x: kernels.unit_length(x)  # The result keeps its 32 bits.


class PooledEncoder(PoolingModel):
    """It takes whole inputs, and keeps nothing from one batch to the next."""

    def __init__(
        self, config: PoolingConfig, open_weights: Callable[[Path], Weights], kernels: Kernels, max_positions: int
    ) -> None:
        super().__init__(config, kernels, max_positions)
        body, head = config.body, config.pipeline.head
        assert isinstance(body, EncoderConfig)
        root = Loader(open_weights(config.folder), kernels, body.quantization)
        self.token_types = body.token_types  # With 1, every token must be given type 0.
        self._padding_id = body.padding_id
        self._encoder = Encoder(body, root, max_positions)
        if head.is_classifier:
            self._modes = (body.classifier.pooling,)
            self._head += pooling_head.encoder_classifier(body, root, head.width)
        self._load_modules(root, open_weights)

    def positions(self, token_ids: NDArray[np.int32], starts: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return `PackedBatch.positions` for those two of its fields."""
        lengths = np.diff(starts)
        if self._padding_id is None:
            return np.arange(len(token_ids), dtype=np.int32) - np.repeat(starts[:-1], lengths)
        counted = token_ids != self._padding_id
        totals = np.concatenate([[0], counted.cumsum()])
        places = totals[1:] - np.repeat(totals[starts[:-1]], lengths)
        return np.asarray(places * counted + self._padding_id, dtype=np.int32)

    def forward(self, batch: PackedBatch) -> Tensor:
        """Return `[inputs, width]` in float32."""
        if self._modes == ("first",):
            return self.head(self._encoder.forward(batch, first_only=True))
        return self.head(self.pool(self._encoder.forward(batch), batch.starts, batch.skipped))


class PooledDecoder(PoolingModel):
    """Its `decoder` runs as any other does, with a cache, and gives the states that are pooled."""

    def __init__(
        self, config: PoolingConfig, open_weights: Callable[[Path], Weights], kernels: Kernels, max_positions: int
    ) -> None:
        super().__init__(config, kernels, max_positions)
        body, head = config.body, config.pipeline.head
        assert isinstance(body, ModelConfig)
        root = Loader(open_weights(config.folder), kernels, body.quantization)
        self.decoder = Decoder(body, root.weights, kernels, max_positions)
        self.pools_every_row = self._modes not in ((), ("last",))  # If not, `head` takes each input's last state.
        if head.is_classifier:
            self._head.append(pooling_head.decoder_classifier(body, root, head.width))
        if head.score_tokens:
            stored_head = self.decoder.vocabulary.stored_head
            self._head.append(pooling_head.token_scorer(body, root, stored_head, head.score_tokens))
        self._load_modules(root, open_weights)


def load_pooling_model(
    config: PoolingConfig, open_weights: Callable[[Path], Weights], kernels: Kernels, max_positions: int | None = None
) -> PooledEncoder | PooledDecoder:
    """By default an input may have as many tokens as the folder allows any."""
    pipeline, positions = config.pipeline, config.body.positions
    if max_positions and max_positions > positions:
        raise UnsupportedError(f"--max-context-tokens is {max_positions}, but the model has {positions} positions")
    limit = max(pipeline.max_tokens, pipeline.max_query_tokens, pipeline.max_document_tokens)
    kind = PooledEncoder if isinstance(config.body, EncoderConfig) else PooledDecoder
    return kind(config, open_weights, kernels, min(limit, max_positions or positions))
