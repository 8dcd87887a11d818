"""One layer of a decoder. A new kind of attention is a `Mixer`, and a mixture of experts is an `MLP`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from torch import Tensor

from ropeway.kernels.interface import Batch, Kernels, KVCache, LoraRows, Norm, RecurrentState
from ropeway.worker.loading.loader import Loader
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.layers.attention import Attention
from ropeway.worker.models.layers.delta_net import GatedDeltaNet
from ropeway.worker.models.layers.experts import ExpertsBesideMLP, MixtureOfExperts
from ropeway.worker.models.layers.layer_embeddings import LayerInputGate
from ropeway.worker.models.layers.mlp import DenseMLP
from ropeway.worker.models.layers.projection import Shard
from ropeway.worker.models.multipliers import residual_eps
from ropeway.worker.models.rotary_tables import RotaryTables
from ropeway.worker.models.split import rank_config

Cache = KVCache | RecurrentState


class Mixer(Protocol):
    """The part of a layer that passes information between a sequence's tokens."""

    def __call__(self, x: Tensor, cache: Cache, batch: Batch, rows: Tensor | None) -> Tensor:
        """Add every token to the cache, and return the output for `rows`, or for every token if that is None."""

    def replay_drafts(self, cache: Cache, batch: Batch) -> None:
        """Add accepted drafts to a cache that left them out. `sample_rows` has their rows in their own batch."""


class MLP(Protocol):
    """The part of a layer that works on each token alone."""

    def __call__(self, x: Tensor, lora: LoraRows | None) -> Tensor: ...


@dataclass(frozen=True)
class DecoderLayer:
    kernels: Kernels
    mixer_norm: Norm | None
    mixer: Mixer
    mlp_norm: Norm | None
    mlp: MLP
    mixer_out_norm: Norm | None = None
    mlp_out_norm: Norm | None = None
    input_gate: LayerInputGate | None = None
    scale: float = 1.0  # Of the residual stream that leaves the layer.

    def __call__(
        self,
        residual: Tensor,
        update: Tensor | None,
        cache: Cache,
        batch: Batch,
        rows: Tensor | None,
        layer_input: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the residual stream and any next update to it, for `rows` or for every token.

        An update is not added at once, because the next norm adds it in the same launch.
        """
        kernels = self.kernels
        residual, x = self._block_input(residual, update, self.mixer_norm)
        update = self._normed(self.mixer(x, cache, batch, rows), self.mixer_out_norm)
        lora = batch.lora
        if rows is not None:
            residual, lora = kernels.take(residual, rows), batch.sample_lora
        residual, x = self._block_input(residual, update, self.mlp_norm)
        update = self._normed(self.mlp(x, lora), self.mlp_out_norm)
        if self.input_gate:
            assert layer_input is not None
            residual = kernels.add(residual, update)
            update = self.input_gate(residual, layer_input if rows is None else kernels.take(layer_input, rows), lora)
        if self.scale != 1:
            return kernels.scale(kernels.add(residual, update), self.scale), None
        return residual, update

    def _block_input(self, residual: Tensor, update: Tensor | None, norm: Norm | None) -> tuple[Tensor, Tensor]:
        """Return the residual stream with the update added, and what the next block reads."""
        if norm:
            return residual, self.kernels.normalize(residual, norm, update)
        if update is not None:
            residual = self.kernels.add(residual, update)
        return residual, residual

    def _normed(self, update: Tensor, norm: Norm | None) -> Tensor:
        return update if norm is None else self.kernels.normalize(update, norm)


def build_layer(
    model: ModelConfig,
    loader: Loader,
    shard: Shard,
    index: int,
    tables: RotaryTables,
    earlier: Sequence[DecoderLayer] = (),
) -> DecoderLayer:
    """Load a layer with the parts that its family's `ModelConfig` calls for. It may read an `earlier` one's keys."""
    config, shape, names = model.of_layer(index), model.shape_of(index), model.names
    loader = loader.within(f"{names.layers}.{index}.", transposed=names.transposed)

    def norm(name: str) -> Norm:
        eps = residual_eps(config)
        return loader.norm(name, config.hidden_size, eps, bias=config.layer_norm, offset=config.norm_offset)

    mixer_norm = norm(names.attention_norm) if names.attention_norm else None
    mixer: Mixer
    if delta_net := rank_config(config, shard.ranks.size).delta_net:
        mixer = GatedDeltaNet(config, delta_net, loader, shard)
    else:
        key_source = None if shape.key_source is None else cast(Attention, earlier[shape.key_source].mixer)
        mixer = Attention(config, shape, loader, shard, tables, mixer_norm, key_source)
    mlp: MLP
    if not config.experts:
        mlp = DenseMLP(config, loader, shard)
    elif config.experts.own_norms:
        mlp = ExpertsBesideMLP(config, config.experts, loader, shard, norm)
    else:
        mlp = MixtureOfExperts(config, config.experts, loader, shard)
    embeddings = config.layer_embeddings
    return DecoderLayer(
        kernels=loader.kernels,
        mixer_norm=mixer_norm,
        mixer=mixer,
        mlp_norm=norm(names.mlp_norm) if names.mlp_norm else None,
        mlp=mlp,
        mixer_out_norm=norm(names.attention_out_norm) if names.attention_out_norm else None,
        mlp_out_norm=norm(names.mlp_out_norm) if names.mlp_out_norm else None,
        input_gate=LayerInputGate(config, embeddings, loader, shard) if embeddings else None,
        scale=float(loader.tensor(names.layer_scale, 1)) if names.layer_scale else 1.0,
    )
