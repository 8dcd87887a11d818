"""Gated DeltaNet (Yang et al., arXiv 2412.06464): linear attention, with a state of fixed size for each sequence."""

from torch import Tensor

from ropeway.kernels.interface import Batch, Decay, KVCache, RecurrentState
from ropeway.worker.loading.loader import Loader
from ropeway.worker.models.architecture import DeltaNet, ModelConfig


class GatedDeltaNet:
    """A `Mixer`, with Qwen3.5's tensor names."""

    def __init__(self, config: ModelConfig, shape: DeltaNet, loader: Loader) -> None:
        self._kernels, self._shape = loader.kernels, shape
        loader = loader.within("linear_attn.")
        hidden, heads, width = config.hidden_size, shape.value_heads, shape.value_heads * shape.value_dim
        self._in = loader.linear(("in_proj_qkv", "in_proj_z"), [shape.channels, width], hidden)
        self._gates = loader.unquantized_linear(("in_proj_b", "in_proj_a"), [heads, heads], hidden)
        self._convolution = loader.floats("conv1d.weight", shape.channels, 1, shape.taps)[:, 0].T.contiguous()
        rate = (
            loader.floats("A_log", heads).double().exp().float()
        )  # In float32, processors would round it differently.
        self._decay = Decay(rate, loader.floats("dt_bias", heads))
        self._norm = loader.norm("norm", shape.value_dim, config.norm_eps)
        self._out = loader.linear(("out_proj",), [hidden], width)

    def __call__(self, x: Tensor, cache: KVCache | RecurrentState, batch: Batch, rows: Tensor | None) -> Tensor:
        assert isinstance(cache, RecurrentState)
        kernels, channels = self._kernels, self._shape.channels
        projected = kernels.linear(x, self._in)
        qkv = kernels.convolve(projected[:, :channels], self._convolution, cache, batch)
        mixed = kernels.delta_rule(qkv, kernels.linear(x, self._gates), self._decay, cache, batch)
        normed = kernels.normalize(mixed.view(-1, self._shape.value_dim), self._norm).view(mixed.shape)
        gated = kernels.gated(normed, projected[:, channels:], "silu")
        return kernels.linear(gated if rows is None else kernels.take(gated, rows), self._out)
