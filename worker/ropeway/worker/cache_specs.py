"""What each layer keeps for a sequence, and how like layers are grouped. The scheduler and the runner share this."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

_WINDOWED_TO_FULL = 3  # The usual ratio of memory between pools with windowed layers and pools with none.


@dataclass(frozen=True)
class AttentionSpec:
    """The layer keeps the keys and values of every token, or of the last `window`, in blocks."""

    kv_heads: int
    head_dim: int
    window: int | None = None

    def token_bytes(self, value_bytes: int) -> int:
        """Return the size of one token's keys and values. An 8-bit format has a float32 scale for each head."""
        scale_bytes = 4 if value_bytes == 1 else 0
        return 2 * self.kv_heads * (self.head_dim * value_bytes + scale_bytes)


@dataclass(frozen=True)
class RecurrentSpec:
    """The layer keeps a state of fixed size, in float32: a convolution's last inputs, and a matrix for each head."""

    kept_inputs: int
    channels: int
    heads: int
    key_dim: int
    value_dim: int

    @property
    def floats(self) -> int:
        return self.kept_inputs * self.channels + self.heads * self.key_dim * self.value_dim


CacheSpec = AttentionSpec | RecurrentSpec


class CacheGroup(NamedTuple):
    """Layers with the same spec, whose blocks are allocated and freed together."""

    spec: CacheSpec
    layers: tuple[int, ...]
    pool: int = 0  # Groups whose specs differ only in their windows draw on one pool of blocks.
    share: int = 1  # It adds so many times the usual number of blocks to its pool.

    @property
    def window(self) -> int | None:
        return self.spec.window if isinstance(self.spec, AttentionSpec) else None


def cache_groups(specs: Sequence[CacheSpec]) -> tuple[CacheGroup, ...]:
    """Group a model's layers. The groups that have blocks come first, so a group's number is that of its block table.

    A pool's blocks have one size, so its layers are cut into groups as large as its rarest spec allows.
    """
    pools: defaultdict[CacheSpec, defaultdict[CacheSpec, list[int]]] = defaultdict(lambda: defaultdict(list))
    for layer, spec in sorted(enumerate(specs), key=lambda each: _order(each[1])):
        shape = replace(spec, window=None) if isinstance(spec, AttentionSpec) else spec
        pools[shape][spec].append(layer)
    groups = []
    for pool, layers_by_spec in enumerate(pools.values()):
        size = min(map(len, layers_by_spec.values()))
        for spec, layers in layers_by_spec.items():
            groups += [CacheGroup(spec, tuple(layers[at : at + size]), pool) for at in range(0, len(layers), size)]
    return divisions(groups)[0]


def total_share(groups: Iterable[CacheGroup], pool: int) -> int:
    """Return how many times the usual number of blocks a pool has."""
    return sum(group.share for group in groups if group.pool == pool)


def by_pool(groups: Iterable[CacheGroup]) -> list[list[CacheGroup]]:
    """List the groups of each pool. A block has room for the layers of the first, which is the largest."""
    pools: defaultdict[int, list[CacheGroup]] = defaultdict(list)
    for group in groups:
        pools[group.pool].append(group)
    return list(pools.values())


def token_bytes(groups: Iterable[CacheGroup], value_bytes: int) -> int:
    """Return the memory that all the pools of blocks take for each token of the cache's size."""
    total = 0
    for own in by_pool(groups):
        first = own[0]
        if isinstance(first.spec, AttentionSpec):
            total += total_share(own, first.pool) * len(first.layers) * first.spec.token_bytes(value_bytes)
    return total


def state_bytes(groups: Iterable[CacheGroup]) -> int:
    """Return the memory that a sequence takes whatever its length."""
    return sum(4 * each.spec.floats * len(each.layers) for each in groups if isinstance(each.spec, RecurrentSpec))


def divisions(groups: Sequence[CacheGroup]) -> list[tuple[CacheGroup, ...]]:
    """List the ways to divide memory, which give pools with no windowed layers from a quarter of it up to half.

    The blocks that leave a window are of no use to layers of another shape. With pools of equal length, those layers
    would run out while the windowed ones, which take most of the memory, stood nearly empty.
    """
    windowed = {each.pool for each in groups if each.window}
    full = [each for each in groups if isinstance(each.spec, AttentionSpec) and each.pool not in windowed]
    if not full or not windowed:
        return [tuple(groups)]
    windowed_bytes = token_bytes((each for each in groups if each.pool in windowed), value_bytes=2)
    most = max(1, windowed_bytes // token_bytes((each._replace(share=1) for each in full), value_bytes=2))
    shares = range(max(1, most // _WINDOWED_TO_FULL), most + 1)
    return [tuple(each._replace(share=share) if each in full else each for each in groups) for share in shares]


def _order(spec: CacheSpec) -> tuple[bool, int]:
    return (False, spec.window or 0) if isinstance(spec, AttentionSpec) else (True, 0)
