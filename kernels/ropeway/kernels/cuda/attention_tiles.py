"""The tile shapes of attention, for each chip, size of head and mode.

They are chosen so that the kernels fit in shared memory and in registers, which `.ci/build-kernels` checks.
"""

from typing import NamedTuple

from ropeway.kernels.cuda.gpu import MAX_REGISTERS, Gpu

MAX_SPLITS = 16
_FAST_STRIPE_KEYS = 128
_EXACT_STRIPE_KEYS = 256
_WIDEST_NARROW_HEAD = 128  # Heads are padded to a power of two, so any larger one takes a tile of 256.
_WIDEST_WIDE_HEAD = 256
_DEEP_PIPELINE_BYTES = 163 * 1024  # 32 rows of the widest queries, their weights, and two tiles of keys and values.
_WIDE_PREFILL_BYTES = 101 * 1024  # 64 rows of wide queries, their weights, and two tiles of 16-bit keys and values.


class Tiles(NamedTuple):
    """A row is one query head of one token."""

    exact: bool
    keys: int
    decode_rows: int
    decode_warps: int
    prefill_rows: int
    prefill_warps: int
    unmasked_keys: int = 0  # For the part of a fast prefill that every row sees. A multiple of `keys`.
    stages: int = 5  # Reading the block table takes half of them, which leaves two tiles of keys and values in flight.

    @property
    def registers(self) -> int | None:
        """The limit for a decode's thread. With none, the assembler spills exact ones to fit more at once."""
        return MAX_REGISTERS if self.exact else None

    def shared_rows(self, window: int | None) -> int:
        """The rows of a tile over a shared prefix: the most that are multiplied and summed as a decode's are.

        Triton spreads a tile's keys over the warps only while it has fewer rows than keys. A window's masks leave no
        registers for more rows.
        """
        return self.decode_rows if self.exact or window is not None else self.keys // 2

    @property
    def stripe(self) -> int:
        """The number of tiles in a stripe."""
        return (_EXACT_STRIPE_KEYS if self.exact else _FAST_STRIPE_KEYS) // self.keys


def choose_tiles(gpu: Gpu, head_dim: int, *, exact: bool, eight_bit: bool = False) -> Tiles:
    if head_dim > _WIDEST_WIDE_HEAD:
        return _widest_tiles(gpu, exact)
    wide = head_dim > _WIDEST_NARROW_HEAD
    return _exact_tiles(gpu, wide, eight_bit) if exact else _fast_tiles(gpu, wide, eight_bit)


def _widest_tiles(gpu: Gpu, exact: bool) -> Tiles:
    """For heads of 512, eight warps hold the sums of 32 rows, or the two states of an exact prefill's 16.

    That is too few rows for `wgmma`, which spills with 64. A chip with little shared memory has one tile in flight.
    """
    rows, stages = 16 if exact else 32, 5 if gpu.shared_bytes >= _DEEP_PIPELINE_BYTES else 3
    return Tiles(
        exact, 32, decode_rows=16, decode_warps=8, prefill_rows=rows, prefill_warps=8, unmasked_keys=32, stages=stages
    )


def _fast_tiles(gpu: Gpu, wide: bool, eight_bit: bool) -> Tiles:
    """Decode is bound by reading the cache, so it takes the fewest rows. Prefill takes the most that fit."""
    tiles = Tiles(False, keys=64, decode_rows=16, decode_warps=4, prefill_rows=128, prefill_warps=8, unmasked_keys=64)
    if not wide:
        if eight_bit:  # Widening and scales take registers.
            return tiles if gpu.asynchronous_mma else tiles._replace(prefill_rows=64)
        if gpu.wgmma:
            return tiles._replace(unmasked_keys=128)
        if gpu.capability[0] == 12:  # It spills with 64 keys in both loops of a prefill.
            return tiles._replace(keys=32)
        return tiles
    tiles = tiles._replace(keys=32, unmasked_keys=32)
    if gpu.tensor_memory or (gpu.wgmma and not eight_bit):
        return tiles
    if eight_bit or gpu.shared_bytes >= _WIDE_PREFILL_BYTES:
        return tiles._replace(prefill_rows=64)
    return tiles._replace(prefill_rows=32, prefill_warps=4)


def _exact_tiles(gpu: Gpu, wide: bool, eight_bit: bool) -> Tiles:
    """Decode and prefill must use the same matrix instruction, and share a row's sum between threads in the same way.

    Triton chooses both from the tile's shape and warps, so the two kernels take the same. The exception is a narrow
    head on Hopper, where a warp has 16 whole rows of any tile that is a multiple of 64 rows.

    Prefill holds two states in registers, the split's and the merged one, which limits its rows and keys.
    """
    if gpu.wgmma and not wide:
        return Tiles(True, keys=32, decode_rows=64, decode_warps=4, prefill_rows=128, prefill_warps=8)
    if not wide:
        rows = 128 if gpu.tensor_memory else 64
    elif gpu.wgmma and not eight_bit:
        rows = 64
    else:
        rows = 32  # Too few for `wgmma` or `tcgen05`, which spill with 64.
    return Tiles(True, keys=32, decode_rows=rows, decode_warps=8, prefill_rows=rows, prefill_warps=8)
