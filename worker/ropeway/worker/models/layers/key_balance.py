"""Keeps a few large channels of the keys from using up an int8 cache's range.

They come from Qwen2's biases, or from the gains of Qwen3's key norms. A key has one scale, so one huge channel would
round the rest to nothing. Dividing that channel by a power of two, and multiplying the queries' by the same, changes no
score.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ropeway.kernels.interface import Norm
from ropeway.worker.loading.loader import Loader, as_floats
from ropeway.worker.loading.part import Part
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.layers.projection import Layout

_USUAL_PEAK = 4  # The largest of a head's channels, over its median one, when none stands out.
_MAX_HALVINGS = 6  # More would cost float16 weights their precision.


def balancing_gains(config: ModelConfig, loader: Loader, qkv: Layout, input_gain: Tensor) -> Tensor:
    """Return a factor for each output of the stacked projection. `input_gain` is that of the norm before it."""
    offsets, spreads = map(_by_pair, _key_sizes(config, loader, qkv, input_gain))
    factors = _divisors(offsets, offsets.hypot(spreads))
    of_queries = factors.repeat_interleave(config.heads // config.kv_heads, 0)
    return torch.cat([of_queries.flatten(), 1 / factors.flatten(), factors.new_ones(factors.numel())])


def norm_divisors(config: ModelConfig, loader: Loader, qkv: Layout, input_gain: Tensor, key_norm: Norm) -> Tensor:
    """Return a divisor for each gain of the keys' norm, by head. Where heads share gains, the largest head counts."""
    sizes = torch.hypot(*_key_sizes(config, loader, qkv, input_gain))
    if not config.norms_span_heads:
        sizes = (sizes / sizes.norm(dim=1, keepdim=True)).nan_to_num().amax(0, keepdim=True)
    peaks = _by_pair(sizes.to(key_norm.weight.device) * key_norm.weight.view(sizes.shape))
    factors = _divisors(peaks, peaks)
    if (factors > 1).any():
        loader.weights.note(f"{loader.prefix}key norm", "balanced")
    return factors


def balanced_norms(query_norm: Norm, key_norm: Norm, divisors: Tensor) -> tuple[Norm, Norm]:
    """Apply the result of `norm_divisors`."""
    of_queries = divisors.repeat_interleave(len(query_norm.weight) // divisors.numel(), 0).flatten()
    return (
        replace(query_norm, weight=query_norm.weight * of_queries),
        replace(key_norm, weight=key_norm.weight / divisors.flatten()),
    )


def _key_sizes(config: ModelConfig, loader: Loader, qkv: Layout, input_gain: Tensor) -> tuple[Tensor, Tensor]:
    """Return the projected keys' biases, and their spread for inputs of unit size. Each is [kv_heads, head_dim]."""
    queries, width = config.heads * config.head_dim, config.kv_heads * config.head_dim
    keys = qkv.stored(Part(torch.arange(queries, queries + width)))
    matrix = as_floats(loader.stacked(qkv.modules, keys))
    spreads = (matrix * input_gain.to(matrix.device)).square().sum(1).sqrt()
    bias = loader.biases(qkv.modules)
    offsets = torch.zeros_like(spreads) if bias is None else keys.of_rows(bias).float()
    return offsets.view(config.kv_heads, -1), spreads.view(config.kv_heads, -1)


def _by_pair(channels: Tensor) -> Tensor:
    """Rope mixes the two channels of a pair, so they need the same factor."""
    return channels.view(len(channels), 2, -1).abs().amax(1)


def _divisors(peaks: Tensor, sizes: Tensor) -> Tensor:
    """Return for each channel the power of two that brings its pair's peak near its head's median size."""
    usual = _USUAL_PEAK * sizes.median(-1, keepdim=True).values
    return (peaks / usual).nan_to_num().log2().ceil().clamp(0, _MAX_HALVINGS).exp2().repeat(1, 2)
