"""How tensor parallelism divides a model among ranks. It needs no torch, so the simulator can use it."""

import math
from dataclasses import replace

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.models.architecture import ModelConfig

MAX_RANKS = 64
_LARGEST_GROUP = 128  # Of the inputs that share a scale in the kernels.


def check_size(config: ModelConfig, size: int) -> None:
    """Raise `UnsupportedError` unless that many ranks can have equal parts of the model."""
    if reason := _obstacle(config, size):
        sizes = ", ".join(str(each) for each in range(1, MAX_RANKS + 1) if not _obstacle(config, each))
        raise UnsupportedError(f"--tensor-parallel-size is {size}, which {reason}. The sizes that work are: {sizes}")


def rank_config(config: ModelConfig, size: int) -> ModelConfig:
    """Return the model with the heads that one rank has. With fewer key heads than ranks, several hold the same one."""
    delta_net = config.delta_net
    if delta_net:
        key_heads = max(1, delta_net.key_heads // size)
        delta_net = replace(delta_net, key_heads=key_heads, value_heads=delta_net.value_heads // size)
    return replace(
        config,
        heads=config.heads // size,
        kv_heads=max(1, config.kv_heads // size),
        layer_shapes=tuple(replace(each, kv_heads=max(1, each.kv_heads // size)) for each in config.layer_shapes),
        delta_net=delta_net,
    )


def can_split_inputs(config: ModelConfig, size: int) -> bool:
    """Return whether the matrices that end each block can be split by their inputs, and their results summed.

    In a quantised checkpoint, no group of inputs that share a scale may then lie on two ranks.
    """
    stored = config.quantization
    if stored is None:
        return True
    groups = [math.gcd(group, _LARGEST_GROUP) for group in stored.groups] or [_LARGEST_GROUP]
    if stored.fp8_block:
        groups.append(_LARGEST_GROUP)
    widths = (width for layer in config.each_layer for width in _inner_widths(layer))
    return not stored.activation_order and all(width % (size * max(groups)) == 0 for width in widths)


def mixer_width(layer: ModelConfig) -> int:
    """Return the number of inputs of the matrix that ends a layer's first block."""
    net = layer.delta_net
    return net.value_heads * net.value_dim if net else layer.heads * layer.head_dim


def _inner_widths(config: ModelConfig) -> list[int]:
    return [mixer_width(config), *_mlp_widths(config).values()]


def _mlp_widths(config: ModelConfig) -> dict[str, int]:
    experts, widths = config.experts, {}
    if not experts or experts.shared:
        widths["intermediate size"] = config.intermediate_size
    if experts:
        widths["experts' intermediate size"] = experts.intermediate_size
    return widths


def _obstacle(config: ModelConfig, size: int) -> str | None:
    return next(filter(None, (_layer_obstacle(layer, size) for layer in config.each_layer)), None)


def _layer_obstacle(config: ModelConfig, size: int) -> str | None:
    divided = {"number of attention heads": config.heads, "hidden size": config.hidden_size} | _mlp_widths(config)
    shared = {"KV heads": config.kv_heads}
    if config.delta_net:
        divided["number of linear-attention value heads"] = config.delta_net.value_heads
        shared["linear-attention key heads"] = config.delta_net.key_heads
    for name, count in divided.items():
        if count % size:
            return f"does not divide the model's {name}, {count}"
    for name, count in shared.items():
        if count % size and size % count:
            return f"neither divides the model's {count} {name} nor is a multiple of them"
    return None
