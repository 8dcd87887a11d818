import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import selftest_steps
import torch
from click.testing import CliRunner

from ropeway.cli.commands.selftest import selftest
from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.interface import AttentionOptions, Fallback
from ropeway.loadtest.selftest import rig
from ropeway.loadtest.selftest.findings import Bench, Check, Figure
from ropeway.loadtest.selftest.report import Report
from ropeway.loadtest.selftest.scales import SMALL, TARGETS
from ropeway.loadtest.selftest.suite import PARTS, STEPS, Ended, Suite
from ropeway.worker.execution.block_copier import BlockCopier
from ropeway.worker.execution.block_memory import BlockMemory

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _no_check_at_the_start(monkeypatch):
    """It would refuse the faults that are planted here before the self-test's own checks could find them."""
    monkeypatch.setattr("ropeway.worker.startup.preparation.check_kernels", lambda *arguments: {})
    monkeypatch.setattr("ropeway.worker.startup.preparation.check_replay", lambda *arguments: None)
    monkeypatch.setattr("ropeway.worker.startup.pooling.check_calls", lambda *arguments: {})


def test_the_small_form_passes_from_the_checkout_with_no_grpc_or_zeromq(tmp_path):
    packages = "grpc", "google", "zmq", "aiohttp", "uvloop", "huggingface_hub", "transformers", "llguidance", "PIL"
    for absent in packages:
        (tmp_path / f"{absent}.py").write_text("raise ImportError('not installed')")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}

    subprocess.run(
        [ROOT / "deploy/selftest", "--device=cpu", "--json", tmp_path / "out.json"], env=environment, check=True
    )

    results = json.loads((tmp_path / "out.json").read_text())
    assert (results["passed"], results["scale"], results["format_version"]) == (True, "small", 1)
    assert [step["name"] for step in results["steps"]] == list(STEPS)
    assert {figure["name"] for figure in results["figures"]} >= set(TARGETS)
    assert {"whole model on two ranks", "linear, int4 in groups of 128, exact"} <= {
        c["name"] for c in results["checks"]
    }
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


def test_jobs_run_side_by_side_in_folders_of_their_own_and_are_reported_in_order(tmp_path):
    steps = {"first": selftest_steps.meets_another, "second": selftest_steps.meets_another}
    steps["host"] = selftest_steps.works
    suite = Suite("cpu")
    report = Report(suite.environment(), list(steps))

    for name, finding in suite.run(steps, tmp_path, seconds=90, jobs=2):
        report.add(name, finding)

    assert report.passed


@pytest.mark.parametrize(
    ("step", "kernel"),
    [
        ("rowwise", "gated"),
        ("rowwise", "activate"),
        ("linear", "linear"),
        ("int4-and-fp8", "linear"),
        ("fp4-and-uint8", "linear"),
        ("experts", "expert_linear"),
        ("delta-net", "delta_rule"),
        ("attention", "attention"),
        ("crowd", "attention"),
        ("shared-prefixes", "attention"),
        ("far-blocks", "attention"),
        ("encoders", "encoder_attention"),
        ("towers", "linear"),
    ],
)
def test_a_kernel_that_is_one_percent_off_is_caught(monkeypatch, tmp_path, step, kernel):
    right = getattr(CpuKernels, kernel)
    monkeypatch.setattr(CpuKernels, kernel, lambda *arguments: right(*arguments) * 1.01)

    assert not all(check.passed for check in STEPS[step](Bench("cpu", SMALL, tmp_path, tmp_path)))


def test_an_adapters_update_that_is_one_percent_off_is_caught(monkeypatch, tmp_path):
    right = CpuKernels.add_lora
    monkeypatch.setattr(CpuKernels, "add_lora", lambda self, out, x, *rest: right(self, out, x * 1.01, *rest))

    assert not all(check.passed for check in STEPS["lora"](Bench("cpu", SMALL, tmp_path, tmp_path)))


def test_a_worker_that_has_fallen_back_fails_the_step(monkeypatch, tmp_path):
    fallbacks = {"gated": Fallback("torch", print)}
    monkeypatch.setattr("ropeway.worker.startup.preparation.check_kernels", lambda *arguments: fallbacks)

    with pytest.raises(RuntimeError, match="failed their check at the start: gated"):
        list(STEPS["model"](Bench("cpu", SMALL, tmp_path, tmp_path)))


