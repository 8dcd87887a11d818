"""One layer of a decoder. A new kind of attention is a `Mixer`, and a mixture of experts is an `MLP`."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ropeway.kernels.interface import Batch, Kernels, KVCache, LoraRows, Norm, RecurrentState
from ropeway.worker.loading.loader import Loader
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.layers.attention import Attention
from ropeway.worker.models.layers.delta_net import GatedDeltaNet
from ropeway.worker.models.layers.experts import MixtureOfExperts
from ropeway.worker.models.layers.mlp import DenseMLP
from ropeway.worker.models.layers.projection import Shard
from ropeway.worker.models.multipliers import residual_eps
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
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: MLP
    mixer_out_norm: Norm | None = None
    mlp_out_norm: Norm | None = None

    def __call__(
        self, residual: Tensor, update: Tensor | None, cache: Cache, batch: Batch, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream and the next update to it, for `rows` or for every token.

        An update is not added at once, because the next norm adds it in the same launch.
        """
        normed = self.kernels.normalize(residual, self.mixer_norm, update)
        update = self._normed(self.mixer(normed, cache, batch, rows), self.mixer_out_norm)
        lora = batch.lora
        if rows is not None:
            residual, lora = self.kernels.take(residual, rows), batch.sample_lora
        normed = self.kernels.normalize(residual, self.mlp_norm, update)
        return residual, self._normed(self.mlp(normed, lora), self.mlp_out_norm)

    def _normed(self, update: Tensor, norm: Norm | None) -> Tensor:
        return update if norm is None else self.kernels.normalize(update, norm)


def build_layer(config: ModelConfig, loader: Loader, shard: Shard, index: int, rotary: Tensor) -> DecoderLayer:
    """Load a layer with the parts that its family's `ModelConfig` calls for."""
    names = config.names
    loader = loader.within(f"{names.layers}.{index}.", transposed=names.transposed)
    window = config.window if index in config.windowed_layers else None

    def norm(name: str) -> Norm:
        eps = residual_eps(config)
        return loader.norm(name, config.hidden_size, eps, bias=config.layer_norm, offset=config.norm_offset)

    mixer_norm = norm(names.attention_norm)
    delta_net, experts = rank_config(config, shard.ranks.size).delta_net, config.experts
    mixer: Mixer
    if delta_net and index in delta_net.layers:
        mixer = GatedDeltaNet(config, delta_net, loader, shard)
    else:
        mixer = Attention(config, loader, shard, rotary, window, mixer_norm)
    mlp: MLP
    if experts and index in experts.layers:
        mlp = MixtureOfExperts(config, experts, loader, shard)
    else:
        mlp = DenseMLP(config, loader, shard)
    return DecoderLayer(
        kernels=loader.kernels,
        mixer_norm=mixer_norm,
        mixer=mixer,
        mlp_norm=norm(names.mlp_norm),
        mlp=mlp,
        mixer_out_norm=norm(names.attention_out_norm) if names.attention_out_norm else None,
        mlp_out_norm=norm(names.mlp_out_norm) if names.mlp_out_norm else None,
    )
