"""How much memory a worker sets aside for images. It needs no torch, so the simulator follows the same rules."""

from dataclasses import dataclass, replace

from ropeway.worker.models.vision.architecture import TowerConfig
from ropeway.worker.scheduling.limits import TOWER_LANES
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.limits import image_cache_tokens

_MEMORY_SHARE = 0.25  # The largest crop takes no more of what the KV cache could otherwise have.
_ALWAYS_TOKENS = 2048  # Memory never lowers the limit on a crop below this.
_PAUSED_SHARE = 0.2  # Of a crop's working memory, at most so much is held between two of its layers.
# Gemma 3's crops have so many. Every stream waits while a layer runs, and a layer's attention is quadratic.
_DEFAULT_CPU_PATCHES = 4096


@dataclass(frozen=True)
class ImageMemory:
    settings: WorkerSettings
    device_type: str
    itemsize: int  # Of the activations.

    def within_limits(self, tower: TowerConfig, context: int, spare_bytes: float) -> TowerConfig:
        """Lower the largest crop, so that it fits the context and the cache, and leaves most memory to the KV cache."""
        if tower.side:
            return tower
        affordable = int(_MEMORY_SHARE * spare_bytes / tower.working_bytes(self.itemsize) * tower.max_tokens)
        tokens = min(tower.max_tokens, context, self._cache_tokens, max(affordable, _ALWAYS_TOKENS))
        if self.device_type == "cpu" and not self.settings.image_cache_tokens:
            tokens = min(tokens, _DEFAULT_CPU_PATCHES // tower.merge**2)
        return replace(tower, max_tokens=tokens)

    def total_bytes(self, tower: TowerConfig) -> int:
        """Return the memory of the weights, in 16 bits, and all that is set aside."""
        return 2 * tower.parameters + self.reserved_bytes(tower)

    def reserved_bytes(self, tower: TowerConfig) -> int:
        """Return the memory of the cache of outputs, and of the largest crop in each lane while one of them runs."""
        cache = self._cache_tokens * tower.out_size * self.itemsize
        return cache + int(tower.working_bytes(self.itemsize) * (1 + _PAUSED_SHARE * (TOWER_LANES - 1)))

    @property
    def _cache_tokens(self) -> int:
        return image_cache_tokens(self.settings, self.device_type)
