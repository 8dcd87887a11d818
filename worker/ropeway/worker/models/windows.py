"""Which layers attend through a sliding window."""

from dataclasses import replace

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.values import Settings, refuse, size

FULL, SLIDING = "full_attention", "sliding_attention"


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
