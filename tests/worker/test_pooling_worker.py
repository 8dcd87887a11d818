"""Starts workers of tiny real models that embed or score, and runs them as a server does."""

import random
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from checkpoints import edit_weights
from families import TYPICAL
from peers import Peer
from pooling_checkpoints import save_decoder_classifier, save_embedder, save_encoder
from pooling_requests import pooling_request, run_pooling

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.errors import UnsupportedError
from ropeway.protos import inference_pb2
from ropeway.worker.health import Health
from ropeway.worker.link.transport import Transport
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.start import start

MODELS = {
    "encoder": lambda folder: save_encoder(folder, "bert"),
    "last token": lambda folder: save_embedder(folder, "qwen3", "lasttoken"),
    "every token": lambda folder: save_embedder(folder, "llama", ("weightedmean", "max")),
    "windows": lambda folder: save_decoder_classifier(folder, "gemma3_text", **TYPICAL["gemma3_text"]),
    "recurrent": lambda folder: save_decoder_classifier(folder, "qwen3_5_text", **TYPICAL["qwen3_5_text"]),
}
_rng = random.Random(0)
_QUERY = _rng.choices(range(1, 250), k=70)
INPUTS = [_QUERY[:shared] + _rng.choices(range(1, 250), k=own) for shared, own in [(70, 50), (0, 1), (70, 9), (64, 1)]]
GOOD = {"prompt": [1, 2, 3], "pooling": {"lengths": [2, 1]}, "weight": 1}


def worker_of(folder, **settings):
    return start(folder, WorkerSettings(**{"device": "cpu", "threads": 1, "kernel_check": False} | settings))


def vectors_of(worker, inputs):
    [vectors] = run_pooling(worker.engine, [pooling_request(0, inputs)]).values()
    return vectors


def next_with(peer, field):
    """Skip the frames that only tell of the load, as when an earlier test's router has gone."""
    while not getattr(iteration := peer.receive().iteration, field):
        pass
    return iteration


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    save_encoder(folder)
    return folder


@pytest.fixture(scope="module")
def address(encoder, tmp_path_factory):
    address = f"ipc://{tmp_path_factory.mktemp('link')}/worker"
    health = Health(time.monotonic, stall_timeout=60, drain_timeout=60)
    thread = threading.Thread(target=Transport(address, worker_of(encoder), "", health).serve)
    thread.start()
    yield address
    health.drain()
    thread.join()


@pytest.fixture
def peer(address):
    peer = Peer(address)
    with peer.socket:
        yield peer


@pytest.mark.parametrize("kind", MODELS)
def test_a_result_has_the_same_bits_alone_in_a_crowd_cached_and_at_any_budget(tmp_path, kind):
    MODELS[kind](tmp_path)
    uncached = worker_of(tmp_path, prefix_cache=False)
    alone = np.concatenate([vectors_of(uncached, [each]) for each in INPUTS])

    for budget in (7, 50):
        worker = worker_of(tmp_path, max_num_batched_tokens=budget)
        requests = [pooling_request(number, INPUTS, tenant=tenant) for number, tenant in enumerate("aba")]
        results = run_pooling(worker.engine, requests)

        assert [results[request.key].tobytes() for request in requests] == [alone.tobytes()] * 3
        was_spared = worker.engine.computed_tokens < 3 * sum(map(len, INPUTS))
        assert was_spared == (kind in ("last token", "windows"))
        assert worker.fingerprint == uncached.fingerprint


@pytest.mark.parametrize("kind", ["encoder", "last token"])
def test_a_result_with_nan_fails_only_its_own_request(tmp_path, kind):
    def spoil(tensors):
        [table] = [each for name, each in tensors.items() if "word_embeddings" in name or "embed_tokens" in name]
        table[255] = float("nan")

    MODELS[kind](tmp_path)
    edit_weights(tmp_path, spoil)
    worker = worker_of(tmp_path, prefix_cache=False)
    alone = vectors_of(worker, INPUTS[1:])
    requests = [
        pooling_request(number, inputs) for number, inputs in enumerate([INPUTS[1:], [[255] * 40, [5]]] * 2, start=1)
    ]

    results = run_pooling(worker.engine, requests)

    assert [results[request.key] for request in requests[1::2]] == [None, None]
    assert [results[request.key].tobytes() for request in requests[::2]] == [alone.tobytes()] * 2


