"""Says which layers share a block table, and so which layers' keys and values a block holds."""

from typing import NamedTuple, Protocol

from ropeway.worker.models.architecture import DeltaNet


class Layers(Protocol):
    """The part of a `ModelConfig` that the simulator's shapes have too."""

    @property
    def layers(self) -> int: ...
    @property
    def window(self) -> int | None: ...
    @property
    def windowed_layers(self) -> tuple[int, ...]: ...
    @property
    def delta_net(self) -> DeltaNet | None: ...
    @property
    def frees_windows(self) -> bool: ...


class CacheGroup(NamedTuple):
    layers: tuple[int, ...]
    window: int | None = None  # If it is set, the group's blocks are freed once they are out of this window.


def cache_groups(config: Layers) -> list[CacheGroup]:
    """All groups draw on one pool, so a block has room for as many layers as the first, which is the largest."""
    recurrent = config.delta_net.layers if config.delta_net else ()
    attention = tuple(index for index in range(config.layers) if index not in recurrent)
    windowed = config.windowed_layers if config.frees_windows else ()
    full = tuple(index for index in attention if index not in windowed)
    size = min(len(layers) for layers in (full, windowed) if layers)
    return [
        CacheGroup(layers[first : first + size], window)
        for layers, window in ((full, None), (windowed, config.window))
        for first in range(0, len(layers), size)
    ]
