"""A GPU's attention for decodes whose block tables hold the same blocks."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from kernel_backends import HAS_GPU, assert_close, backend, oracle

from ropeway.kernels.check.batches import Span, ints, make_batch
from ropeway.kernels.interface import BLOCK_TOKENS
from ropeway.loadtest.selftest.attention_layer import STALE_BLOCK, Layer, Shape

SHAPE = Shape(4, 1, 16)
interpreted = pytest.mark.skipif(HAS_GPU, reason="only the interpreter can count loads")


def small_gpu(name, multiprocessors=1, **formats):
    """So few multiprocessors make sharing pay for a few short decodes."""
    kernels = backend(name, **formats)
    kernels.gpu = replace(kernels.gpu, multiprocessors=multiprocessors)
    return kernels


def layer_before(kernels, spans, prefixes, *, shape=SHAPE, shared=True, dtype=None, **options):
    """`prefixes` has pairs of slots and the tokens that they have in common. Unless `shared`, each has its own copy."""
    layer = Layer(kernels, shape, [span.end for span in sorted(spans)], dtype=dtype or kernels.dtype, **options)
    own_tables = layer.block_tables.clone()
    for (source, *others), tokens in prefixes:
        layer.share(source, others, tokens)
    if not shared:
        layer.block_tables = own_tables
    window = layer.options.window
    layer.remember([Span(slot, max(0, start + 1 - window) if window else 0, start) for slot, start, _ in spans])
    return layer


def ending_at(*positions):
    return [Span(slot, position, position + 1) for slot, position in enumerate(positions)]


@pytest.fixture
def reads(monkeypatch):
    """Returns a function that runs a step, and counts how often the first key of each block is loaded."""
    backend("triton")
    from triton.runtime.interpreter import InterpreterBuilder

    load, addresses = InterpreterBuilder.create_masked_load, []

    def noted_load(builder, pointers, mask, *rest):
        addresses.append(pointers.data[mask.data.astype(bool)])
        return load(builder, pointers, mask, *rest)

    def count(layer, step):
        with monkeypatch.context() as patch:
            patch.setattr(InterpreterBuilder, "create_masked_load", noted_load)
            addresses.clear()
            out = step()
        keys = layer.cache.keys
        offsets = np.concatenate(addresses).astype(np.int64) - keys.data_ptr()
        firsts = offsets[(offsets >= 0) & (offsets < keys.nbytes) & (offsets % keys[0].nbytes == 0)]
        by_block = Counter((firsts // keys[0].nbytes).tolist())
        return out, lambda slot, position: by_block[int(layer.block_tables[slot, position // BLOCK_TOKENS])]

    return count


TWO_PREFIXES = [((4, 0, 2), 520), ((1, 5), 384)]


@interpreted
@pytest.mark.parametrize(
    ("name", "shape", "kv_dtype", "options", "decodes", "chunks"),
    [
        ("triton", SHAPE, None, {}, ending_at(530, 384, 700, 3, 520, 400), []),
        (
            "triton-fast",
            Shape(6, 2, 48),
            None,
            {"normed": True, "sinks": True},
            ending_at(530, 384, 700, 3, 520, 400),
            [],
        ),
        ("triton-fast", SHAPE, torch.int8, {"window": 450}, ending_at(530, 384, 700, 3, 520, 400), []),
        (
            "triton",
            Shape(7, 1, 16),
            torch.float8_e4m3fn,
            {"window": 450},
            [Span(5, 400, 401), Span(0, 530, 533), Span(1, 384, 386), Span(2, 700, 701), Span(4, 520, 523)],
            [Span(3, 2, 9)],
        ),
        (
            "triton-fast",
            SHAPE,
            None,
            {},
            [Span(5, 400, 401), Span(0, 530, 536), Span(1, 384, 386), Span(2, 700, 701), Span(4, 520, 521)],
            [Span(3, 2, 9)],
        ),
    ],
    ids=[
        "exact",
        "fused with norms and sinks",
        "fused with a window and int8",
        "exact drafts, a window and fp8",
        "drafts",
    ],
)
def test_each_prefix_is_read_once_and_changes_no_bit(reads, name, shape, kv_dtype, options, decodes, chunks):
    kernels = small_gpu(name, kv_dtype=kv_dtype)
    options = {"shape": shape, "dtype": kernels.dtype, **options}
    layer, apart, reference = (
        layer_before(each, decodes + chunks, TWO_PREFIXES, shared=shared, **options)
        for each, shared in [(kernels, True), (kernels, False), (oracle(kernels), True)]
    )

    def step(each):
        return each.step(decodes, chunks) if chunks else each.step_decodes(decodes)

    out, times_read = reads(layer, lambda: step(layer))

    assert_close(out, step(reference), kernels.dtype)
    assert torch.equal(out, step(apart))
    assert {times_read(4, position) for position in range(256, 512)} == {1}
    assert {times_read(1, position) for position in range(384)} == {1}


def test_shared_decodes_in_one_launch_rotate_by_their_own_rows_of_the_table():
    kernels, decodes = small_gpu("triton-fast"), ending_at(530, 520)

    def step(each):
        layer = layer_before(each, decodes, [((0, 1), 512)], dtype=kernels.dtype)
        batch = replace(make_batch(layer.block_tables, decodes), rotary_rows=ints([7, 90], each.device))
        return each.self_attention(layer.rows(decodes), layer.rotary, layer.cache, batch)

    assert_close(step(kernels), step(oracle(kernels)), kernels.dtype)


@interpreted
def test_a_shared_decode_equals_prefill_where_the_splits_wrap_around(reads):
    kernels, decodes = small_gpu("triton"), ending_at(4400, 4230)
    layer = layer_before(kernels, decodes, [((0, 1), 4224)])

    out, times_read = reads(layer, lambda: layer.step(decodes))

    assert times_read(0, 0) == times_read(0, 4223) == 1
    assert torch.equal(out, layer.step(chunks=decodes))


@interpreted
def test_a_large_group_reads_its_prefix_once_for_each_tile_of_rows(reads, monkeypatch):
    kernels, decodes = small_gpu("triton-fast"), ending_at(*range(384, 395))
    from ropeway.kernels.cuda import prefix_groups

    for limit, value in {"_DECODES_AT_ONCE": 4, "_LENGTHS_AT_ONCE": 2, "_ENTRIES_AT_ONCE": 8}.items():
        monkeypatch.setattr(prefix_groups, limit, type(getattr(prefix_groups, limit))(value))
    options = {"shape": Shape(7, 1, 16), "dtype": kernels.dtype}
    layer, reference = (
        layer_before(each, decodes, [(range(11), 384)], **options) for each in (kernels, oracle(kernels))
    )

    out, times_read = reads(layer, lambda: layer.step(decodes))

    assert {times_read(0, position) for position in range(384)} == {3}, "77 rows make three tiles of 32"
    assert_close(out, reference.step(decodes), kernels.dtype)


@interpreted
def test_a_short_preamble_that_all_have_does_not_hide_the_long_prefixes_behind_it(reads):
    decodes = ending_at(640, 641, 642, 643)
    layer = layer_before(small_gpu("triton-fast"), decodes, [(range(4), 128), ((0, 2), 640), ((1, 3), 640)])

    _, times_read = reads(layer, lambda: layer.step(decodes))

    assert [times_read(0, 0), times_read(0, 639), times_read(1, 639)] == [2, 1, 1]


@interpreted
@pytest.mark.parametrize(("multiprocessors", "prefix"), [(4, 512), (3, 128)], ids=["few decodes", "a short prefix"])
def test_nothing_is_shared_where_that_would_save_little(reads, multiprocessors, prefix):
    decodes = ending_at(prefix, prefix + 1, prefix + 2)
    layer = layer_before(small_gpu("triton-fast", multiprocessors), decodes, [(range(3), prefix)])

    _, times_read = reads(layer, lambda: layer.step(decodes))

    assert times_read(0, 0) == 3


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("name", ["triton", "triton-fast"])
def test_nan_in_one_sequence_reaches_no_other_that_shares_its_prefix(name):
    decodes = ending_at(400, 390, 384)
    layer = layer_before(small_gpu(name), decodes, [(range(3), 384)])
    sound = layer.step_decodes(decodes)
    own_block = layer.block_tables[0, 384 // BLOCK_TOKENS]
    layer.cache.keys[own_block] = layer.cache.values[own_block] = layer.qkv[0][400] = torch.nan

    out = layer.step_decodes(decodes)

    assert out[0].isnan().all()
    assert torch.equal(out[1:], sound[1:])


@interpreted
@pytest.mark.parametrize(("window", "most_rows"), [(None, 3), (500, 1)])
def test_any_tables_give_the_reference_s_result(reads, window, most_rows):
    """Some tables part and meet again, and entries that no token sees are stale or like another's."""
    draw, kernels = random.Random(0), small_gpu("triton-fast")
    starts = [draw.randrange(540, 640) for _ in range(6)]
    decodes = [Span(slot, start, start + draw.randint(1, most_rows)) for slot, start in enumerate(starts)]
    layers = [Layer(each, SHAPE, [700] * 6, dtype=kernels.dtype, window=window) for each in (kernels, oracle(kernels))]
    tables = layers[0].block_tables.clone()
    for slot, start, _ in decodes[1:]:
        tables[slot, : start // BLOCK_TOKENS] = tables[0, : start // BLOCK_TOKENS]
    tables[1, 22] = layers[0].block_tables[1, 22]
    for slot, start, _ in decodes if window else ():
        tables[slot, : draw.randint(0, (start + 1 - window) // BLOCK_TOKENS)] = STALE_BLOCK
    draw.shuffle(decodes)
    for layer in layers:
        layer.remember([Span(slot, 0, 700) for slot in range(6)])
        layer.block_tables = tables.to(layer.kernels.device)

    out, times_read = reads(layers[0], lambda: layers[0].step(decodes))

    assert_close(out, layers[1].step(decodes), kernels.dtype)
    assert times_read(0, 300) < len(decodes)


@interpreted
def test_a_compiled_step_finds_the_groups_once_for_its_layers_and_anew_for_each_padded_batch(reads, monkeypatch):
    kernels, decodes = small_gpu("triton-fast"), ending_at(390, 384, 400, 385)
    from ropeway.kernels.cuda import prefix_groups

    find, searches = prefix_groups._find, []
    monkeypatch.setattr(prefix_groups, "_find", lambda *arguments: searches.append(1) or find(*arguments))
    layer = layer_before(kernels, decodes, [(range(4), 384)])
    queries, batch = layer.store(decodes)
    expected = kernels.attention(queries, layer.cache, batch)
    step = kernels.compile(lambda each: [kernels.attention(queries, layer.cache, each) for _ in range(2)])
    padded = replace(make_batch(layer.block_tables, decodes), padded=True)
    searches.clear()

    for count in (4, 3):
        padded.counts.copy_(ints([count, 0], kernels.device))
        padded.query_starts.clamp_(max=count)
        outs, times_read = reads(layer, lambda: step(padded))
        assert times_read(0, 0) == 2
        assert_close(outs[1][:count], expected[:count].float(), kernels.dtype)

    assert len(searches) == 2
