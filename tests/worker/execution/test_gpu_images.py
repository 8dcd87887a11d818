"""Images on the GPU's path: the Triton kernels in the interpreter, on a stand-in for the GPU."""

from collections import Counter

import pytest
import torch
from fake_cuda import fake_cuda
from fake_model import History, run_to_end
from image_requests import Picture, oracle_logprobs, request_of, submit_of
from kernel_backends import HAS_GPU
from vision_checkpoints import IMAGE, save_vision_model

from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup import preparation
from ropeway.worker.startup.start import start

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the stand-in needs Triton's interpreter")
SMALL = {"max_num_seqs": 3, "max_num_batched_tokens": 16, "kv_cache_tokens": 256, "kv_host_gib": 0}


def build_of(kernel, grid, arguments, options):
    """Return what decides which build of a kernel a launch needs, apart from the alignment of its values."""
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | options
    constants = {name for name, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)}
    kinds = {name: each if name in constants else getattr(each, "dtype", type(each)) for name, each in values.items()}
    return kernel.fn.__name__, repr(kinds)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_after_the_warm_up_images_build_and_capture_nothing_and_the_host_never_stalls(tmp_path, family):
    save_vision_model(tmp_path, family)
    builds = set()
    with fake_cuda(meta=True) as gpu:
        launch = gpu.launch

        def noting(name, function, arguments):
            if arguments and hasattr(arguments[0], "arg_names"):
                builds.add(build_of(*arguments))
            launch(name, function, arguments)

        gpu.launch = noting
        engine = start(tmp_path, WorkerSettings("cuda", random_weights=True, kernel_check=False, **SMALL)).engine
        at_the_start, history = set(builds), History()
        gpu.history.clear()
        for number in range(5):
            parts = [b"Look" * number, Picture(number), b"?"]
            engine.scheduler.submit(request_of(engine, submit_of(family, number, parts, max_tokens=8)))
            history.step(engine)
        run_to_end(engine, history=history)

    kinds = Counter(event["what"] for event in gpu.history)
    steps = {(event["prefill"], event["padded"]) for event in gpu.history if event["what"] == "step"}
    assert engine.scheduler.images.encoded == 5
    assert builds == at_the_start != set()
    assert kinds["capture"] == kinds["stall"] == 0
    assert steps == {(True, False), (True, True), (False, True)}


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_an_answer_from_graphs_with_two_iterations_in_flight_matches_transformers(tmp_path, monkeypatch, family):
    oracle = save_vision_model(tmp_path, family)
    parts = [b"Look:", Picture(1), b"?"]
    submit = submit_of(family, 0, parts, top_logprobs=0, logit_bias={IMAGE: -100})
    for slow in ("warm_up_every_size", "warm_up_tower"):  # A graph is then captured when it is first needed.
        monkeypatch.setattr(preparation, slow, lambda _: None)
    monkeypatch.setattr("ropeway.worker.startup.pool_size.warm_up_the_largest", lambda _: None)

    with fake_cuda(multiprocessors=1):
        settings = WorkerSettings("cuda", kernel_check=False, image_cache_tokens=32, **SMALL)
        engine = start(tmp_path, settings).engine
        history = run_to_end(engine, [request_of(engine, submit)])

    answer = history.outputs[0]
    theirs = oracle_logprobs(tmp_path, oracle, parts, [*submit.prompt, *answer[:-1]])[-len(answer) :]
    expected = theirs[range(len(answer)), answer].tolist()
    tolerance = 16 * torch.finfo(torch.float16).eps
    assert [each.logprob for each in history.logprobs[0]] == pytest.approx(expected, abs=tolerance)
