"""A worker's start and its launches at the shape of Llama-3.1-8B, on a stand-in for the GPU that holds no data."""

import json
import random
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch
from checkpoints import save_byte_tokenizer
from fake_cuda import H100_BYTES, fake_cuda
from fake_model import History, with_free_drafts
from kernel_backends import HAS_GPU

from ropeway.kernels.cuda.backend import CudaKernels
from ropeway.kernels.interface import UnsupportedError
from ropeway.loadtest.selftest.masking import ScriptedMaskRunner
from ropeway.loadtest.selftest.scales import FULL
from ropeway.worker.execution.warm_up import warm_up
from ropeway.worker.scheduling.sequence import Adapter, Request, Sampling, Scoring
from ropeway.worker.settings import CUDA_CONTEXT_BYTES, WorkerSettings
from ropeway.worker.speculation.lookup import Lookup
from ropeway.worker.startup import pool_size
from ropeway.worker.startup.start import start

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the stand-in needs Triton's interpreter")
CONFIG = FULL.large_model
GIB = 1 << 30
SHARING = ("_choose_prefixes", "_form_groups", "_attend_prefixes")


@contextmanager
def started(folder, memory_bytes, config=CONFIG, layers=CONFIG["num_hidden_layers"], **settings):
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    with fake_cuda(memory_bytes, meta=True) as gpu:
        yield gpu, start(folder, WorkerSettings("cuda", random_weights=True, **settings)).engine


def serve(gpu, engine, lengths, iterations, **fields):
    """Submit requests of these prompt and output lengths, and return what the GPU is then asked."""
    draw, history = random.Random(0), History()
    gpu.history.clear()
    for number, (prompt, output) in enumerate(lengths):
        tokens = tuple(draw.choices(range(CONFIG["vocab_size"]), k=prompt))
        engine.scheduler.submit(Request((b"", number), tokens, output, Sampling(CONFIG["vocab_size"]), **fields))
    for _ in range(iterations):
        history.step(engine)
    return gpu.history


def busy_lengths(requests):
    draw = random.Random(1)
    return [(draw.randint(1, 60), draw.randint(1, 40)) for _ in range(requests)]


@pytest.fixture(scope="module")
def on_an_h100(tmp_path_factory):
    """The limits that a worker chooses, its peak memory, and what a busy stretch asks of the GPU, with four layers."""
    with started(tmp_path_factory.mktemp("model"), H100_BYTES, layers=4) as (gpu, engine):
        events = serve(gpu, engine, busy_lengths(700), iterations=30)
        return engine.scheduler.limits, gpu.used_bytes, events


def test_an_h100_gets_512_slots_and_fills_its_share_of_memory(on_an_h100):
    limits, used_bytes, _ = on_an_h100

    assert limits.max_num_seqs == 512
    assert 0.89 <= used_bytes / H100_BYTES <= 0.901
    assert limits.blocks * limits.block_tokens > 60 * GIB // (4 * 4096), (
        "with 3.6 GiB of weights, all else takes under 8"
    )


def test_a_worker_on_a_shared_gpu_keeps_to_its_part_whatever_the_others_hold(tmp_path):
    flags = {"layers": 1, "max_num_seqs": 4, "max_num_batched_tokens": 16, "cuda_graphs": False, "gpu_memory_gib": 5}
    used = []
    for left_by_others in (H100_BYTES, 6 * GIB):
        with started(tmp_path, left_by_others, host_memory_gib=8, kernel_check=False, **flags) as (gpu, engine):
            used.append(gpu.used_bytes + CUDA_CONTEXT_BYTES)

    assert used[0] == used[1]
    assert 0.85 <= used[0] / (5 * GIB) <= 0.901
    assert 0 < engine.scheduler.limits.tiers.host_blocks[0] * 16 * 4096 <= 8 * GIB / 4, "the default host tier"


def test_after_the_warm_up_all_but_the_largest_batches_are_replays_and_the_host_never_stalls(on_an_h100):
    events = on_an_h100[2]
    steps = [event for event in events if event["what"] == "step"]
    kinds = Counter(event["what"] for event in events)

    assert {(step["prefill"], step["padded"]) for step in steps} == {(True, False), (True, True), (False, True)}
    assert all(step["padded"] or step["tokens"] > 2048 for step in steps)
    assert kinds["replay"] == sum(step["padded"] for step in steps) + len(steps), "sampling is always a replay"
    assert kinds["capture"] == kinds["stall"] == 0


