"""A wrong kernel of a model that embeds or scores stops its start on a CPU, and is replaced on a GPU."""

import numpy as np
import pytest
import torch
from fake_cuda import fake_cuda
from kernel_backends import HAS_GPU, backend
from planted_faults import wrong_scale
from pooling_checkpoints import load_pooling, run_packed, save_embedder, save_encoder
from pooling_requests import pooling_request, run_pooling

from ropeway.kernels.check.verdict import first_fault
from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.cuda.backend import CudaKernels
from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.kernel_check import traced_pooling_calls
from ropeway.worker.startup.start import start

LIMITS = Limits(2, 8, blocks=0, block_tokens=16)
INPUTS = [[5, 6, 7, 8, 9], [200]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    folders = {name: tmp_path_factory.mktemp(name) for name in ("embedder", "classifier")}
    save_embedder(folders["embedder"], "bert", ("max", "mean"), [Dense(128, 32), Normalize()])
    save_encoder(folders["classifier"], "modernbert", labels=1)
    return folders


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *(("embedder", each) for each in ("add", "activate", "activated_linear", "pool", "unit_length")),
        *(("classifier", each) for each in ("encoder_attention", "logits")),
    ],
)
def test_a_cpu_kernel_that_is_one_percent_off_stops_the_start_by_name(folders, monkeypatch, kind, method):
    right = getattr(CpuKernels, method)
    monkeypatch.setattr(CpuKernels, method, lambda *arguments: right(*arguments) * 1.01)

    with pytest.raises(UnsupportedError, match=f"the kernel {method} failed its check: it is off by"):
        start(folders[kind], WorkerSettings("cpu", threads=1))


def test_an_encoder_whose_heads_are_no_multiple_of_16_wide_passes_the_check(tmp_path):
    save_encoder(tmp_path, "modernbert", labels=1, hidden_size=78, num_attention_heads=3)

    assert start(tmp_path, WorkerSettings("cpu", threads=1)).task == "score"


def test_attention_that_reaches_one_token_too_far_is_found(folders, monkeypatch):
    right = CpuKernels.encoder_attention
    monkeypatch.setattr(CpuKernels, "encoder_attention", lambda *given: right(*given[:-1], given[-1] and given[-1] + 1))

    with pytest.raises(UnsupportedError, match=r"the kernel encoder_attention .* heads of 16, a reach of 8"):
        start(folders["classifier"], WorkerSettings("cpu", threads=1))


def test_a_classifier_s_one_output_may_be_near_zero(folders):
    """An error of a millionth is rounding, however small the sum that has it."""
    kernels = backend("cpu")
    model = load_pooling(folders["classifier"], kernels)
    [call] = [call for call in traced_pooling_calls(model, LIMITS) if call.method == "logits"]
    case, seen = next(call.cases()), []
    [product] = case.run(lambda x, head: seen.append(head) or kernels.logits(x, head))
    seen[0].bias[:1] -= product[0]

    assert case.error(case.run(lambda x, head: kernels.logits(x, head) + 1e-6)) < 1


@pytest.mark.skipif(HAS_GPU, reason="it stands in for a GPU's bfloat16")
@pytest.mark.parametrize("kind", ["embedder", "classifier"])
def test_torch_s_operations_pass_in_bfloat16(folders, kind):
    kernels = backend("triton-fast")
    kernels.dtype = torch.bfloat16

    for call in traced_pooling_calls(load_pooling(folders[kind], kernels), LIMITS):
        for fallback in kernels.fallbacks(call.method)[-1:]:
            assert first_fault([call], fallback.function) is None


@pytest.mark.skipif(HAS_GPU, reason="the stand-in needs Triton's interpreter")
@pytest.mark.parametrize(
    ("kind", "faulty"),
    [("embedder", {"activate", "encoder_attention", "pool", "unit_length"}), ("classifier", set())],
    ids=["faulty", "sound"],
)
def test_a_gpu_serves_the_reference_s_results_with_a_fallback_for_each_faulty_kernel(
    folders, monkeypatch, kind, faulty
):
    expected = run_packed(load_pooling(folders[kind], ReferenceKernels()), INPUTS)
    for method in faulty:
        monkeypatch.setattr(CudaKernels, method, wrong_scale(getattr(CudaKernels, method)))
    settings = WorkerSettings("cuda", max_num_seqs=2, max_num_batched_tokens=8, max_context_tokens=6)

    with fake_cuda(multiprocessors=1):
        worker = start(folders[kind], settings)
        [served] = run_pooling(worker.engine, [pooling_request(0, INPUTS)]).values()

    assert set(worker.fallbacks) == faulty
    np.testing.assert_allclose(served, expected, atol=4e-3)
