"""The kernels that apply adapters, against the plain products."""

import pytest
import torch
from kernel_backends import assert_close, backend, plain, randn, strided

from ropeway.kernels.interface import LoraRows
from ropeway.kernels.lora import (
    PANEL,
    TILE_ROWS,
    TILE_WORDS,
    Replacement,
    Segments,
    Update,
    adapter_elements,
    pack_adapter,
)
from ropeway.kernels.reference.backend import ReferenceKernels

INPUTS, WIDTHS = 300, (270, 5, 32)  # The first is wider than a GPU's program, and the others start off a panel.
RANKS = [(16, 16, 16), (1, 0, 100), (0, 0, 0)]  # Of each adapter, by segment.
SEGMENTS = Segments(first=1, total=3, widest=270)


@pytest.fixture(params=["reference", "cpu", "triton"])
def kernels(request):
    torch.manual_seed(0)
    return ReferenceKernels() if request.param == "reference" else backend(request.param)


def updates_of(ranks, dtype):
    def matrix(outputs, inputs):
        return (torch.randn(outputs, inputs) / inputs**0.5).to(dtype).float()

    return [
        Update(sum(WIDTHS[:at]), matrix(rank, INPUTS), matrix(WIDTHS[at], rank)) if rank else None
        for at, rank in enumerate(ranks)
    ]


def added(kernels, adapters, out, x, chosen):
    out = strided(out)
    kernels.add_lora(out, strided(x), SEGMENTS, lora_rows(kernels, adapters, chosen))
    return out


