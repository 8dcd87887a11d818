import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import selftest_steps
import torch

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.loadtest.selftest.findings import Bench, Check, Figure
from ropeway.loadtest.selftest.report import Report
from ropeway.loadtest.selftest.scales import SMALL, TARGETS
from ropeway.loadtest.selftest.suite import STEPS, Ended, Suite

ROOT = Path(__file__).parents[2]


def test_the_small_form_passes_from_the_checkout_with_no_grpc_or_zeromq(tmp_path):
    for absent in ("grpc", "zmq", "aiohttp", "uvloop", "huggingface_hub", "transformers"):
        (tmp_path / f"{absent}.py").write_text("raise ImportError('not installed')")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}

    subprocess.run(
        [ROOT / "deploy/selftest", "--device=cpu", "--json", tmp_path / "out.json"], env=environment, check=True
    )

    results = json.loads((tmp_path / "out.json").read_text())
    assert (results["passed"], results["scale"], results["format_version"]) == (True, "small", 1)
    assert [step["name"] for step in results["steps"]] == list(STEPS)
    assert {figure["name"] for figure in results["figures"]} >= set(TARGETS)
    assert "aten::" in (tmp_path / "out.profile.txt").read_text()


def test_a_step_that_raises_dies_or_hangs_does_not_stop_the_rest(tmp_path):
    steps = {name: getattr(selftest_steps, name) for name in ("raises", "dies", "hangs", "works")}
    suite = Suite("cpu")
    list(suite.run({"works": selftest_steps.works}, tmp_path, seconds=100))  # Starts the fork server.
    report = Report(suite.environment(), list(steps))

    for name, finding in suite.run(steps, tmp_path, seconds=9):
        report.add(name, finding)

    results = json.loads(report.to_json())
    raised, died, hung, worked = (step["failure"] for step in results["steps"])
    assert ("ZeroDivisionError" in raised, "status -9" in died, "stopped after" in hung, worked) == (
        True,
        True,
        True,
        None,
    )
    assert [check["step"] for check in results["checks"]] == list(steps)
    assert not results["passed"]


@pytest.mark.parametrize(
    ("step", "kernel"),
    [
        ("rowwise", "silu_mul"),
        ("rowwise", "gelu"),
        ("linear", "linear"),
        ("attention", "attention"),
        ("far-blocks", "attention"),
    ],
)
def test_a_kernel_that_is_one_percent_off_is_caught(monkeypatch, tmp_path, step, kernel):
    right = getattr(CpuKernels, kernel)
    monkeypatch.setattr(CpuKernels, kernel, lambda *arguments: right(*arguments) * 1.01)

    assert not all(check.passed for check in STEPS[step](Bench("cpu", SMALL, tmp_path, tmp_path)))


def test_every_eight_bit_kernel_that_is_one_percent_off_is_caught(monkeypatch, tmp_path):
    for kernel in ("attention", "linear", "embed"):
        right = getattr(CpuKernels, kernel)
        monkeypatch.setattr(CpuKernels, kernel, lambda *arguments, right=right: right(*arguments) * 1.01)

    wrong = [check.name for check in STEPS["eight-bit"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]

    assert wrong == ["attention, large model, exact, int8 cache", "linear, exact, int8 weights", "embed, int8 weights"]


def test_a_long_context_that_loses_one_block_is_caught(monkeypatch, tmp_path):
    right, longest = CpuKernels.attention, SMALL.context + 300
    monkeypatch.setattr(
        CpuKernels, "attention", lambda *arguments: right(*arguments[:-1], arguments[-1] or longest - 16)
    )

    errors = {check.name: check.error for check in STEPS["attention"](Bench("cpu", SMALL, tmp_path, tmp_path))}

    assert errors["attention, large model, exact"] > 2 * torch.finfo(torch.bfloat16).eps, "even at a GPU's tolerance"


def test_a_model_that_forgets_old_keys_is_caught(monkeypatch, tmp_path):
    right = CpuKernels.attention
    monkeypatch.setattr(CpuKernels, "attention", lambda *arguments: right(*arguments[:-1], 128))

    wrong = [check.name for check in STEPS["model"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]

    assert wrong == ["whole model, exact"]


def test_a_lost_window_or_a_wrong_gelu_is_caught_in_the_families_that_have_one(monkeypatch, tmp_path):
    attention, gelu = CpuKernels.attention, CpuKernels.gelu
    monkeypatch.setattr(CpuKernels, "attention", lambda *arguments: attention(*arguments[:-1]))
    monkeypatch.setattr(CpuKernels, "gelu", lambda kernels, x: gelu(kernels, gelu(kernels, x)))

    wrong = [check.name for check in STEPS["families"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]

    assert wrong == ["whole model, mistral", "whole model, qwen2", "whole model, gpt2"]


def test_only_a_wrong_result_fails_the_run_and_a_missed_target_is_marked():
    report = Report({"scale": "full"}, ["step"])
    report.add("step", Figure("one stream, large model", 7.5, "ms"))
    report.add("step", Figure("throughput, large model", 13_000, "tokens/s"))
    assert not report.passed, "the step has not ended"
    report.add("step", Ended(1.0, None))
    assert report.passed

    report.add("step", Check("kernel", float("nan"), 1))

    results = json.loads(report.to_json())
    assert [figure["met"] for figure in results["figures"]] == [False, True]
    assert (results["passed"], results["checks"][0]["error"]) == (False, None)
