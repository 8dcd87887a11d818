"""Models that embed, from a worker's start to their vectors, on a stand-in for the GPU."""

import numpy as np
import pytest
from fake_cuda import fake_cuda
from kernel_backends import HAS_GPU
from pooling_checkpoints import load_pooling, run_packed, save_embedder
from pooling_requests import pooling_request, run_pooling

from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.start import start

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the stand-in needs Triton's interpreter")
INPUTS = [[5, 6, 7], [200], [9, 8, 7, 6, 5, 4], [1, 2]]
LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "max_context_tokens": 8}


@pytest.mark.parametrize(("family", "pooling"), [("bert", "mean"), ("qwen3", "lasttoken"), ("llama", "mean")])
def test_vectors_match_the_reference_with_two_iterations_in_flight_and_no_stall(tmp_path, family, pooling):
    save_embedder(tmp_path, family, pooling)
    expected = run_packed(load_pooling(tmp_path, ReferenceKernels()), INPUTS).numpy()

    with fake_cuda(multiprocessors=1) as gpu:
        worker = start(tmp_path, WorkerSettings("cuda", kernel_check=False, **LIMITS))
        gpu.history.clear()
        [vectors] = run_pooling(worker.engine, [pooling_request(0, INPUTS)]).values()

    np.testing.assert_allclose(vectors, expected, atol=0.03)
    assert (worker.engine.depth, worker.engine.scheduler.limits.tiers, worker.fallbacks) == (2, None, {})
    assert not [event for event in gpu.history if event["what"] == "stall"]
