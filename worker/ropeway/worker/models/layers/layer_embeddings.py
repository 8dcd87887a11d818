"""Gemma 4's embeddings for each layer, with its tensor names. Every rank has them whole, even their large table."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ropeway.kernels.interface import LoraRows
from ropeway.worker.loading.loader import Loader, Modules
from ropeway.worker.models.architecture import LayerEmbeddings, ModelConfig
from ropeway.worker.models.layers.projection import Layout, Shard
from ropeway.worker.models.layers.vocabulary import MAX_ADDED_TOKENS


class LayerInputs:
    """Gives a token an input for every layer: its row of a table, plus a projection of its embedding."""

    def __init__(self, config: ModelConfig, own: LayerEmbeddings, loader: Loader, shard: Shard) -> None:
        self._kernels = shard.kernels
        self._width = own.width
        outputs = config.layers * own.width
        self._table = loader.table(loader.matrix("embed_tokens_per_layer", own.vocab_size, outputs))
        # A token that the table lacks, such as one that an adapter adds, is looked up as padding too.
        rows = torch.arange(config.vocab_size + MAX_ADDED_TOKENS, dtype=torch.int32)
        rows[own.vocab_size :] = own.padding_id
        rows[[each for each in own.placeholder_ids if each < len(rows)]] = own.padding_id
        self._table_rows = rows[:, None].to(shard.kernels.device)
        modules = Modules(("per_layer_model_projection",), (outputs,), config.hidden_size)
        self._projection = shard.load(loader, Layout(modules))
        # The projection is to be divided by the root of the hidden size, which a norm sees only through its epsilon.
        norm = loader.norm("per_layer_projection_norm", own.width, config.norm_eps * config.hidden_size)
        self._norm = replace(norm, weight=norm.weight / math.sqrt(2))

    def __call__(self, token_ids: Tensor, embeddings: Tensor, lora: LoraRows | None) -> list[Tensor]:
        """Return `[tokens, width]` for each layer."""
        kernels, width = self._kernels, self._width
        looked_up = kernels.embed(kernels.take(self._table_rows, token_ids)[:, 0], self._table)
        projected = self._projection(embeddings, lora)
        kernels.normalize_heads(projected, self._norm)
        inputs = kernels.add(projected, kernels.scale(looked_up, math.sqrt(width / 2)))
        return [inputs[:, first : first + width] for first in range(0, inputs.shape[1], width)]


class LayerInputGate:
    """A layer's third block, in which the residual stream gates the layer's input."""

    def __init__(self, config: ModelConfig, own: LayerEmbeddings, loader: Loader, shard: Shard) -> None:
        self._kernels = shard.kernels
        hidden = config.hidden_size
        self._gate = shard.load(loader, Layout(Modules(("per_layer_input_gate",), (own.width,), hidden)))
        self._out = shard.load(loader, Layout(Modules(("per_layer_projection",), (hidden,), own.width)))
        self._out_norm = loader.norm("post_per_layer_input_norm", hidden, config.norm_eps)

    def __call__(self, residual: Tensor, layer_input: Tensor, lora: LoraRows | None) -> Tensor:
        """Return an update to the residual stream."""
        gated = self._kernels.gated(layer_input, self._gate(residual, lora), "gelu")
        return self._kernels.normalize(self._out(gated, lora), self._out_norm)
