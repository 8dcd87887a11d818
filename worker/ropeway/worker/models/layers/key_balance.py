"""Keeps large key biases, such as Qwen2's, from using up an int8 cache's range.

A key has one scale, so one huge channel would round the rest to nothing. Dividing that channel by a power of two, and
multiplying the queries' by the same, changes no score.
"""

import torch
from torch import Tensor

from ropeway.worker.loading.loader import Loader, as_floats
from ropeway.worker.loading.part import Part
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.layers.projection import Layout

_USUAL_PEAK = 4  # The largest of a head's channels, over its median one, when none stands out.
_MAX_HALVINGS = 6  # More would cost float16 weights their precision.


def balancing_gains(config: ModelConfig, loader: Loader, qkv: Layout, input_gain: Tensor) -> Tensor:
    """Return a factor for each output of the stacked projection. `input_gain` is that of the norm before it."""
    queries, width = config.heads * config.head_dim, config.kv_heads * config.head_dim
    keys = qkv.stored(Part(torch.arange(queries, queries + width)))
    bias = loader.biases(qkv.modules)
    assert bias is not None

    def by_pair(channels: Tensor) -> Tensor:
        """[kv_heads, 1, pairs]. Rope mixes the two channels of a pair, so they need the same factor."""
        return channels.float().view(config.kv_heads, 2, -1).abs().amax(1, keepdim=True)

    offsets = by_pair(keys.of_rows(bias))
    spreads = by_pair(
        (as_floats(loader.stacked(qkv.modules, keys)) * input_gain.to(bias.device)).square().sum(1).sqrt()
    )
    usual = _USUAL_PEAK * offsets.hypot(spreads).median(-1, keepdim=True).values
    factors = (offsets / usual).nan_to_num().log2().ceil().clamp(0, _MAX_HALVINGS).exp2().repeat(1, 2, 1)
    of_queries = factors.repeat_interleave(config.heads // config.kv_heads, 0)
    return torch.cat([of_queries.flatten(), 1 / factors.flatten(), factors.new_ones(width)])
