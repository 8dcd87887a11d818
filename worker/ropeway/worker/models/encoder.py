"""The forward pass of every family of encoders: embeddings, and layers that attend both ways within each input."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ropeway.kernels.interface import Linear, Norm, PackedBatch
from ropeway.kernels.weight import Weight
from ropeway.worker.loading.loader import Loader, Modules, as_floats
from ropeway.worker.models.encoder_architecture import EncoderConfig
from ropeway.worker.models.rope import Rope
from ropeway.worker.models.rotary import rotary_table

_HEAD_MULTIPLE = 16  # An encoder's attention pads its heads, so only their upper limit is a decoder's.


class Encoder:
    def __init__(self, config: EncoderConfig, root: Loader, max_positions: int) -> None:
        kernels = self._kernels = root.kernels
        padded_head = config.head_dim + -config.head_dim % _HEAD_MULTIPLE
        kernels.check_attention(config.heads, config.heads, padded_head)
        names, width = config.names, config.hidden_size
        body = root if root.has(names.embedding) else root.within(names.prefix)

        def small_table(name: str | None, rows: int) -> Linear | None:
            """Quantizing one would save little, and its errors would be in every token."""
            return kernels.pack(Weight(as_floats(body.matrix(name, rows, width)))) if name else None

        @cache
        def rotary(rope: Rope | None) -> Tensor | None:
            return rotary_table(rope, max_positions, config.head_dim).to(kernels.device) if rope else None

        self._words = body.table(body.matrix(names.embedding, config.vocab_size, width))
        self._types = small_table(names.type_embedding, config.stored_types)
        self._positions = small_table(names.position_embedding, config.first_position + config.positions)
        self._embedding_norm = layer_norm(config, body, names.embedding_norm)
        self._layers = [_Layer(config, body, index, rotary) for index in range(config.layers)]
        self._final_norm = layer_norm(config, body, names.final_norm) if names.final_norm else None

    def forward(self, batch: PackedBatch, *, first_only: bool = False) -> Tensor:
        """Return the final states of every token, or of each input's first pooled one."""
        kernels = self._kernels
        x = kernels.embed(batch.token_ids, self._words)
        if self._types:
            x = kernels.add(x, kernels.embed(batch.token_types, self._types))
        positions = kernels.embed(batch.positions, self._positions) if self._positions else None
        x = kernels.normalize(x, self._embedding_norm, positions)
        update = None
        for layer in self._layers:
            x, update = layer(x, update, batch, first_only and layer is self._layers[-1])
        return kernels.normalize(x, self._final_norm, update) if self._final_norm else x


class _Layer:
    def __init__(
        self, config: EncoderConfig, body: Loader, index: int, rotary: Callable[[Rope | None], Tensor | None]
    ) -> None:
        self._config, self._kernels = config, body.kernels
        names, width = config.names, config.hidden_size
        loader = body.within(f"{names.layers}.{index}.")
        is_local = index in config.local_layers
        self._rotary = rotary(config.local_rope if is_local else config.rope)
        self._reach = config.reach if is_local else None

        def linear(modules: Modules) -> Linear:
            return loader.kernels.pack(loader.stacked(modules), loader.biases(modules))

        self._qkv = linear(Modules.of(names.qkv, [width] * 3, width, bias=config.attention_bias))
        self._out = linear(Modules((names.attention_out,), (width,), width, config.attention_bias))
        up_width = config.intermediate_size * (1 + config.gated)
        self._up = linear(Modules((names.up,), (up_width,), width, config.mlp_bias))
        self._down = linear(Modules((names.down,), (width,), config.intermediate_size, config.mlp_bias))
        self._norms_come_first = names.final_norm is not None
        follows_a_norm = self._norms_come_first and index == 0  # The embeddings have just been normalised.
        self._attention_norm = None if follows_a_norm else layer_norm(config, loader, names.attention_norm)
        self._mlp_norm = layer_norm(config, loader, names.mlp_norm)

    def __call__(
        self, x: Tensor, update: Tensor | None, batch: PackedBatch, first_only: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the residual stream, and any update to it that the next norm is to add."""
        kernels, inputs = self._kernels, x
        if self._norms_come_first and self._attention_norm:
            inputs = kernels.normalize(x, self._attention_norm, update)
        qkv = kernels.linear(inputs, self._qkv)
        attended = kernels.encoder_attention(qkv, self._config.heads, batch, self._rotary, self._reach)
        if first_only:
            x, attended = (kernels.pool(each, batch.starts, batch.skipped, ("first",)) for each in (x, attended))
        update = kernels.linear(attended, self._out)
        if self._norms_come_first:
            return x, self._mlp(kernels.normalize(x, self._mlp_norm, update))
        assert self._attention_norm is not None
        x = kernels.normalize(x, self._attention_norm, update)
        return kernels.normalize(x, self._mlp_norm, self._mlp(x)), None

    def _mlp(self, x: Tensor) -> Tensor:
        kernels, config = self._kernels, self._config
        if not config.gated:
            return kernels.linear(kernels.activated_linear(x, self._up, config.activation), self._down)
        both, width = kernels.linear(x, self._up), config.intermediate_size
        return kernels.linear(kernels.gated(both[:, width:], both[:, :width], config.activation), self._down)


def layer_norm(config: EncoderConfig, loader: Loader, name: str) -> Norm:
    norm = loader.norm(name, config.hidden_size, config.norm_eps, bias=config.norm_bias)
    return norm if config.norm_bias else Norm(norm.weight, norm.eps, torch.zeros_like(norm.weight))
