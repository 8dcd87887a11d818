"""Applies a model's constant multipliers through float32 values that the kernels read anyway.

Folding them into 16-bit matrices would round every weight. This way costs one launch for the embedding, and a model
without multipliers nothing.

The residual stream is kept divided by `residual_multiplier`, so updates are added as they are. A norm does not see
that factor, once its epsilon has been divided by the factor's square.
"""

import math
from dataclasses import replace

from ropeway.kernels.interface import Norm
from ropeway.worker.models.architecture import ModelConfig


def embedding_scale(config: ModelConfig) -> float:
    """Return the factor that turns embeddings into the residual stream."""
    return config.embedding_multiplier / config.residual_multiplier


def residual_eps(config: ModelConfig) -> float:
    """Return the epsilon of the norms that read the residual stream."""
    return config.norm_eps / config.residual_multiplier**2


def rotary_gain(config: ModelConfig) -> float:
    """Return the factor for the rotary table. It scales both queries and keys, so the scores get its square."""
    if config.attention_multiplier is None:
        return 1.0
    return math.sqrt(config.attention_multiplier * math.sqrt(config.head_dim))


def with_logits_divisor(final_norm: Norm, config: ModelConfig) -> Norm:
    """Scale the final norm's output. The head is linear and has no bias, so that scales the logits."""
    bias = None if final_norm.bias is None else final_norm.bias / config.logits_divisor
    return replace(final_norm, weight=final_norm.weight / config.logits_divisor, bias=bias)
