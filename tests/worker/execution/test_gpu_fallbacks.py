"""Faults planted in the GPU's kernels end in a fallback with the reference's tokens, or in a refusal by name."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from checkpoints import save_model
from fake_cuda import fake_cuda
from fake_graphs import Graph
from fake_model import run_to_end
from families import TYPICAL
from kernel_backends import HAS_GPU
from model_oracle import engine_of
from planted_faults import no_build, race, wrong_scale

from ropeway.kernels.cuda import backend, chunked_delta, linear, packed_matmul, sampler
from ropeway.kernels.interface import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.worker.scheduling.sequence import Request, Sampling
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.start import start

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the stand-in needs Triton's interpreter")
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}
REQUESTS = [
    Request((b"", 0), (5, 6, 7, 8, 9), 3, Sampling(258, top_logprobs=0)),
    Request((b"", 1), (200,), 2, Sampling(258, seed=3, temperature=0.8, top_logprobs=0)),
]
LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "kv_cache_tokens": 64, "max_context_tokens": 16}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in ("llama", "mixtral", "qwen3_5_text")}
    save_model(folders["llama"], "llama", **SMALL)
    save_model(folders["mixtral"], "mixtral", **SMALL, num_local_experts=2, num_experts_per_tok=2)
    save_model(
        folders["qwen3_5_text"], "qwen3_5_text", **SMALL | deepcopy(TYPICAL["qwen3_5_text"]) | {"num_hidden_layers": 2}
    )
    return folders


def plant(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))


def started(folder, **settings):
    return start(folder, WorkerSettings("cuda", **LIMITS | settings))


def assert_serves_the_reference(folder, fallbacks, *, graphs, **settings):
    expected = run_to_end(engine_of(folder, ReferenceKernels(quantize=settings.get("quantize"))), REQUESTS)
    with fake_cuda(multiprocessors=1) as gpu:
        worker = started(folder, **settings)
        gpu.history.clear()
        served = run_to_end(worker.engine, REQUESTS)

    assert worker.fallbacks == fallbacks
    assert served.outputs == expected.outputs
    tolerance = 16 * torch.finfo(torch.float16).eps
    rounds_activations = settings.get("quantize") == "fp8"  # The reference does not, so only the tokens can agree.
    for number, logprobs in () if rounds_activations else expected.logprobs.items():
        wanted = [each.logprob for each in logprobs]
        assert [each.logprob for each in served.logprobs[number]] == pytest.approx(wanted, abs=tolerance)
    assert any(event["what"] == "replay" for event in gpu.history) == graphs


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(wrong_scale, "is off by"), (race, "gave different results in two launches"), (no_build, "did not compile")],
)
def test_a_faulty_int4_product_is_replaced_by_cublas_inside_graphs(folders, monkeypatch, caplog, fault, cause):
    plant(monkeypatch, packed_matmul, "linear", fault)
    replaced = dict.fromkeys(("linear", "logits"), "cuBLAS on widened weights")

    assert_serves_the_reference(folders["llama"], replaced, graphs=True, quantize="int4")

    assert f"The kernel linear {cause}" in caplog.text
    assert "int4 weights in groups of 64, 64 inputs" in caplog.text


@pytest.mark.parametrize("fault", [wrong_scale, race, no_build])
def test_under_exact_a_faulty_kernel_stops_the_start_by_name(folders, monkeypatch, fault):
    plant(monkeypatch, packed_matmul, "linear", fault)

    refusal = pytest.raises(UnsupportedError, match=r"the kernel linear failed its check.* Without --exact")
    with refusal, fake_cuda(multiprocessors=1):
        started(folders["llama"], exact=True, quantize="int8")


def test_a_worker_with_a_fallback_can_share_a_router_with_sound_ones(folders, monkeypatch):
    with fake_cuda(multiprocessors=1):
        sound = started(folders["llama"], cuda_graphs=False)
        plant(monkeypatch, backend.CudaKernels, "gated", wrong_scale)
        replaced = started(folders["llama"], cuda_graphs=False)

    assert (list(sound.fallbacks), list(replaced.fallbacks)) == ([], ["gated"])
    assert replaced.fingerprint == sound.fingerprint


def test_a_fault_in_the_library_for_large_batches_keeps_the_triton_kernel(folders, monkeypatch):
    monkeypatch.setattr(linear, "MAX_PACKED_ROWS", 2)
    plant(monkeypatch, linear, "widen_matrix", wrong_scale)
    replaced = {"linear": "the Triton kernel at every batch size", "logits": "cuBLAS on widened weights"}

    assert_serves_the_reference(folders["llama"], replaced, graphs=True, quantize="int4")


def test_a_faulty_fp8_product_is_replaced_by_scaled_mm(folders, monkeypatch):
    plant(monkeypatch, packed_matmul, "quantize_rows", lambda right: lambda x: right(x * 1.05))

    assert_serves_the_reference(folders["llama"], {"linear": "torch._scaled_mm"}, graphs=True, quantize="fp8")


def test_faulty_attention_is_replaced_by_sdpa_with_no_graphs(folders, monkeypatch):
    plant(monkeypatch, backend.CudaKernels, "self_attention", race)

    assert_serves_the_reference(folders["llama"], {"self_attention": "torch's SDPA"}, graphs=False)


@pytest.mark.parametrize(
    ("quantize", "name"), [(None, "torch's grouped_mm"), ("int8", "cuBLAS for each expert")], ids=["16 bits", "int8"]
)
def test_faulty_experts_are_replaced(folders, monkeypatch, quantize, name):
    plant(monkeypatch, packed_matmul, "expert_linear", wrong_scale)

    assert_serves_the_reference(folders["mixtral"], {"expert_linear": name}, graphs=not quantize, quantize=quantize)


def test_a_faulty_chunked_delta_rule_is_replaced_by_the_recurrence(folders, monkeypatch):
    monkeypatch.setattr(chunked_delta, "prefill", lambda *arguments: None)

    replaced = {"delta_rule": "the recurrence, a token at a time"}
    assert_serves_the_reference(folders["qwen3_5_text"], replaced, graphs=True)


def test_a_faulty_kernel_that_torch_lacks_stops_the_start_by_name(folders, monkeypatch):
    plant(
        monkeypatch,
        sampler,
        "sample",
        lambda right: lambda x, table, batch: right(x, table, replace(batch, masks=None)),
    )

    refusal = pytest.raises(UnsupportedError, match=r"the kernel sample .* gave a wrong result .* rows with masks")
    with refusal, fake_cuda(multiprocessors=1):
        started(folders["llama"])


def test_a_fallback_that_fails_too_stops_the_start(folders, monkeypatch):
    plant(monkeypatch, backend.CudaKernels, "self_attention", wrong_scale)
    plant(monkeypatch, torch.nn.functional, "scaled_dot_product_attention", wrong_scale)

    refusal = pytest.raises(UnsupportedError, match=r"the kernel self_attention .* The fallback, torch's SDPA, is off")
    with refusal, fake_cuda(multiprocessors=1):
        started(folders["llama"])


def test_graphs_that_drop_a_launch_are_replaced_by_eager_launches_or_refused_under_exact(folders, monkeypatch):
    def run_but_for_attention(right):
        def run(graph, kept):
            whole, graph._launches = graph._launches, [each for each in graph._launches if each[0] != "_attend_splits"]
            right(graph, kept)
            graph._launches = whole

        return run

    plant(monkeypatch, Graph, "_run", run_but_for_attention)

    assert_serves_the_reference(folders["llama"], {"graphs": "eager launches"}, graphs=False)
    with pytest.raises(UnsupportedError, match="--no-cuda-graphs"), fake_cuda(multiprocessors=1):
        started(folders["llama"], exact=True)
