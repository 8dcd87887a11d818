"""Gated DeltaNet (Yang et al., arXiv 2412.06464): linear attention, with a state of fixed size for each sequence."""

from torch import Tensor

from ropeway.kernels.interface import Batch, Decay, KVCache, RecurrentState
from ropeway.worker.loading.loader import Loader, Modules
from ropeway.worker.loading.part import Part
from ropeway.worker.models.architecture import DeltaNet, ModelConfig
from ropeway.worker.models.layers.projection import Heads, Layout, Shard, own_outputs, project_output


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
        assert isinstance(cache, RecurrentState)
        kernels, channels = self._shard.kernels, self._own.channels
        projected = self._in(x, batch.lora)
        qkv = kernels.convolve(projected[:, :channels], self._convolution, cache, batch)
        mixed = kernels.delta_rule(qkv, self._gates(x, batch.lora), self._decay, cache, batch)
        normed = kernels.normalize(mixed.view(-1, self._own.value_dim), self._norm).view(mixed.shape)
        gated = kernels.gated(normed, projected[:, channels:], "silu")
        return project_output(self._shard, self._out, gated, batch, rows)