@pytest.mark.parametrize(("method", "save"), [("logits", save_decoder_classifier), ("pool", MODELS["every token"])])
def test_a_decoders_kernel_that_is_one_percent_off_stops_the_start_by_name(tmp_path, monkeypatch, method, save):
    save(tmp_path)
    right = getattr(CpuKernels, method)
    monkeypatch.setattr(CpuKernels, method, lambda *arguments: right(*arguments) * 1.01)

    with pytest.raises(UnsupportedError, match=f"the kernel {method} failed its check"):
        worker_of(tmp_path, kernel_check=True)


def test_a_model_that_gives_only_nan_does_not_start(tmp_path):
    save_encoder(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors["embeddings.LayerNorm.bias"].fill_(float("nan")))

    with pytest.raises(UnsupportedError, match="results hold NaN"):
        worker_of(tmp_path)


@pytest.mark.parametrize(
    "given",
    [
        {"speculation": "lookup"},
        {"draft_model": "other"},
        {"lora": ("a=b",)},
        {"lora_file": Path("adapters")},
        {"tensor_parallel_size": 2},
        {"preemption": "swap"},
        {"kv_host_gib": 1},
        {"kv_disk": Path("blocks")},
        {"target_itl_ms": 50},
        {"batching": "static"},
    ],
    ids=str,
)
def test_a_flag_that_only_generation_can_use_is_refused_by_name(encoder, given):
    [name] = given

    with pytest.raises(UnsupportedError, match=f"^--{name.replace('_', '-')} is for a model that generates text"):
        worker_of(encoder, **given)


def test_an_encoder_has_no_cache_whatever_the_flags_say_of_one(encoder):
    worker = worker_of(encoder, kv_cache_tokens=16, kv_dtype="int8", kv_host_gib=0, speculation="off")

    assert (worker.engine.scheduler.limits.pool_tokens, worker.max_context_tokens) == (0, 128)
    assert worker.fingerprint == worker_of(encoder).fingerprint


def test_a_router_hears_of_the_task_and_gets_vectors_with_the_load(encoder, peer):
    peer.send(submit={"id": 7, **GOOD})
    iteration = next_with(peer, "vectors")

    assert (peer.welcome.task, peer.welcome.width) == (inference_pb2.TASK_EMBED, 64)
    [vectors] = iteration.vectors
    assert (list(iteration.started), vectors.id, list(vectors.indexes)) == ([7], 7, [0, 1])
    assert vectors.values == vectors_of(worker_of(encoder), [[1, 2], [3]]).tobytes()
    assert (iteration.load.running, iteration.load.received) == (0, 7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pooling": None, "max_tokens": 1, "vocab_size": 9}, "cannot generate text"),
        ({"grammar": {}}, "cannot generate text"),
        ({"prompt": [1, 2, 259]}, "outside the model's vocabulary"),
        ({"prompt": [1] * 129, "pooling": {"lengths": [129]}}, "129 tokens exceeds the worker's context of 128"),
        ({"prompt": [], "pooling": {}}, "do not fit"),
        ({"pooling": {"lengths": [2, 2]}}, "do not fit"),
        ({"pooling": {"lengths": [3, 0]}}, "do not fit"),
        ({"pooling": {"lengths": [2, 1], "first_segments": [1]}}, "do not fit"),
        ({"pooling": {"lengths": [2, 1], "first_segments": [3, 1]}}, "do not fit"),
        ({"pooling": {"lengths": [2, 1], "unpooled_tokens": 1}}, "do not fit"),
        ({"weight": 0}, "out of range"),
    ],
)
def test_a_request_that_can_never_run_is_refused_and_the_next_one_runs(peer, change, message):
    peer.send(submit={"id": 1, **GOOD, **change})
    [failure] = next_with(peer, "failures").failures
    peer.send(submit={"id": 2, **GOOD})

    assert (failure.id, failure.kind) == (1, failure.INVALID)
    assert message in failure.message
    assert [vectors.id for vectors in next_with(peer, "vectors").vectors] == [2]