def test_a_decode_has_one_launch_between_matrix_products_and_one_download(on_an_h100):
    events = on_an_h100[2]
    last_step = max(at for at, event in enumerate(events) if event["what"] == "step")
    forward, sample, *after = (event for event in events[last_step:] if event["what"] in ("replay", "launch"))
    product = "aten.mm.default"
    layer = ["_normalize", product, "_attend_splits", product, "_normalize", product, "_gated", product]

    assert [name for name in forward["launches"] if name not in SHARING] == ["_gather", *layer * 4, "_normalize"]
    assert sample["launches"] == ["aten.mm.dtype", "_scan", "_weigh", "_choose"]
    assert [event["name"] for event in after] == ["download"]


def test_only_a_large_batch_looks_for_shared_prefixes_and_only_once(tmp_path):
    with started(tmp_path, 8 * GIB, layers=2, max_num_seqs=24, max_num_batched_tokens=32) as (gpu, engine):
        launches = []
        for decodes in (16, 17):
            events = serve(gpu, engine, [(1, 2)] * decodes, iterations=4)
            forward = [event["launches"] for event in events if event["what"] == "replay"][-2]
            launches.append([forward.count(name) for name in SHARING])

    assert launches == [[0, 0, 0], [1, 1, 2]]


@pytest.mark.parametrize(
    "settings",
    [{"exact": True, "preemption": "swap"}, {"quantize": "int8", "kv_dtype": "fp8"}, {"cuda_graphs": False}],
    ids=["exact and swap", "8 bits", "no graphs"],
)
def test_every_mode_stays_within_its_share_of_a_small_gpu(tmp_path, settings):
    with started(tmp_path, 8 * GIB, layers=2, **settings) as (gpu, engine):
        events = serve(gpu, engine, [*busy_lengths(250), *[(3000, 5)] * 6], iterations=12)

        assert engine.scheduler.limits.max_num_seqs == 256
        assert 0.88 <= gpu.used_bytes / gpu.memory_bytes <= 0.91
        assert [event for event in events if event["what"] in ("capture", "stall")] == []


def test_room_for_adapters_is_within_the_share_and_their_graphs_are_captured_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr("ropeway.worker.adapters.watcher.Watcher.start", lambda self: None)
    (tmp_path / "none").touch()
    settings = {"max_num_seqs": 16, "max_num_batched_tokens": 32, "lora_file": tmp_path / "none", "max_loras": 200}
    with started(tmp_path, 8 * GIB, layers=1, **settings) as (gpu, engine):
        engine.runner.adapters.weights["digest"] = [torch.zeros(64, dtype=torch.float16)]
        events = serve(gpu, engine, busy_lengths(20), iterations=20, adapter=Adapter("digest", 64))

        assert 0.88 <= gpu.used_bytes / gpu.memory_bytes <= 0.91
        assert [event for event in events if event["what"] in ("capture", "stall")] == []
        assert {event["launches"].count("_expand") for event in events if event["what"] == "replay"} == {0, 4}


def test_masks_cost_one_upload_and_only_the_batches_that_have_them(tmp_path):
    with started(tmp_path, 8 * GIB, layers=1, max_num_seqs=8, max_num_batched_tokens=32) as (gpu, engine):
        engine.runner = ScriptedMaskRunner(engine.runner, lambda request, index: b"\1" if index % 2 else None)
        events = serve(gpu, engine, [(3, length) for length in range(1, 9)], iterations=9)

    asked = [event.get("name", event["what"]) for event in events]
    replays = [at for at, what in enumerate(asked) if what == "replay"]
    assert [asked[first + 1 : second] for first, second in pairwise(replays)][::2] == [[], ["upload"]] * 4
    assert {"capture", "stall"}.isdisjoint(asked)
    assert max(event["in_flight"] for event in events if event["what"] == "wait") == 2


def test_scoring_a_long_prompt_is_warmed_up_and_never_holds_an_iterations_logits(tmp_path, monkeypatch):
    score, sizes = CudaKernels.score, set()
    monkeypatch.setattr(CudaKernels, "score", lambda *given: sizes.add(len(given[1])) or score(*given))

    with started(tmp_path, 6 * GIB, layers=1, max_num_seqs=8, max_num_batched_tokens=4096) as (gpu, engine):
        assert sizes == {1, 2, 4, 8, 16, 32, 64, 128}
        gpu.empty_cache()
        idle_bytes = gpu.used_bytes
        events = serve(gpu, engine, [(5000, 1)], iterations=3, scoring=Scoring(1, top_logprobs=20))

        assert engine.idle
        assert gpu.used_bytes - idle_bytes < 4096 * CONFIG["vocab_size"] * 2
        assert 0.88 <= gpu.used_bytes / gpu.memory_bytes <= 0.901
        assert [event for event in events if event["what"] in ("capture", "stall")] == []


