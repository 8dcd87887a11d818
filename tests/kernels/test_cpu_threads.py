"""Any number of threads gives the same bits, and a pool's helpers end with it."""

import gc
import random
import threading
from dataclasses import replace

import pytest
import torch
from kernel_backends import assert_close, oracle
from kernel_sampling import random_row, sample
from packages import package

package("numba")

import kernel_digests

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.interface import LoraRows
from ropeway.kernels.lora import Replacement, Segments, Update, pack_adapter, tiles_of


@pytest.fixture(scope="module")
def few_and_many():
    return CpuKernels(1), CpuKernels(64)


@pytest.mark.parametrize("name", ["bf16 linear", "bf16 experts", "DeltaNet"])
def test_64_threads_give_the_bits_of_two(name, monkeypatch):
    expected = kernel_digests.digest(name)
    monkeypatch.setattr(kernel_digests, "CpuKernels", lambda _, **options: CpuKernels(64, **options))

    assert kernel_digests.digest(name) == expected


@pytest.mark.parametrize("format", [None, "int8", "int4", "fp8"])
def test_a_layer_of_several_stretches_has_the_results_of_the_reference(format):
    kernels, x = CpuKernels(2, quantize=format), torch.randn(3, 2100)
    weight = torch.randn(40, 2100).bfloat16()

    actual = kernels.linear(kernels.gated(x, x.flip(1), "silu"), kernels.pack(weight))

    expected = (x * torch.nn.functional.silu(x.flip(1))) @ weight.float().T
    assert (actual - expected).norm() < {None: 1e-5, "int8": 0.02, "int4": 0.12, "fp8": 0.05}[format] * expected.norm()


def test_rows_of_several_stretches_have_the_results_of_the_reference():
    cpu, x, scores = CpuKernels(2), torch.randn(6, 2100), torch.randn(3, 5)
    ids = torch.tensor([5, 0, 3], dtype=torch.int32)

    def results(kernels):
        combined = kernels.combine(x, kernels.route(scores, 2, True), x[:3], scores[:, :1])
        looked_up = kernels.embed(ids, kernels.pack(x.bfloat16())), kernels.take(x, ids)
        return combined, *looked_up, kernels.scale(x, 3), kernels.activate(x, "gelu"), kernels.pad(x, 1000)[:, :2100]

    for actual, expected in zip(results(cpu), results(oracle(cpu)), strict=True):
        assert_close(actual, expected, torch.float32)


def test_threads_that_share_a_row_of_logits_give_the_bits_of_one(few_and_many):
    rng, vocab = random.Random(0), 20_011
    for number in range(16):
        logits = (3 * torch.randn(2, vocab)).round(decimals=number % 3)  # Some have many equal logits.
        rows = [replace(random_row(rng, each), top_logprobs=5) for each in logits]
        if number % 2:
            rows[0] = replace(rows[0], allowed=tuple(rng.sample(range(vocab), 3000)))
            rows[1] = replace(rows[1], vocab_size=rng.randrange(5, vocab), top_k=rng.choice([0, 2, 70]))
        if number == 0:
            logits[0, -1] = torch.nan

        (one, one_table), (many, many_table) = (sample(kernels, logits, rows) for kernels in few_and_many)

        assert many.tokens.tolist() == one.tokens.tolist()
        assert torch.equal(many_table.token_stats, one_table.token_stats)
        sound = one.tokens >= 0
        assert sound.tolist() == [number != 0, True]
        assert torch.equal(many.logprobs[sound], one.logprobs[sound])
        assert torch.equal(many.top_ids[sound, :5], one.top_ids[sound, :5])
        assert torch.equal(many.top_logprobs[sound, :5], one.top_logprobs[sound, :5])


def test_threads_that_share_an_adapter_give_the_bits_of_one(few_and_many):
    replacement = Replacement(torch.tensor([3, 9]), torch.randn(2, 100))
    updates = [Update(first, torch.randn(rank, 100), torch.randn(150, rank)) for first, rank in [(0, 40), (150, 8)]]
    pool = pack_adapter([replacement, *updates], torch.float16)
    rows = LoraRows(pool, torch.tensor(list(tiles_of(0, range(1, 20))), dtype=torch.int32))
    x, ids, results = torch.randn(20, 100), torch.arange(20, dtype=torch.int32), []

    for kernels in few_and_many:
        out, embeddings = torch.zeros(20, 300), x.clone()
        kernels.add_lora(out, x, Segments(1, total=2, widest=150), rows)
        kernels.adapt_embeddings(embeddings, ids, 0, rows)
        results.append(torch.cat([out, embeddings - x], dim=1))

    assert results[0][1:].all()
    assert torch.equal(*results)


def test_the_helpers_end_with_their_pool():
    before = set(threading.enumerate())
    kernels = CpuKernels(8)
    kernels.activate(torch.randn(8, 8), "gelu")
    helpers = set(threading.enumerate()) - before

    del kernels
    gc.collect()

    assert len(helpers) == 7
    for helper in helpers:
        helper.join(timeout=30)
        assert not helper.is_alive()
