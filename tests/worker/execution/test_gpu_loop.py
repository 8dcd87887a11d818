"""What the worker does on a GPU, as far as a CPU can show it: padding, replay, overlap and warm-up."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from checkpoints import save_llama
from fake_model import History, run_to_end
from kernel_backends import backend

from ropeway.kernels.check.batches import Span, make_batch
from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.worker.engine import Engine
from ropeway.worker.execution.buckets import MAX_PADDED_CHUNKS, decode_buckets, prefill_buckets
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.execution.warm_up import warm_up_every_size
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.scheduler import Scheduler
from ropeway.worker.scheduling.sequence import Request, Sampling


def engine_of(folder, kernels, slots=8, budget=32, blocks=40, depth=2, padded=True):
    """The CPU back end replays a recorded step at fixed addresses, as a CUDA graph does."""
    limits = Limits(slots, budget, blocks, 16, headroom_tokens=1)
    model = Decoder(read_config(folder), Safetensors(folder), kernels)
    runner = ModelRunner(model, limits, decode_buckets(slots) if padded else ())
    for layer in runner.caches:
        layer.keys.fill_(torch.nan)
        layer.values.fill_(torch.nan)
    return Engine(Scheduler(limits), runner, lambda: 0.0, depth)


def requests_of(lengths, **sampling):
    draw = random.Random(0)
    return [
        Request(
            (b"", n), tuple(draw.choices(range(256), k=prompt)), output, Sampling(258, n, top_logprobs=3, **sampling)
        )
        for n, (prompt, output) in enumerate(lengths)
    ]


def watch_batches(runner):
    forward, batches = runner.forward, []
    runner.forward = lambda batch: batches.append(batch) or forward(batch)
    return batches


@pytest.mark.parametrize("most", [1, 2, 5, 8, 100, 256, 4096])
def test_buckets_cover_every_size_with_little_waste(most):
    buckets = decode_buckets(most)

    assert (buckets[0], buckets[-1]) == (1, most)
    assert all(0 < high - low <= max(min(low, 8), low // 8) for low, high in pairwise(buckets))
    assert len(buckets) < 64


@pytest.mark.parametrize(("slots", "budget"), [(1, 1), (1, 8192), (5, 20), (100, 700), (256, 8192), (1024, 8192)])
def test_prefill_buckets_hold_every_batch_up_to_2048_tokens_with_little_waste(slots, budget):
    buckets, draw = prefill_buckets(Limits(slots, budget, 1, 16)), random.Random(0)

    for tokens in range(1, min(budget, 2048) + 1):
        sequences = draw.choice([min(slots, tokens), draw.randint(1, min(slots, tokens))])
        chunks = draw.randint(1, min(sequences, MAX_PADDED_CHUNKS))
        bucket = next(each for each in buckets if each.holds(tokens, sequences - chunks, chunks))
        assert bucket.tokens - tokens < max(64, tokens / 8)
        assert bucket.sequences <= min(max(64, 2 * sequences - 1), slots)
    assert buckets[-1].tokens == min(budget, 2048)
    assert len(buckets) <= 120


def test_a_full_bucket_pads_its_samples_without_touching_a_live_slot(tiny):
    requests = requests_of([(16, 12), (47, 12), (3, 12)], temperature=1.0, frequency_penalty=2.0)
    engine = engine_of(tiny, CpuKernels(2), budget=16)
    batches = watch_batches(engine.runner)

    padded = run_to_end(engine, requests)

    assert (len(batches[0].token_ids), len(batches[0].sample_rows)) == (16, 8)
    assert padded.outputs == run_to_end(engine_of(tiny, CpuKernels(2), padded=False), requests).outputs


@pytest.mark.parametrize("operation", [lambda x: x * 2, lambda x: x.zero_(), lambda x: x.sum().item()])
def test_the_cpu_refuses_to_compile_a_step_that_computes_with_torch(operation):
    kernels, x, tables = CpuKernels(1), torch.ones(2, 16), torch.zeros(1, 1, dtype=torch.int32)

    def step(batch):
        rows = kernels.take(x, batch.slots)
        return operation(rows) if batch.decodes else rows

    compiled = kernels.compile(step)
    compiled(make_batch(tables, chunks=[Span(0, 0, 1)]))

    with pytest.raises(RuntimeError, match="only the back end's kernels can be replayed"):
        compiled(make_batch(tables, decodes=[Span(0, 1, 2)]))


def test_a_batch_with_more_chunks_than_a_graph_holds_is_not_padded(tiny):
    requests = requests_of([(1, 2)] * (MAX_PADDED_CHUNKS + 1))
    engine = engine_of(tiny, CpuKernels(2), slots=40, budget=64, blocks=80)
    batches = watch_batches(engine.runner)

    history = run_to_end(engine, requests)

    assert [batch.padded for batch in batches] == [False, True]
    assert history.outputs == run_to_end(engine_of(tiny, CpuKernels(2), padded=False), requests).outputs


def test_padding_a_replay_of_eight_rows_down_to_five_writes_no_live_position(tiny):
    engine = engine_of(tiny, CpuKernels(2), blocks=16, depth=1)
    batches, history = watch_batches(engine.runner), History()
    for request in requests_of([(3, 2)] * 3 + [(3, 9)] * 5):
        engine.scheduler.submit(request)
    history.step(engine)
    history.step(engine)
    engine.runner.caches[0].values[16] = torch.nan  # The padded prefill has written there already.
    before = engine.runner.caches[0].values.clone()

    history.step(engine)

    changed = (engine.runner.caches[0].values.nan_to_num(9) != before.nan_to_num(9)).any(3).any(1).nonzero().tolist()
    assert batches[1].layout() == batches[2].layout()
    assert changed == [[block, 4] for block in range(3, 8)] + [[16, 0]]


def test_after_the_warm_up_no_batch_is_new_and_no_block_is_touched(tiny):
    engine = engine_of(tiny, CpuKernels(2), slots=20)
    batches = watch_batches(engine.runner)
    warm_up_every_size(engine.runner)
    warmed_up, pool = list(batches), engine.runner.caches[0].keys[:-1].clone()

    run_to_end(engine, requests_of([(2, 10 + n) for n in range(20)]))

    served = batches[len(warmed_up) :]
    assert {b.decodes for b in served if not b.longest_chunk} == set(decode_buckets(20))
    assert any(b.longest_chunk for b in served)
    assert {b.layout() for b in served} <= {b.layout() for b in warmed_up}
    for size in (lambda b: len(b.token_ids), lambda b: len(b.sample_rows) or 1):
        assert {(size(b) - 1).bit_length() for b in served} <= {(size(b) - 1).bit_length() for b in warmed_up}
    assert pool.isnan().all()


def test_stops_cancels_and_preemptions_that_land_between_launch_and_commit_change_no_token(tiny):
    draw = random.Random(1)
    requests = requests_of([(draw.randint(1, 40), 90) for _ in range(40)], temperature=1.0, frequency_penalty=0.5)
    requests = [replace(r, stop_token_ids=frozenset(range(4)), min_tokens=5) for r in requests]
    alone = run_to_end(engine_of(tiny, CpuKernels(2), slots=1, depth=1, padded=False), requests)
    engine, history, cancelled = engine_of(tiny, CpuKernels(2), blocks=20), History(), {}
    for request in requests:
        engine.scheduler.submit(request)

    while not engine.idle:
        history.step(engine)
        if len(engine.scheduler) and draw.random() < 0.02:
            key = draw.choice(list(engine.scheduler)[:8])
            engine.scheduler.cancel(key)
            cancelled[key[1]] = len(history.outputs.get(key[1], []))

    assert min(len(cancelled), len(history.preempted), sum(len(out) < 90 for out in alone.outputs.values())) >= 3
    for number, output in alone.outputs.items():
        assert history.outputs.get(number, []) == output[: cancelled.get(number)]
        assert history.logprobs.get(number, []) == alone.logprobs[number][: cancelled.get(number)]


@pytest.mark.parametrize("name", ["triton", "triton-fast"])
def test_the_whole_loop_on_the_triton_kernels_matches_transformers(tmp_path, name):
    oracle, kernels = save_llama(tmp_path), backend(name)
    requests = requests_of([(20, 3), (3, 5), (14, 5), (1, 5)])

    history = run_to_end(engine_of(tmp_path, kernels, slots=4, budget=24), requests)

    for number, request in enumerate(requests):
        with torch.no_grad():
            logits = oracle(torch.tensor([[*request.prompt, *history.outputs[number][:-1]]])).logits[0]
        for ours, expected in zip(history.logprobs[number], logits[-request.max_tokens :].log_softmax(-1), strict=True):
            tolerance = 16 * torch.finfo(kernels.dtype).eps
            torch.testing.assert_close(torch.tensor(ours.top_logprobs), expected[ours.top_ids], atol=tolerance, rtol=0)
