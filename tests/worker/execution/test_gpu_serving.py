"""`ropeway serve --device cuda`, unchanged, on the Triton kernels in the interpreter and a stand-in for the GPU."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from adapters import save_adapter, save_table_adapter
from checkpoints import save_llama
from click.testing import CliRunner
from fake_cuda import fake_cuda, worker_environment
from fake_gpu import CUDA
from fake_model import run_to_end
from kernel_backends import HAS_GPU
from servers import running
from transformers import AutoModelForCausalLM

from ropeway.cli.main import main
from ropeway.kernels.cuda.backend import CudaKernels
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.worker.adapters.packing import load_adapter
from ropeway.worker.adapters.tables import BaseRows
from ropeway.worker.engine import Engine
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.execution.warm_up import forms_of_batch, warm_up
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.ranks import Ranks
from ropeway.worker.scheduling.adapter_policy import AdapterPolicy
from ropeway.worker.scheduling.batch_policy import BatchPolicy
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.scheduler import Scheduler
from ropeway.worker.scheduling.sequence import Request, Sampling

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the stand-in needs Triton's interpreter")
_DRAW = random.Random(0)
# Prompt, tokens wanted, and sampling.
CALLS = [
    (_DRAW.choices(range(256), k=28), 9, {"temperature": 0}),
    (_DRAW.choices(range(256), k=13), 10, {"temperature": 0.8, "top_p": 0.9, "seed": 1}),
    (_DRAW.choices(range(256), k=1), 6, {"temperature": 0, "frequency_penalty": 1.5}),
    (_DRAW.choices(range(256), k=5), 4, {"temperature": 1, "top_k": 5, "seed": 2}),
]
REQUESTS = [
    Request((b"", number), tuple(prompt), tokens, Sampling(258, top_logprobs=0, **sampling))
    for number, (prompt, tokens, sampling) in enumerate(CALLS)
]
FLAGS = ["--max-num-seqs=3", "--max-num-batched-tokens=16", "--kv-cache-tokens=160", "--stall-timeout=200"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_llama(folder, num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=64)
    return folder


@pytest.fixture(scope="module")
def reference(model):
    """Each request alone, on the reference kernels in float32."""
    limits = Limits(1, 64, 8, 16)
    runner = ModelRunner(Decoder(read_config(model), Safetensors(model), ReferenceKernels()), limits)
    return run_to_end(Engine(Scheduler(limits), runner, lambda: 0.0), REQUESTS)


@contextmanager
def serving(model, folder, *flags, code=""):
    """Yields the server, and a function that lists what its GPU has been asked since it became ready."""
    variables, read_history = worker_environment(folder, multiprocessors=1, code=code)
    with running("serve", model, "--device=cuda", *FLAGS, *flags, env=os.environ | variables) as server:
        warm_up = len(read_history())
        yield server, lambda: read_history()[warm_up:]


def ask(server, call, **fields):
    prompt, tokens, sampling = call
    return server.generate(
        prompt, timeout=250, max_tokens=tokens, ignore_eos=True, top_logprobs=0, **sampling, **fields
    )


def ask_together(server):
    with ThreadPoolExecutor(len(CALLS)) as pool:
        return list(pool.map(lambda call: ask(server, call), CALLS))


def assert_are_the_references(answers, reference):
    for number, answer in enumerate(answers):
        assert answer.tokens == reference.outputs[number]
        expected = [each.logprob for each in reference.logprobs[number]]
        tolerance = 16 * torch.finfo(torch.float16).eps
        assert [each.logprob for each in answer.logprobs] == pytest.approx(expected, abs=tolerance)


def test_the_gpu_path_streams_the_references_tokens_from_graphs_with_two_iterations_in_flight(
    model, reference, tmp_path
):
    with serving(model, tmp_path) as (server, history):
        answers = ask_together(server)
        events = history()
        assert list(server.metrics()["ropeway_kernel_fallbacks"].values()) == [0]

    assert_are_the_references(answers, reference)
    assert len(answers[1].responses) > 1
    steps = [event for event in events if event["what"] == "step"]
    assert {step["prefill"] for step in steps} == {True, False}
    assert sum(event["what"] == "replay" for event in events) == 2 * len(steps), "a forward pass and a sampling"
    assert [event for event in events if event["what"] in ("capture", "stall")] == []
    assert max(event["in_flight"] for event in events if event["what"] == "wait") == 2


def test_a_fallback_serves_the_references_tokens_and_the_log_the_status_and_a_metric_say_so(model, reference, tmp_path):
    code = "import planted_faults; planted_faults.plant_in_gated()"
    with serving(model, tmp_path, code=code) as (server, _):
        answers = ask_together(server)
        table, as_json = (
            CliRunner().invoke(main, ["status", f"--target={server.address}", *more]) for more in ([], ["--json"])
        )

        assert list(server.metrics()["ropeway_kernel_fallbacks"].values()) == [1]
        assert "The kernel gated is off by" in server.log

    assert_are_the_references(answers, reference)
    assert "gated failed its check, and is replaced by torch's activations" in table.output
    assert json.loads(as_json.output)["workers"][0]["fallbacks"] == {"gated": "torch's activations"}


def test_mixed_batches_and_swaps_that_the_host_does_not_wait_for_keep_the_references_tokens(model, reference):
    limits = Limits(3, 16, 4, 16, swap_blocks=4, headroom_tokens=1)
    with fake_cuda(multiprocessors=1):
        runner = ModelRunner(
            Decoder(read_config(model), Safetensors(model), CudaKernels(CUDA, graphs=True)), limits, (3,)
        )
        launch, plans = runner.launch_forward, []
        runner.launch_forward = lambda plan: plans.append(plan) or launch(plan)
        history = run_to_end(Engine(Scheduler(limits), runner, lambda: 0.0, depth=2), REQUESTS)

    assert history.outputs == reference.outputs
    assert any(plan.decodes and plan.chunks for plan in plans)
    assert {swap.to_host for plan in plans for swap in plan.copies} == {True, False}


def test_an_exact_gpu_gives_the_same_bits_alone_in_a_crowd_and_resumed(model, reference, tmp_path):
    with serving(model, tmp_path, "--exact", "--no-prefix-cache") as (server, history):
        together = ask_together(server)
        most_decodes = max(event["tokens"] for event in history() if event["what"] == "step" and not event["prefill"])
        alone = ask(server, CALLS[0])
        resumed = ask(server, CALLS[1], resume_token_ids=together[1].tokens[:6])  # A worker sees a failover as this.

    assert_are_the_references(together, reference)
    assert most_decodes > 1
    assert alone.logprobs == together[0].logprobs
    assert (resumed.tokens, resumed.logprobs) == (together[1].tokens[6:], together[1].logprobs[6:])


def test_adapters_are_paged_in_and_collectives_run_inside_graphs_with_no_wait_by_the_host(model, tmp_path):
    """The other rank is a twin of this one, made by operations that the stand-in records as it would NCCL's."""

    class Twins(Ranks):
        def all_reduce(self, out, x):
            out.mul_(2)

        def broadcast(self, out, x):
            out.bitwise_or_(x)

    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    save_adapter(tmp_path / "0", oracle)
    save_table_adapter(tmp_path / "1", model, 270, target_modules=["q_proj", "embed_tokens", "lm_head"])

    def run(kernels, buckets, depth, gpu=None):
        ranks = Twins(0, 2)
        decoder = Decoder(read_config(model), Safetensors(model), kernels, ranks=ranks)
        base = BaseRows(decoder, Safetensors(model))
        packed = [load_adapter(tmp_path / str(seed), decoder, base) for seed in range(2)]
        size = max(each.adapter.size for each in packed)
        limits = Limits(2, 16, 8, 16, max_loras=1, lora_elements=size, added_tokens=16)
        runner = ModelRunner(decoder, limits, buckets)
        runner.adapters.weights.update({each.digest: each.parts for each in packed})
        adapters = [packed[0].adapter, None, packed[1].adapter]
        requests = [replace(REQUESTS[n], max_tokens=3, adapter=each) for n, each in enumerate(adapters, 1)]
        for _ in forms_of_batch(runner) if gpu else ():
            warm_up(runner, prefill_tokens=2)
            warm_up(runner, decodes=2)
        if gpu:
            gpu.note = lambda what, **details: events.append((what, details))
        scheduler = Scheduler(limits, policy=AdapterPolicy(BatchPolicy(), limits))
        return run_to_end(Engine(scheduler, runner, lambda: 0.0, depth), requests).outputs

    events = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ranks, "_from_each", lambda self, x: torch.stack([x, x]))
        expected = run(ReferenceKernels(), (), depth=1)
        with fake_cuda(multiprocessors=1) as gpu:
            assert run(CudaKernels(CUDA, graphs=True), (2,), depth=2, gpu=gpu) == expected

    assert not [what for what, _ in events if what in ("capture", "stall")]
    forwards = [" ".join(map(str, each["launches"])) for what, each in events if what == "replay"][::2]
    assert {each.count("mul_") for each in forwards} == {5}, "one for the embedding, and two for each layer"
    assert any("_shrink" in each for each in forwards)
    assert any("_replace_logits" in each["launches"] for what, each in events if what == "replay")
