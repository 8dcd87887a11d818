"""Top-k and top-p without a sort: each is a floor on the weights, found by a search over a shortlist of tokens.

Weights lie between 0 and 1, where floats order as their 30 low bits do. Masses are summed in fixed point, so the
order in which slices of the vocabulary join the shortlist changes nothing.
"""
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ropeway.kernels.cuda.race import winner
from ropeway.kernels.cuda.ranks import LOWEST, id_of, rank, value_of

_WEIGHT_BITS = tl.constexpr(30)
_ROUGH_BITS = tl.constexpr(12)  # The exponent and five more: within 3% of a weight.
_BITS_PER_PASS = tl.constexpr(3)
_ENTRIES = tl.constexpr(1024)  # Read from the shortlist at a time.


@triton.jit
def mass_of(weights: tl.tensor) -> tl.tensor:
    return (weights * 2.0**40).to(tl.int64)


@triton.jit
def nominate(
    shortlist: tl.tensor,
    length: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    vocab: tl.tensor,
) -> None:
    """Append every token of one slice that might pass the filters."""
    if top_k > 0:  # The row's top k are among each slice's top k.
        bits = weights.to(tl.int32, bitcast=True)
        bound, step = top_k * 0, tl.full((), 2 ** (_WEIGHT_BITS - 1), tl.int32)
        for _ in range(_ROUGH_BITS):
            bound += tl.where(tl.sum((bits >= bound + step).to(tl.int32)) >= top_k, step, 0)
            step >>= 1
        kept = bits >= tl.maximum(bound, 1)
    else:  # The best token weighs 1, so all the tokens this light hold less than the mass that top-p leaves out.
        kept = weights > 0.5 * (1 - top_p) / vocab
    places = tl.cumsum(kept.to(tl.int32), 0)
    taken = tl.atomic_add(length, tl.max(places), sem="relaxed")
    tl.store(shortlist + taken + places - 1, rank(weights, ids), kept)


@triton.jit
def find_floor(
    shortlist: tl.tensor, length: tl.tensor, mass: tl.tensor, top_k: tl.tensor, top_p: tl.tensor
) -> tl.tensor:
    """The least weight that passes top-k and then top-p, in a row whose weights add up to `mass`."""
    floor = top_k * 0
    if top_k > 0:
        floor = _search(shortlist, length, top_k, False)
        mass = tl.sum(_tally(shortlist, length, floor + tl.arange(0, 1), True))
    if top_p < 1:
        wanted = tl.ceil(top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64)
        floor = _search(shortlist, length, tl.maximum(wanted, 1), True)
    return floor.to(tl.float32, bitcast=True)


@triton.jit
def shortlist_winner(shortlist: tl.tensor, length: tl.tensor, floor: tl.tensor, key: tl.tensor) -> tl.tensor:
    best = tl.full((), LOWEST, tl.int64)
    for start in range(0, length, _ENTRIES):
        entries = _read(shortlist, start, length)
        best = tl.maximum(best, winner(value_of(entries), id_of(entries), floor, key))
    return best


@triton.jit
def _search(shortlist: tl.tensor, length: tl.tensor, wanted: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    """The bits of the highest floor that keeps the wanted count or mass, settled a few at a time from the top."""
    floor, step = length * 0, tl.full((), 2**_WEIGHT_BITS, tl.int32)
    for _ in range(_WEIGHT_BITS // _BITS_PER_PASS):
        step >>= _BITS_PER_PASS
        trials = floor + step * tl.arange(0, 2**_BITS_PER_PASS)
        floor = tl.max(tl.where(_tally(shortlist, length, trials, BY_MASS) >= wanted, trials, floor))
    return floor


@triton.jit
def _tally(shortlist: tl.tensor, length: tl.tensor, floors: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    """The count or mass that each floor keeps."""
    kept = tl.zeros((floors.shape[0], _ENTRIES), tl.int64 if BY_MASS else tl.int32)
    for start in range(0, length, _ENTRIES):
        bits = (_read(shortlist, start, length) >> 32).to(tl.int32)[None, :]
        kept += tl.where(bits >= floors[:, None], mass_of(bits.to(tl.float32, bitcast=True)) if BY_MASS else 1, 0)
    return tl.sum(kept, 1)


@triton.jit
def _read(shortlist: tl.tensor, start: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Entries past the end weigh nothing."""
    places = start + tl.arange(0, _ENTRIES)
    return tl.load(shortlist + places, places < length, 1)
