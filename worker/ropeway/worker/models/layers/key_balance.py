"""Keeps large key biases, such as Qwen2's, from using up an int8 cache's range.

A key has one scale, so one huge channel would round the rest to nothing. Dividing that channel by a power of two, and
multiplying the queries' by the same, changes no score.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ropeway.kernels.weight import Weight
from ropeway.worker.loading.loader import Matrix, as_floats
from ropeway.worker.models.architecture import ModelConfig

_USUAL_PEAK = 4  # The largest of a head's channels, over its median one, when none stands out.
_MAX_HALVINGS = 6  # More would cost float16 weights their precision.


def balance_keys(config: ModelConfig, qkv: Matrix, bias: Tensor, input_gain: Tensor) -> tuple[Matrix, Tensor]:
    """The stacked matrix and bias, rescaled. `input_gain` is that of the norm before them."""
    queries, width = config.heads * config.head_dim, config.kv_heads * config.head_dim
    keys = slice(queries, queries + width)

    def by_pair(channels: Tensor) -> Tensor:
        """[kv_heads, 1, pairs]. Rope mixes the two channels of a pair, so they need the same factor."""
        return channels.float().view(config.kv_heads, 2, -1).abs().amax(1, keepdim=True)

    offsets = by_pair(bias[keys])
    spreads = by_pair((as_floats(qkv)[keys] * input_gain.to(bias.device)).square().sum(1).sqrt())
    usual = _USUAL_PEAK * offsets.hypot(spreads).median(-1, keepdim=True).values
    factors = (offsets / usual).nan_to_num().log2().ceil().clamp(0, _MAX_HALVINGS).exp2().repeat(1, 2, 1)
    of_queries = factors.repeat_interleave(config.heads // config.kv_heads, 0)
    rows = torch.cat([of_queries.flatten(), 1 / factors.flatten(), factors.new_ones(width)])
    if isinstance(qkv, Weight):
        assert qkv.scales is not None
        return replace(qkv, scales=qkv.scales * rows[:, None]), bias * rows
    return qkv * rows[:, None].to(qkv.dtype), bias * rows