def test_sizing_that_leaves_out_the_largest_prefill_overruns_the_share(tmp_path, monkeypatch):
    monkeypatch.setattr(pool_size, "warm_up_the_largest", lambda runner: warm_up(runner, decodes=4))

    with started(tmp_path, 12 * GIB, layers=2, max_num_seqs=64) as (gpu, engine):
        serve(gpu, engine, [(8192, 1)], iterations=1)

        assert gpu.used_bytes / gpu.memory_bytes > 0.91


def test_the_largest_pool_that_a_refusal_offers_survives_the_warm_up(tmp_path):
    settings = {"layers": 2, "max_num_seqs": 32, "max_num_batched_tokens": 2048}
    with pytest.raises(UnsupportedError) as refusal, started(tmp_path, 8 * GIB, kv_cache_tokens=10**9, **settings):
        pass
    offered = int(str(refusal.value).rpartition(" ")[2])

    with started(tmp_path, 8 * GIB, kv_cache_tokens=offered, **settings) as (gpu, engine):
        serve(gpu, engine, [(2048, 2)], iterations=3)

        assert gpu.used_bytes / gpu.memory_bytes > 0.95


def test_a_batch_that_one_launch_cannot_hold_is_refused_at_the_start(tmp_path):
    shape = {"num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 64}
    settings = {"layers": 1, "max_num_batched_tokens": 131_072, "cuda_graphs": False}
    refusal = pytest.raises(UnsupportedError, match="too many for one launch")
    with refusal, started(tmp_path, H100_BYTES, CONFIG | shape, **settings):
        pass


def test_a_gpu_that_the_weights_nearly_fill_is_refused_by_name(tmp_path):
    with pytest.raises(UnsupportedError, match="no memory is left for the KV cache"), started(tmp_path, 17 * GIB):
        pass


def test_a_gpu_speculates_only_if_told_to(on_an_h100):
    assert on_an_h100[0].max_draft_rows == 0


@pytest.mark.parametrize(
    ("family", "drafter"), [("llama", "draft"), ("qwen3_5_moe_text", "draft"), ("qwen3_5_moe_text", "mtp")]
)
def test_drafts_and_their_drafter_run_from_graphs_of_the_warm_up_within_the_share_of_memory(
    tmp_path, monkeypatch, family, drafter
):
    monkeypatch.setattr(Lookup, "propose", lambda *_: None)  # Every token is the same here, so it would always win.
    config = [each for each in FULL.families if each["model_type"] == family != "llama"]
    save_byte_tokenizer(tmp_path)
    settings = {"speculation": drafter, "max_num_seqs": 12, "max_num_batched_tokens": 128}
    settings["draft_model"] = str(tmp_path) if drafter == "draft" else None
    with started(tmp_path, 8 * GIB, *config, layers=2, **settings) as (gpu, engine):
        # Every iteration takes as long as any other, and guesses are free, so drafts are always worth their rows.
        with_free_drafts(engine)
        engine.scheduler._drafts.speculation._drafter._steps._clock = lambda: 0.0
        events = serve(gpu, engine, [(20, 60)] * 5, iterations=40, speculate=True)

        assert engine.totals.drafted_tokens > 0
        assert engine.scheduler._drafts.speculation._drafter._steps.costs.most_rows >= 5
        assert [event for event in events if event["what"] in ("capture", "stall")] == []
        assert all(event["padded"] for event in events if event["what"] == "step")
        assert gpu.used_bytes <= 0.901 * 8 * GIB


@pytest.mark.parametrize(
    ("family", "quantize"), [("gemma3_text", "fp8"), ("qwen3_5_moe_text", "int4"), ("mixtral", None)]
)
def test_windows_experts_and_recurrent_layers_run_from_graphs_within_their_memory(tmp_path, family, quantize):
    config = next(each for each in FULL.families if each["model_type"] == family)
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "quantize": quantize}
    with started(tmp_path, 8 * GIB, config, layers=2, **limits) as (gpu, engine):
        kinds = Counter(event["what"] for event in serve(gpu, engine, busy_lengths(20), iterations=30))

        assert (kinds["replay"], kinds["capture"], kinds["stall"]) == (2 * kinds["step"], 0, 0)
        assert kinds["step"] >= 30
        assert gpu.used_bytes <= 0.91 * gpu.memory_bytes
