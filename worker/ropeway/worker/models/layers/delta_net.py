"""Gated DeltaNet (Yang et al., arXiv 2412.06464): linear attention, with a state of fixed size for each sequence."""

from dataclasses import dataclass

from torch import Tensor

from ropeway.kernels.interface import Batch, Decay, KVCache, RecurrentState
from ropeway.worker.loading.loader import Loader, Modules
from ropeway.worker.loading.part import Part
from ropeway.worker.models.architecture import DeltaNet, ModelConfig
from ropeway.worker.models.layers.projection import Heads, Layout, Shard, own_outputs, project_output


@dataclass(frozen=True)
class DeltaNetCache(RecurrentState):
    """A layer's state, which leaves out a span's drafts, and the inputs from which the accepted ones are added."""

    draft_qkv: Tensor  # [rows, channels], before the convolution, for the first rows of the last batch with drafts
    draft_gates: Tensor  # [rows, 2 * value_heads]
    row_numbers: Tensor  # [rows]: 0, 1, 2 and so on


class GatedDeltaNet:
    """A `Mixer`, with Qwen3.5's tensor names."""

    def __init__(self, config: ModelConfig, own: DeltaNet, loader: Loader, shard: Shard) -> None:
        """`own` has this rank's heads."""
        self._shard, self._own = shard, own
        shape = config.delta_net
        assert shape is not None
        loader = loader.within("linear_attn.")
        hidden, heads, width = config.hidden_size, shape.value_heads, shape.value_heads * shape.value_dim
        keys, values = Heads(shape.key_heads, shape.key_dim), Heads(heads, shape.value_dim)
        inputs = Modules(("in_proj_qkv", "in_proj_z"), (shape.channels, width), hidden)
        self._in = shard.load(loader, Layout(inputs, (keys, keys, values, values)))
        gates = Modules(("in_proj_b", "in_proj_a"), (heads, heads), hidden)
        self._gates = shard.load(loader, Layout(gates, (Heads(heads),) * 2), quantize=False)

        channels = Part(own_outputs((keys, keys, values), shard.ranks))
        convolution = loader.floats("conv1d.weight", shape.channels, 1, shape.taps)[:, 0]
        self._convolution = channels.of(convolution).T.contiguous()
        rate = loader.floats("A_log", heads).double().exp().float()  # In float32, processors would differ.
        own_heads = shard.ranks.share(heads)
        self._decay = Decay(rate[own_heads].clone(), loader.floats("dt_bias", heads)[own_heads].clone())
        self._norm = loader.norm("norm", shape.value_dim, config.norm_eps)
        self._out = shard.load(loader, shard.row_parallel(Modules(("out_proj",), (hidden,), width)))

    def __call__(self, x: Tensor, cache: KVCache | RecurrentState, batch: Batch, rows: Tensor | None) -> Tensor:
        assert isinstance(cache, DeltaNetCache)
        kernels, channels = self._shard.kernels, self._own.channels
        projected = self._in(x, batch.lora)
        qkv = projected[:, :channels]
        gates = self._gates(x, batch.lora)
        if batch.drafts:
            kept = cache.row_numbers[: len(x)]
            kernels.take(qkv, kept, out=cache.draft_qkv[: len(kept)])
            kernels.take(gates, kept, out=cache.draft_gates[: len(kept)])
        mixed = self._recur(qkv, gates, cache, batch)
        normed = kernels.normalize(mixed.view(-1, self._own.value_dim), self._norm).view(mixed.shape)
        gated = kernels.gated(normed, projected[:, channels:], "silu")
        return project_output(self._shard, self._out, gated, batch, rows)

    def replay_drafts(self, cache: KVCache | RecurrentState, batch: Batch) -> None:
        """Run the same recurrence on the same inputs, so that the state has the bits of one token at a time."""
        assert isinstance(cache, DeltaNetCache)
        kernels = self._shard.kernels
        qkv = kernels.take(cache.draft_qkv, batch.sample_rows)
        gates = kernels.take(cache.draft_gates, batch.sample_rows)
        self._recur(qkv, gates, cache, batch)

    def _recur(self, qkv: Tensor, gates: Tensor, state: RecurrentState, batch: Batch) -> Tensor:
        kernels = self._shard.kernels
        convolved = kernels.convolve(qkv, self._convolution, state, batch)
        return kernels.delta_rule(convolved, gates, self._decay, state, batch)