def test_every_eight_bit_kernel_that_is_one_percent_off_is_caught(monkeypatch, tmp_path):
    for kernel in ("attention", "linear", "embed"):
        right = getattr(CpuKernels, kernel)
        monkeypatch.setattr(CpuKernels, kernel, lambda *arguments, right=right: right(*arguments) * 1.01)

    wrong = [check.name for check in STEPS["eight-bit"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]

    assert wrong == [
        *(
            f"{check}, {case}, exact, int8 cache"
            for case in ("large model", "heads of 512 with norms")
            for check in ("attention", "decodes alone", "drafts")
        ),
        "linear, exact, int8 weights",
        "embed, int8 weights",
    ]


def test_a_fault_in_wide_heads_or_large_groups_is_caught(monkeypatch, tmp_path):
    right = CpuKernels.attention

    def attention(kernels, queries, cache, *rest):
        _, kv_heads, _, head_dim = cache.keys.shape
        group = queries.shape[1] // (kv_heads * head_dim)
        return right(kernels, queries, cache, *rest) * (1.01 if head_dim >= 256 or group > 16 else 1)

    monkeypatch.setattr(CpuKernels, "attention", attention)

    wrong = [check.name for check in STEPS["attention"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]

    cases = ["heads of 512 with norms", "8 heads of 256 with norms", "20 query heads for a KV head"]
    assert wrong == [f"{check}, {case}, exact" for case in cases for check in ("attention", "decodes alone", "drafts")]


def test_a_long_context_that_loses_one_block_is_caught(monkeypatch, tmp_path):
    right, longest = CpuKernels.attention, SMALL.context + 300

    def attention(kernels, queries, cache, batch, options):
        return right(kernels, queries, cache, batch, replace(options, window=options.window or longest - 16))

    monkeypatch.setattr(CpuKernels, "attention", attention)

    errors = {check.name: check.error for check in STEPS["attention"](Bench("cpu", SMALL, tmp_path, tmp_path))}

    assert errors["attention, large model, exact"] > 2 * torch.finfo(torch.bfloat16).eps, "even at a GPU's tolerance"


def test_a_model_that_forgets_old_keys_is_caught(monkeypatch, tmp_path):
    right = CpuKernels.attention
    monkeypatch.setattr(
        CpuKernels, "attention", lambda *arguments: right(*arguments[:-1], AttentionOptions(window=128))
    )

    wrong = [check.name for check in STEPS["model"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]

    assert wrong == ["whole model, exact"]


def test_a_lost_window_or_a_wrong_gelu_is_caught_in_the_families_that_have_one(monkeypatch, tmp_path):
    attention, activate = CpuKernels.attention, CpuKernels.activate
    monkeypatch.setattr(CpuKernels, "attention", lambda *arguments: attention(*arguments[:-1]))
    monkeypatch.setattr(CpuKernels, "activate", lambda self, x, name: activate(self, activate(self, x, name), name))

    wrong = [check.name for check in STEPS["families"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]

    first = "mistral", "qwen2", "gpt2", "gemma3_text", "phi3", "mixtral"
    assert wrong == [f"whole model, {each}" for each in (*first, "gemma4_text", "gpt_oss", "ministral3", "olmo3")]


def test_image_tokens_that_do_not_see_ahead_or_turn_by_one_axis_are_caught(monkeypatch, tmp_path):
    right = CpuKernels.self_attention

    def as_for_text(kernels, qkv, rotary, cache, batch, options):
        return right(kernels, qkv, rotary, cache, replace(batch, last_seen=None, rotary_rows=None), options)

    monkeypatch.setattr(CpuKernels, "self_attention", as_for_text)

    wrong = [check.name for check in STEPS["images"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]

    assert [name for name in wrong if "compiled" not in name] == [
        f"whole model with images, {each}" for each in ("gemma4", "qwen3_5_moe")
    ]


def test_an_encoder_whose_bits_depend_on_its_batch_is_caught(monkeypatch, tmp_path):
    right = CpuKernels.normalize
    monkeypatch.setattr(
        CpuKernels, "normalize", lambda self, x, *rest: self.scale(right(self, x, *rest), 1 + 1e-6 * (len(x) > 300))
    )

    wrong = [check.name for check in STEPS["encoders"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]

    families = ("bert", "xlm-roberta", "modernbert")
    assert [name for name in wrong if "compiled" not in name] == [
        f"exact results are the same alone and packed, {family}" for family in families
    ]


def test_a_graph_with_prefill_that_keeps_its_first_inputs_is_caught(monkeypatch, tmp_path):
    right = CpuKernels.compile

    def compile_keeping_tokens(kernels, step):
        compiled, captured = right(kernels, step), {}

        def replay(batch):
            if batch.padded and getattr(batch, "longest_chunk", 0):
                batch = replace(batch, token_ids=captured.setdefault(batch.layout(), batch.token_ids.clone()))
            return compiled(batch)

        return replay

    monkeypatch.setattr(CpuKernels, "compile", compile_keeping_tokens)

    wrong = [check.name for check in STEPS["graphs"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]

    assert wrong == ["graphs give the answers of eager runs, exact"]


def test_a_sampler_that_ignores_masks_and_a_score_that_is_slightly_off_are_caught(monkeypatch, tmp_path):
    sample, score = CpuKernels.sample, CpuKernels.score
    monkeypatch.setattr(CpuKernels, "sample", lambda *given: sample(*given[:-1], replace(given[-1], masks=None)))
    monkeypatch.setattr(CpuKernels, "score", lambda kernels, logits, *rest: score(kernels, logits * 1.00001, *rest))
    bench = Bench("cpu", SMALL, tmp_path, tmp_path)

    wrong = [check.name for step in ("sampler", "masks-and-scores") for check in STEPS[step](bench) if not check.passed]

    assert wrong == [
        "sampled tokens under masks",
        "tokens outside their masks, exact",
        "scores equal the generated log-probabilities, exact",
    ]


def test_a_swap_that_drops_its_last_block_is_caught(monkeypatch, tmp_path):
    right = BlockMemory.swap
    monkeypatch.setattr(
        BlockMemory, "swap", lambda memory, out, blocks, host: right(memory, out, blocks[:-1], host[:-1])
    )

    assert {check.passed for check in STEPS["swap"](Bench("cpu", SMALL, tmp_path, tmp_path))} == {False}


def test_a_tier_that_mixes_its_blocks_up_is_caught(monkeypatch, tmp_path):
    right = BlockCopier.copy
    monkeypatch.setattr(
        BlockCopier, "copy", lambda copier, out, blocks, host: right(copier, out, blocks if out else blocks[::-1], host)
    )

    wrong = [check.name for check in STEPS["tiers"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]
    assert wrong == [f"tokens that differ after a load from the {tier}" for tier in ("host", "disk")]


def test_a_back_end_that_replays_nothing_is_caught(monkeypatch, tmp_path):
    monkeypatch.setattr(CpuKernels, "compile", lambda kernels, step: step)

    wrong = [check.name for check in STEPS["graphs"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]

    assert wrong == ["several graphs with prefill were replayed, exact"]


def test_a_decode_that_is_rarely_wrong_in_a_crowd_is_caught(monkeypatch, tmp_path):
    right, calls = CpuKernels.attention, iter(range(1000))

    def attention(*arguments):
        out = right(*arguments)
        out[3:4, 0] += 1e-4 * (next(calls) == 20)
        return out

    monkeypatch.setattr(CpuKernels, "attention", attention)

    wrong = [check.name for check in STEPS["crowd"](Bench("cpu", SMALL, tmp_path, tmp_path)) if not check.passed]

    assert wrong == ["a crowd of decodes is the same every time, exact"]


def test_the_gain_of_graphs_for_prefill_leaves_out_their_gain_for_decodes(monkeypatch, tmp_path):
    """On this device an iteration takes 1 s with graphs. Without, it takes 3 s with prefill and 2 s otherwise."""
    start, clock = rig.engine_of, [0.0]

    def engine_of(*arguments, **settings):
        engine = start(*arguments, **settings)
        launch = engine.runner.launch_forward

        def timed(plan):
            clock[0] += 1 if settings["cuda_graphs"] else 2 + bool(plan.chunks)
            return launch(plan)

        engine.runner.launch_forward = timed
        return engine

    monkeypatch.setattr(rig, "engine_of", engine_of)
    monkeypatch.setattr(rig, "mark", lambda device: clock[0])

    figures = {figure.name: figure for figure in STEPS["load"](Bench("cpu", SMALL, tmp_path, tmp_path))}

    detail = figures["throughput under load, small model"].detail
    prefills, decodes = detail["prefill_iterations"], detail["decode_iterations"]
    assert min(prefills, decodes) > 0
    assert figures["gain of graphs for prefill, small model"].value == (3 * prefills + decodes) / (prefills + decodes)


@pytest.mark.parametrize(
    ("flags", "steps", "seconds"),
    [
        ([], list(STEPS), 900),
        (["--part=correctness"], list(PARTS["correctness"]), 450),
        (["--part=speed"], list(PARTS["speed"]), 450),
        (["--step=model", "--step=families"], ["model", "families"], 450),
        (["--time-limit=60"], list(STEPS), 60),
    ],
    ids=str,
)
def test_each_part_that_runs_adds_450_seconds_to_the_default_limit(monkeypatch, tmp_path, flags, steps, seconds):
    runs = []

    def run(suite, steps, profile, seconds, jobs):
        runs.append((list(steps), seconds))
        return [(name, Ended(0.0, None)) for name in steps]

    monkeypatch.setattr(Suite, "run", run)

    result = CliRunner().invoke(selftest, ["--device=cpu", f"--json={tmp_path}/out.json", *flags])

    assert (result.exit_code, runs) == (0, [(steps, seconds)])


def test_a_step_outside_the_chosen_part_is_refused():
    result = CliRunner().invoke(selftest, ["--part=speed", "--step=model"])

    assert result.exit_code == 1
    assert "--step is model; the steps of --part speed are attention-speed" in result.output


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
