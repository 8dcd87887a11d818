"""Whole workers, whose rank 0 sends its steps to the others. The ranks are threads."""

import queue
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import Pipe

import pytest
import torch
from adapters import save_adapter
from checkpoints import GPT2, save_llama
from fake_model import run_to_end
from model_oracle import load
from thread_ranks import on_ranks

from ropeway.hub.download import model_folder
from ropeway.worker.parallel.steps import Leader, follow
from ropeway.worker.scheduling.sequence import Key, Request, Sampling
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.preparation import prepare
from ropeway.worker.startup.start import worker_of


@contextmanager
def split(folder, size, **settings):
    """Yields the worker, and every rank's runner."""
    settings = WorkerSettings(**{"device": "cpu", "threads": 1, "kv_cache_tokens": 4096} | settings)
    pipes, ready = [Pipe() for _ in range(size - 1)], queue.Queue()

    def run(ranks):
        prepared = prepare(folder, settings, ranks)
        ready.put(prepared)
        if ranks.rank:
            with suppress(EOFError, OSError):
                follow(prepared.runner, Leader(pipes[ranks.rank - 1][1]), torch.float16)

    thread = threading.Thread(target=on_ranks, args=(size, run))
    thread.start()
    try:
        every = sorted((ready.get(timeout=200) for _ in range(size)), key=lambda each: each.model.ranks.rank)
        yield worker_of(every[0], [ours for ours, _ in pipes]), [each.runner for each in every]
    finally:
        for ours, _ in pipes:
            ours.close()
        thread.join()


def bits(worker, requests):
    history = run_to_end(worker.engine, requests)
    return history.outputs, history.logprobs


def test_a_real_model_gives_the_same_bits_on_one_two_and_four_ranks_so_a_stream_can_move():
    folder, sampling = model_folder(GPT2, text=False, weights=True), Sampling(50257, 3, 0.8, top_logprobs=20)
    request = Request(Key(b"", 0), (464, 3139, 286, 4881, 318, 50256, 40000), 6, sampling)
    one = load(folder, max_context_tokens=64)
    outputs, logprobs = bits(one, [request])

    with split(folder, 2, max_context_tokens=64) as (two, _):
        assert bits(two, [request]) == (outputs, logprobs)
    with split(folder, 4, max_context_tokens=64) as (four, _):
        assert bits(four, [replace(request, output=tuple(outputs[0][:2]))]) == (outputs, {0: logprobs[0][2:]})
    assert one.fingerprint == two.fingerprint == four.fingerprint


@pytest.mark.parametrize("preemption", ["recompute", "swap"])
def test_a_crowd_with_preemption_and_a_draft_model_changes_no_bit(tiny, preemption):
    sampling = Sampling(258, temperature=1.0, repetition_penalty=1.1, top_logprobs=2)
    requests = [
        Request(Key(b"", n), tuple(range(9 * n + 1)), 90, replace(sampling, seed=n), speculate=True) for n in range(2)
    ]
    alone = bits(load(tiny, max_num_seqs=1, speculation="off"), requests)

    with split(tiny, 2, draft_model=str(tiny), preemption=preemption, kv_cache_tokens=160) as (worker, _):
        history = run_to_end(worker.engine, requests)

    assert history.preempted
    assert worker.engine.totals.accepted_tokens
    assert (history.outputs, history.logprobs) == alone


def test_followers_get_an_adapter_at_its_first_use_and_drop_it_after_rank_0_has(tmp_path):
    save_adapter(tmp_path / "a", save_llama(tmp_path))
    request = Request(Key(b"", 0), (1, 2), 2, Sampling(258))

    with split(tmp_path, 2, lora=(f"a={tmp_path}/a",)) as (worker, (leader, follower)):
        [digest] = leader.adapters.weights
        assert not follower.adapters.weights
        bits(worker, [replace(request, adapter=worker.adapters.take(request.key, digest))])
        assert torch.equal(
            *(
                part.view(torch.int16)
                for part in (*follower.adapters.weights[digest], leader.adapters.weights[digest][1])
            )
        )

        leader.adapters.weights.clear()
        bits(worker, [request])
        assert not follower.adapters.weights
