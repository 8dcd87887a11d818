"""Which layers attend through a sliding window, and the rope that those may have to themselves."""

from dataclasses import replace
from typing import Any

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.rope import Rope
from ropeway.worker.models.values import Settings, refuse, size

FULL, SLIDING = "full_attention", "sliding_attention"
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")


def in_turns(layers: int, period: int) -> list[str]:
    """Return the `layer_types` of a model in which the last layer of each period sees everything."""
    return [SLIDING if (index + 1) % period else FULL for index in range(layers)]


def without_rope(settings: Settings) -> dict[str, Any]:
    """Return the settings for `llama.read`, of a family that goes on to call `with_ropes`."""
    return {key: value for key, value in settings.items() if key not in _ROPE_KEYS}


def with_ropes(config: ModelConfig, kinds: list[str], full: Settings, sliding: Settings) -> ModelConfig:
    """Give each kind of layer its own `rope_parameters`."""
    return replace(
        config,
        rope=Rope.from_config({"rope_parameters": full}, config.positions),
        other_rope=Rope.from_config({"rope_parameters": sliding}, config.positions),
        other_rope_layers=tuple(index for index, kind in enumerate(kinds) if kind == SLIDING),
    )


def with_window(config: ModelConfig, settings: Settings, *, enabled: bool = True, first_layer: int = 0) -> ModelConfig:
    """`sliding_window` applies to the layers that `layer_types` picks, or else to those from `first_layer` on."""
    window = size(settings, "sliding_window") if enabled and "sliding_window" in settings else None
    usual = [SLIDING if window and index >= first_layer else FULL for index in range(config.layers)]
    kinds, allowed = settings.get("layer_types", usual), [FULL, SLIDING] if window else [FULL]
    if not isinstance(kinds, list) or len(kinds) != config.layers or any(kind not in allowed for kind in kinds):
        cause = "" if window else ", since the model has no sliding window"
        refuse("layer_types", kinds, f"{' or '.join(allowed)} for each of {config.layers} layers{cause}")
    if window is None or window >= config.positions:  # It hides nothing, and attention is faster without one.
        return config
    return replace(config, window=window, windowed_layers=tuple(i for i, kind in enumerate(kinds) if kind == SLIDING))
