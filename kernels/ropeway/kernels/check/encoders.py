"""Cases for the kernels that work on whole inputs, end to end: an encoder's attention, and pooling."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ropeway.kernels.check.batches import make_packed
from ropeway.kernels.check.case import Bench, Case, Function, Strides
from ropeway.kernels.interface import PackedBatch, PoolingMode

_LENGTHS = (17, 300, 1, 64)  # On every back end, these end in a part of a tile and in a whole one, after several.


def _batch(bench: Bench) -> tuple[PackedBatch, str]:
    batch = make_packed([min(length, bench.context) for length in _LENGTHS], bench.device)
    return batch, f"inputs of up to {batch.longest} tokens"


def attention(bench: Bench, strides: Strides, heads: int, rotates: bool, reach: int | None) -> Iterator[Case]:
    batch, size = _batch(bench)
    qkv = bench.noise(len(batch.positions), strides.width)
    rotary = bench.rotary(batch.longest, strides.width // (3 * heads)) if rotates else None

    def run(function: Function) -> list[Tensor]:
        return [function(strides.copy_of(qkv), heads, batch, rotary, reach)]

    def error(outs: Sequence[Tensor]) -> Tensor:
        return bench.error(outs[0], bench.reference.encoder_attention(qkv, heads, batch, rotary, reach))

    yield Case(size, run, error)


def pool(bench: Bench, strides: Strides, modes: tuple[PoolingMode, ...]) -> Iterator[Case]:
    batch, size = _batch(bench)
    x = strides.copy_of(bench.noise(len(batch.positions), strides.width))

    def error(outs: Sequence[Tensor]) -> Tensor:
        """Each mode is measured against its own size, since a mean is far smaller than a maximum."""
        expected = bench.reference.pool(x.float(), batch.starts, batch.skipped, modes)
        return bench.error(outs[0].reshape(-1, strides.width), expected.view(-1, strides.width))

    yield Case(size, lambda function: [function(x, batch.starts, batch.skipped, modes)], error)