def lora_rows(kernels, adapters, chosen):
    """`chosen` has each row's adapter, or None. The pool has NaN between them, and the last tile is not used."""
    gap = torch.full([3 * PANEL], torch.nan, dtype=kernels.lora_dtype)
    pool, tiles = gap, []
    for number, updates in enumerate(adapters):
        rows = [row for row, each in enumerate(chosen) if each == number]
        for first in range(0, len(rows), TILE_ROWS):
            own = rows[first : first + TILE_ROWS]
            tiles.append([len(pool) // PANEL, len(own), *own, *[0] * (TILE_ROWS - len(own))])
        pool = torch.cat([pool, pack_adapter([None, *updates], kernels.lora_dtype), gap])
    tiles = torch.tensor([*tiles, [0] * TILE_WORDS], dtype=torch.int32)
    return LoraRows(pool.to(kernels.device), tiles.to(kernels.device))


def test_each_row_gets_its_own_adapters_update_with_the_same_bits_alone(kernels):
    adapters = [updates_of(ranks, kernels.lora_dtype) for ranks in RANKS]
    chosen = [None, 1, 2, *[0] * 9, 1, None, *[0] * 10]
    out, x = randn(kernels, len(chosen), sum(WIDTHS)), randn(kernels, len(chosen), INPUTS)
    expected = plain(out)
    for row, number in enumerate(chosen):
        for first, a, b in filter(None, [] if number is None else adapters[number]):
            expected[row, first : first + len(b)] += b @ (a @ plain(x[row]))

    together = added(kernels, adapters, out, x, chosen)

    assert_close(together, expected, kernels.dtype)
    for row in (8, 12, 23) if kernels.exact else ():
        assert torch.equal(added(kernels, adapters, out[row, None], x[row, None], [chosen[row]])[0], together[row])


def replacement(numbers, dtype):
    return Replacement(torch.tensor(numbers), (torch.randn(len(numbers), INPUTS) / INPUTS**0.5).to(dtype).float())


def test_each_row_gets_its_own_adapters_embedding_with_the_same_bits_alone(kernels):
    """The tokens lie before, on, between and after those that are replaced, and at both ends of the update's."""
    update = updates_of((20, 0, 0), kernels.lora_dtype)[0]._replace(first_output=5)
    many, one = (replacement(numbers, kernels.lora_dtype) for numbers in (range(2, 300, 3), [6]))
    adapters = [(many, update), (one, None), (None, update), (None, None)]
    tokens = [0, 2, 3, 4, 5, 6, 50, 274, 275, 299, 300]
    chosen = [number for _ in tokens for number in (0, 1, 2, 3, None, 0)]
    ids = torch.tensor(tokens, dtype=torch.int32, device=kernels.device).repeat_interleave(6)
    embeddings = randn(kernels, len(ids), INPUTS)
    expected = plain(embeddings)
    for number, (rows, update) in enumerate(adapters):
        for row in (row for row, each in enumerate(chosen) if each == number):
            table = expected[row].repeat(301, 1)
            if rows:
                table[rows.numbers] = rows.values
            if update:
                table[5:275] += update.b @ update.a
            expected[row] = table[int(ids[row])]

    def adapted(rows):
        out = strided(embeddings[rows])
        kernels.adapt_embeddings(out, ids[rows], 1, lora_rows(kernels, adapters, chosen[rows]))
        return out

    together = adapted(slice(None))

    assert_close(together, expected, kernels.dtype)
    assert torch.equal(adapted(slice(41, 42))[0], together[41])


def test_each_row_gets_its_own_adapters_logits_with_the_same_bits_alone(kernels, monkeypatch):
    monkeypatch.setattr("ropeway.kernels.cuda.lora._MAX_REPLACING_PROGRAMS", 2)  # One of them then takes two runs.
    adapters = [[replacement(numbers, kernels.lora_dtype)] for numbers in (range(1, 400, 3), [399])] + [[None]]
    chosen = [None, 1, 2, *[0] * 9, 1, None, *[0] * 10]
    logits, x = randn(kernels, len(chosen), 400).float(), randn(kernels, len(chosen), INPUTS)
    expected = plain(logits)
    for row, number in enumerate(chosen):
        for numbers, values in filter(None, [] if number is None else adapters[number]):
            expected[row, numbers] = values @ plain(x[row])

    def replaced(rows):
        out = strided(logits[rows])
        kernels.replace_logits(out, strided(x[rows]), 1, lora_rows(kernels, adapters, chosen[rows]))
        return out

    together = replaced(slice(None))

    assert_close(together, expected, torch.float32)
    for row in (8, 12, 23) if kernels.exact else ():
        assert torch.equal(replaced(slice(row, row + 1))[0], together[row])


def test_a_split_takes_several_steps_of_a_wide_layer(monkeypatch):
    kernels = backend("triton")
    monkeypatch.setattr("ropeway.kernels.cuda.lora._INPUTS_PER_STEP", 16)  # 19 steps, among 8 splits.
    adapters = [updates_of(RANKS[1], kernels.lora_dtype)]
    out, x = randn(kernels, 3, sum(WIDTHS)), randn(kernels, 3, INPUTS)

    expected = added(ReferenceKernels(), adapters, plain(out), plain(x), [0] * 3)

    assert_close(added(kernels, adapters, out, x, [0] * 3), expected, kernels.dtype)


def test_a_batch_too_large_to_split_is_right_and_under_exact_keeps_its_bits(monkeypatch):
    monkeypatch.setattr("ropeway.kernels.cuda.lora._MAX_SPLIT_ROWS", 2)
    fast, exact = backend("triton-fast"), backend("triton")
    adapters, chosen = [updates_of(RANKS[1], fast.lora_dtype)], [0] * 3
    out, x = randn(fast, 3, sum(WIDTHS)), randn(fast, 3, INPUTS)

    together = added(exact, adapters, out, x, chosen)

    assert_close(added(fast, adapters, out, x, chosen), plain(together), fast.dtype)
    assert torch.equal(added(exact, adapters, out[:1], x[:1], [0]), together[:1])


def test_the_size_of_an_adapter_is_known_without_packing_it():
    packed = pack_adapter(updates_of((9, 9, 9), torch.float16), torch.float16)

    assert len(packed) == adapter_elements([(width, INPUTS) for width in WIDTHS], 9, torch.float16)
