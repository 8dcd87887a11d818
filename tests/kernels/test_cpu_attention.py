"""How the CPU's attention divides its keys among threads and shares them among sequences, with no change to a bit."""

import random
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from kernel_backends import assert_close, oracle
from packages import package

package("numba")

from ropeway.kernels.check.batches import Span, ints, make_batch, with_images
from ropeway.kernels.cpu import attention
from ropeway.kernels.cpu.attention_plan import END_RUN, FIRST_RUN, RUN_BLOCKS, SPLIT, WORDS, plan_attention
from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.interface import BLOCK_TOKENS, MAX_DECODE_ROWS, UnsupportedError
from ropeway.loadtest.selftest.attention_layer import Layer, Shape

SMOLLM = Shape(9, 3, 64)


class Watched(CpuKernels):
    """Keeps the last plan."""

    def __init__(self, threads):
        super().__init__(threads)
        self._launcher.launch = partial(self._watch, self._launcher.launch)

    def _watch(self, launch, kernel, tasks, *arguments, **options):
        launch(kernel, tasks, *arguments, **options)
        if kernel is plan_attention:
            plan, tokens, runs, task_count = arguments[:4]
            parts = plan[0].split([WORDS * tokens, WORDS * runs, WORDS * runs, task_count + 1])
            self.runs, self.jobs, self.tasks = parts[1].view(-1, WORDS), parts[2].view(-1, WORDS), parts[3].tolist()

    def blocks_read(self, kv_heads):
        """For each task, the blocks of one head that it reads."""
        jobs = self.jobs[: self.tasks[-1] // kv_heads]
        by_job = [int(self.runs[job[FIRST_RUN] : job[END_RUN], RUN_BLOCKS].sum()) for job in jobs]
        return [sum(by_job[item // kv_heads] for item in range(*ends)) for ends in pairwise(self.tasks)]


def filled(kernels, shape, spans, prefixes=(), window=None):
    """Each prefix is (slot, the slot whose first blocks it takes, how many). What no token sees holds NaN."""
    layer = Layer(kernels, shape, [span.end for span in sorted(spans)], dtype=torch.float32, window=window)
    for slot, owner, blocks in prefixes:
        layer.share(owner, [slot], blocks * BLOCK_TOKENS)
    for slot, start, _ in spans:
        layer.remember([Span(slot, max(0, start + 1 - window) if window else 0, start)])
    return layer


def random_batch(generator):
    """Sequences that branch from one another at any block, in any order."""
    starts = [generator.choice([1, SPLIT - 1, SPLIT, 2 * SPLIT - 2, generator.randrange(1, 1100)]) for _ in range(7)]
    prefixes = []
    for slot in range(1, len(starts)):
        owner = generator.randrange(slot)
        most = min(starts[slot], starts[owner]) // BLOCK_TOKENS
        prefixes.append((slot, owner, generator.choice([most, most, generator.randint(0, most)])))
    spans = [Span(slot, start, start + generator.choice([1, 1, 4])) for slot, start in enumerate(starts)]
    generator.shuffle(spans)
    return spans[:5], [span._replace(end=span.start + generator.randint(1, 40)) for span in spans[5:]], prefixes


@pytest.mark.parametrize("kv_dtype", [None, torch.int8], ids=["float16", "int8"])
@pytest.mark.parametrize("seed", range(12))
def test_a_token_has_its_own_bits_whatever_shares_its_keys_and_however_many_threads_divide_them(
    seed, kv_dtype, monkeypatch
):
    decodes, chunks, prefixes = random_batch(random.Random(seed))
    spans, window = decodes + chunks, [None, None, 600, 40][seed % 4]
    shape = [Shape(6, 2, 32), Shape(2, 2, 80), Shape(7, 1, 16)][seed % 3]
    backends = [CpuKernels(threads, kv_dtype=kv_dtype) for threads in (1, 2, 16)]

    results = [filled(kernels, shape, spans, prefixes, window).step(decodes, chunks) for kernels in backends]

    reference = filled(oracle(backends[0]), shape, spans, prefixes, window).step(decodes, chunks)
    assert_close(results[0], reference, torch.float16)
    monkeypatch.setattr(attention, "_PARTIAL_FLOATS", 0)  # No job is divided.
    layer = filled(backends[0], shape, spans, prefixes, window)
    results.append(layer.step(decodes, chunks))
    alone = torch.cat([layer.step([Span(slot, at, at + 1)]) for slot, start, end in spans for at in range(start, end)])
    assert all(torch.equal(result, alone) for result in results)


@pytest.mark.parametrize("kv_dtype", [None, torch.int8], ids=["float16", "int8"])
@pytest.mark.parametrize("window", [None, 100])
def test_sinks_and_images_change_no_bit_however_many_threads_divide_the_keys(window, kv_dtype):
    """The image is longer than a split, so its first token sees two splits beyond its own."""
    decodes, chunks, image = [Span(0, 900, 901)], [Span(1, 240, 540)], Span(1, 250, 530)

    def attend(kernels):
        layer = filled(kernels, Shape(4, 2, 32), decodes + chunks, [(1, 0, 15)], window)
        queries, batch = layer.store(decodes, chunks)
        options = replace(layer.options, sinks=torch.tensor([1.0, 7.0, -2.0, 4.0]))
        return kernels.attention(queries, layer.cache, with_images(batch, [image]), options)

    backends = [CpuKernels(threads, kv_dtype=kv_dtype) for threads in (1, 16)]

    one, many = map(attend, backends)

    assert torch.equal(one, many)
    assert_close(one, attend(oracle(backends[0])), torch.float16)


@pytest.mark.parametrize("threads", [1, 16])
def test_each_prefix_is_read_once_for_all_of_the_sequences_that_share_it(threads):
    """Even slots share one prefix and odd slots another. Slots 4 and 10 then go on together for one more split."""
    kernels, blocks = Watched(threads), SPLIT // BLOCK_TOKENS
    decodes = [Span(slot, 3 * SPLIT + 5, 3 * SPLIT + 6) for slot in range(12)]
    prefixes = [*((slot, slot % 2, 2 * blocks) for slot in range(2, 12)), (10, 4, 3 * blocks)]

    filled(kernels, SMOLLM, decodes, prefixes).step(decodes)

    distinct = 2 * 2 * blocks + 11 * blocks + 12
    assert sum(kernels.blocks_read(SMOLLM.kv_heads)) == SMOLLM.kv_heads * distinct


@pytest.mark.parametrize(
    ("shape", "span"),
    [
        (SMOLLM, Span(0, 6999, 7000)),
        (Shape(32, 8, 16), Span(0, 2047, 2048)),
        (Shape(8, 1, 16), Span(0, 19_990, 20_000)),
        (SMOLLM, Span(0, 2000, 2192)),
    ],
    ids=["a decode", "eight KV heads", "drafts and one KV head", "a chunk"],
)
def test_one_stream_with_the_keys_for_it_gives_work_to_each_of_64_threads(shape, span):
    kernels = Watched(64)
    layer = filled(kernels, shape, [span])

    layer.step(**{"chunks" if span.end - span.start > MAX_DECODE_ROWS else "decodes": [span]})

    reads = kernels.blocks_read(shape.kv_heads)
    shares = torch.tensor(reads).view(64, -1).sum(dim=1)
    assert sum(map(bool, reads)) >= 64
    assert shares.max() <= sum(reads) / 64 + max(reads)


def test_nan_in_one_sequence_reaches_none_that_shares_its_prefix():
    decodes, prefixes = [Span(slot, 300, 301) for slot in range(3)], [(1, 0, 18), (2, 0, 18)]
    layer = filled(CpuKernels(2), SMOLLM, decodes, prefixes)
    clean = layer.step(decodes)
    layer.qkv[1][300] = torch.nan

    out = layer.step(decodes)

    assert out[1].isnan().all()
    assert torch.equal(out[[0, 2]], clean[[0, 2]])


def test_splits_whose_scores_are_far_apart_merge_to_the_reference():
    """Keys of 30 times the usual size give scores in the hundreds. Float32 then rounds a score by 10**-4 at most."""
    kernels, decodes = CpuKernels(2), [Span(0, 4 * SPLIT, 4 * SPLIT + 8)]
    results = []
    for each in (kernels, oracle(kernels)):
        layer = Layer(each, Shape(2, 1, 32), [decodes[0].end], dtype=torch.float32)
        layer.rotary = torch.cat([torch.ones(len(layer.rotary), 16), torch.zeros(len(layer.rotary), 16)], dim=1)
        layer.qkv[0][SPLIT : 2 * SPLIT, 64:96] *= 30
        layer.qkv[0] = layer.qkv[0].half().float()  # The cache then rounds nothing.
        results.append(layer.run(decodes))

    torch.testing.assert_close(*results, rtol=0, atol=5e-4)


@pytest.mark.parametrize("rows", [[], [0, 40, 7]], ids=["none", "some"])
def test_the_last_layer_attends_only_for_the_rows_that_sample(rows):
    kernels, decodes, chunks = Watched(2), [Span(0, 300, 301)], [Span(1, 500, 600)]
    layer = filled(kernels, SMOLLM, decodes + chunks)
    queries, batch = layer.store(decodes, chunks)
    every_row = kernels.attention(queries, layer.cache, batch)

    batch = replace(batch, sample_rows=ints(rows, kernels.device), attends_for_samples=True)
    out = kernels.attention(queries, layer.cache, batch)

    assert torch.equal(out[rows], every_row[rows])
    assert sum(kernels.blocks_read(SMOLLM.kv_heads)) == (SMOLLM.kv_heads * (19 + 34) if rows else 0)


def test_a_recorded_step_follows_the_positions_and_tables_of_each_replay():
    kernels, decodes = CpuKernels(2), [Span(0, 700, 701), Span(1, 600, 601)]
    layer = filled(kernels, SMOLLM, decodes, [(1, 0, 33)])
    queries, long = layer.store(decodes)
    batch = make_batch(layer.block_tables, [Span(0, 3, 4), Span(1, 9, 10)])
    step = kernels.compile(lambda batch: kernels.attention(queries, layer.cache, batch))
    step(batch)

    batch.positions.copy_(long.positions)

    assert torch.equal(step(batch), kernels.attention(queries, layer.cache, long))


def test_a_head_that_is_too_wide_is_refused():
    with pytest.raises(UnsupportedError, match=r"head_dim is 528, but .* up to 512"):
        CpuKernels(1).check_attention(1, 1, 528)
