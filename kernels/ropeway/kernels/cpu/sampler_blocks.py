"""Summaries of a row of logits, one for each block of tokens. They let threads share a row, and searches skip most."""

from ropeway.kernels.cpu.native import Float, Pointer, as_doubles, inline
from ropeway.kernels.cpu.vector import exp, largest, total

BLOCK = 256  # A block is summed in float32, and the blocks in float64, since one long float32 sum would lose the tail.
PART_DOUBLES = 3  # What a part of a row has found.
_FEWEST_BLOCKS = 8  # A smaller part would take less time than the threads take to meet.


def parts_of(rows: int, vocab: int, threads: int) -> int:
    """Return how many tasks share a row."""
    return max(1, min(-(-threads // max(1, rows)), vocab // (_FEWEST_BLOCKS * BLOCK)))


def work_floats(parts: int, vocab: int) -> int:
    """It is even, so that each row's doubles are aligned."""
    floats = 2 + 2 * PART_DOUBLES * parts + 3 * -(-vocab // BLOCK) + vocab
    return floats + floats % 2


@inline
def blocks_of(vocab: int) -> int:
    return -(-vocab // BLOCK)


@inline
def work_of(work: Pointer, parts: int, vocab: int) -> tuple[Pointer, Pointer, Pointer, Pointer, Pointer, Pointer]:
    """Return a row's floor, its parts' findings, its blocks' best scores, best weights and totals, and weights."""
    maxima, blocks = work + 2 + 2 * PART_DOUBLES * parts, blocks_of(vocab)
    return work, as_doubles(work + 2), maxima, maxima + blocks, maxima + 2 * blocks, maxima + 3 * blocks


@inline
def note_maxima(maxima: Pointer, values: Pointer, first: int, count: int) -> None:
    for start in range(first, first + count, BLOCK):
        maxima[start // BLOCK] = largest(values + start, min(BLOCK, first + count - start))


@inline
def weigh(
    weights: Pointer, totals: Pointer, scores: Pointer, first: int, count: int, top: Float, temperature: Float
) -> None:
    """Write the weights of some tokens, and their blocks' totals. `weights` may be `scores`."""
    target, source = weights + first, scores + first
    for i in range(count):
        target[i] = exp((source[i] - top) / temperature)
    for start in range(first, first + count, BLOCK):
        totals[start // BLOCK] = total(weights + start, min(BLOCK, first + count - start))


@inline
def mass_of(totals: Pointer, vocab: int) -> float:
    mass = 0.0
    for block in range(blocks_of(vocab)):
        mass += totals[block]
    return mass
