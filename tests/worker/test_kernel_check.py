"""The kernel check on a CPU, and what it covers and allows on a GPU. test_gpu_fallbacks.py plants a GPU's faults."""

import itertools
import json
import os
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from checkpoints import edit_weights, save_model
from families import TYPICAL
from kernel_backends import HAS_GPU, backend
from model_oracle import load
from vision_checkpoints import save_vision_model

from ropeway.kernels.check.tracer import METHODS
from ropeway.kernels.check.verdict import first_fault
from ropeway.kernels.cpu import activations
from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.interface import Kernels, Routing, UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.kernels.sampling import Sampled
from ropeway.kernels.weight import Weight
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.startup.kernel_check import traced_calls

LIMITS = Limits(2, 20, blocks=0, block_tokens=16, max_loras=1, added_tokens=16)
HYBRID = "qwen3_5_moe_text"  # It launches every kernel but these two sets. The second has tests of its own.
LAUNCHED_BY = {
    "activate": "gpt2",
    "scale": "gemma3_text",
    "clamped_swiglu": "gpt_oss",
    **dict.fromkeys(("soft_cap", "normalize_heads"), "gemma4_text"),
    **dict.fromkeys(("clamp", "replace_rows"), "gemma4"),
}
ONLY_FOR_POOLING = ("add", "activated_linear", "encoder_attention", "pool", "unit_length")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in {HYBRID, *LAUNCHED_BY.values()}}
    for family, folder in folders.items():
        if family in TYPICAL:
            save_model(folder, family, **deepcopy(TYPICAL[family]))
        else:
            save_vision_model(folder, family)
    (folders[HYBRID] / "no adapters").touch()
    return folders


def calls_of(folder, kernels, context=40, draft_rows=0):
    model = Decoder(read_config(folder), Safetensors(folder), kernels, context)
    return traced_calls(model, replace(LIMITS, max_draft_rows=draft_rows))


def largest_error(calls, function):
    return torch.stack([case.error(case.run(function)) for call in calls for case in call.cases()]).max()


def test_every_method_that_launches_a_kernel_is_checked():
    without_kernels = {"check_attention", "allocate", "pack", "pack_experts", "unpack", "fallbacks", "compile"}
    through_others = {"rope_and_store", "attention", "collective", "pack_for_many_rows"}

    methods = {name for name, value in vars(Kernels).items() if callable(value) and not name.startswith("_")}

    assert methods - without_kernels - through_others == set(METHODS)


def scaled(result, arguments):
    if result is None:
        return arguments[0].mul_(1.01)
    if isinstance(result, Sampled):
        result.logprobs.mul_(1.01)
        return result
    if isinstance(result, Routing):
        return replace(result, weights=result.weights * 1.01)
    return replace(result, scales=result.scales * 1.01) if isinstance(result, Weight) else result * 1.01


@pytest.mark.parametrize("method", [method for method in METHODS if method not in ONLY_FOR_POOLING])
def test_a_cpu_kernel_that_is_one_percent_off_stops_the_start_by_name(folders, monkeypatch, method):
    right = getattr(CpuKernels, method)

    def wrong(kernels, *arguments):
        if method == "take" and not arguments[0].is_floating_point():
            return right(kernels, *arguments)
        return scaled(right(kernels, *arguments), arguments)

    monkeypatch.setattr(CpuKernels, method, wrong)
    monkeypatch.setattr("ropeway.worker.adapters.watcher.Watcher.start", lambda self: None)
    folder = folders[LAUNCHED_BY.get(method, HYBRID)]

    with pytest.raises(UnsupportedError, match=f"the kernel {method} failed its check: it (is off by|gave a wrong)"):
        load(folder, quantize="int4", lora_file=folders[HYBRID] / "no adapters")


def test_a_cpu_kernel_that_is_wrong_for_one_height_of_tile_is_found(tiny, monkeypatch):
    right = CpuKernels.linear

    def wrong_in_one_value(kernels, x, layer):
        out = right(kernels, x, layer)
        out[4:5, -1] += 0.2 * (len(x) == 5)
        return out

    monkeypatch.setattr(CpuKernels, "linear", wrong_in_one_value)

    with pytest.raises(
        UnsupportedError, match=r"the kernel linear .* \(float weights, 64 inputs, 128 outputs; batch size 5\)"
    ):
        load(tiny)


def test_a_cpu_kernel_whose_last_bit_differs_between_launches_stops_the_start(tiny, monkeypatch):
    right, launches = CpuKernels.attention, itertools.count()

    def racing(*arguments):
        out = right(*arguments)
        out.view(torch.int32)[0, 0] ^= next(launches) == 1
        return out

    monkeypatch.setattr(CpuKernels, "attention", racing)

    with pytest.raises(UnsupportedError, match=r"the kernel self_attention .* gave different results in two launches"):
        load(tiny)


@pytest.mark.parametrize("method", ["self_attention", "convolve", "delta_rule"])
def test_a_worker_that_speculates_finds_a_kernel_that_mistreats_drafts(folders, method):
    """Attention is one percent off, and the others store the state that follows the drafts."""
    kernels = backend("cpu")
    right = getattr(kernels, method)

    def wrong(*arguments):
        if method == "self_attention":
            return right(*arguments) * (1.01 if arguments[3].drafts else 1)
        return right(*arguments[:-1], replace(arguments[-1], drafts=False))

    plain, speculating = (
        [call for call in calls_of(folders[HYBRID], kernels, draft_rows=rows) if call.method == method]
        for rows in (0, 8)
    )

    assert largest_error(speculating, right) < 1
    assert largest_error(plain, wrong) < 1 < largest_error(speculating, wrong)


def test_attention_that_is_wrong_only_over_a_shared_prefix_is_found(tiny):
    kernels = backend("cpu")

    def wrong(qkv, rotary, cache, batch, *rest):
        slots = batch.slots.unique()
        shares = len(batch.block_tables[slots, 256 // 16 - 1].unique()) < len(slots)
        return kernels.self_attention(qkv, rotary, cache, batch, *rest) * (1.01 if shares else 1)

    calls = [call for call in calls_of(tiny, kernels, context=300) if call.method == "self_attention"]

    assert first_fault(calls, kernels.self_attention) is None
    assert "is off by" in first_fault(calls, wrong)


def test_a_cpu_kernel_that_does_not_compile_stops_the_start(tiny, monkeypatch):
    def gated(task, scratch, width, out, x, x_stride, gates, gates_stride, activation):
        out[0] = "text"

    monkeypatch.setattr(activations, "gated", gated)
    monkeypatch.setattr("ropeway.kernels.cpu.disk_cache.cache_folder", lambda: None)

    with pytest.raises(UnsupportedError, match=r"the kernel gated .* did not compile or run: .* Cannot cast"):
        load(tiny)


def test_a_fault_of_the_check_is_not_blamed_on_a_kernel_and_can_be_skipped(tiny, monkeypatch):
    monkeypatch.setattr(ReferenceKernels, "gated", None)

    with pytest.raises(UnsupportedError, match=r"the kernel check itself failed, at gated .* --no-kernel-check"):
        load(tiny)
    assert load(tiny, kernel_check=False).fallbacks == {}


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn], ids=str)
def test_at_a_gpu_s_length_and_tolerance_the_loss_of_one_stripe_of_keys_is_found(tiny, kv_dtype):
    """SDPA in bfloat16 stands in for the kernel, and a window hides the first 128 of 4,400 keys."""
    kernels = backend("triton-fast", kv_dtype=kv_dtype)
    kernels.dtype = torch.bfloat16
    model = Decoder(replace(read_config(tiny), positions=8192), Safetensors(tiny), kernels)
    calls = [call for call in traced_calls(model, LIMITS) if call.method == "self_attention"]
    sdpa = kernels.fallbacks("self_attention")[0].function

    assert largest_error(calls, sdpa) < 0.5
    assert largest_error(calls, lambda *arguments: sdpa(*arguments[:-1], replace(arguments[-1], window=4400 - 128))) > 2


def test_a_draft_model_s_kernels_are_checked_too(folders, tiny, tmp_path, monkeypatch):
    save_model(tmp_path, "llama", intermediate_size=48)
    right = CpuKernels.gated
    monkeypatch.setattr(CpuKernels, "gated", lambda self, x, *rest: right(self, x, *rest) + (x.shape[1] == 48))

    with pytest.raises(UnsupportedError, match=r"the kernel gated .* rows of 48"):
        load(tiny, draft_model=str(tmp_path))


def test_a_replay_that_keeps_its_first_inputs_stops_the_start(tiny, monkeypatch):
    right = CpuKernels.compile

    def compile_keeping_tokens(kernels, step):
        compiled, first = right(kernels, step), {}

        def replay(batch):
            if hasattr(batch, "token_ids"):
                batch = replace(batch, token_ids=first.setdefault(batch.layout(), batch.token_ids.clone()))
            return compiled(batch)

        return replay

    monkeypatch.setattr(CpuKernels, "compile", compile_keeping_tokens)

    with pytest.raises(UnsupportedError, match="A replayed iteration gave other results than an eager one"):
        load(tiny)


@pytest.mark.parametrize("quantize", [None, "int8", "int4", "fp8"])
def test_uneven_weights_fail_no_sound_kernel(tmp_path, quantize):
    """Trained models have rows and columns that are hundreds of times the rest, and some that are all zero."""

    def make_uneven(tensors):
        for matrix in (each for each in tensors.values() if each.ndim == 2):
            matrix[1] *= 300
            matrix[2] = 0
            matrix[2:, 3] *= 300
            matrix[:, 4] = 0

    save_model(tmp_path, "qwen2")
    edit_weights(tmp_path, make_uneven)

    for kernels in (backend("cpu", quantize=quantize), backend("triton-fast", quantize=quantize)):
        for method in ("embed", "linear", "logits"):
            calls = [call for call in calls_of(tmp_path, kernels) if call.method == method]
            assert largest_error(calls, getattr(kernels, method)) < 0.5, (kernels.name, method)


@pytest.mark.parametrize(
    ("family", "name", "formats"),
    [
        (HYBRID, "triton-fast", {"quantize": "int4", "kv_dtype": torch.float8_e4m3fn}),
        (HYBRID, "triton", {"quantize": "fp8"}),
        ("gemma3_text", "triton-fast", {"quantize": "int8", "kv_dtype": torch.int8}),
        ("gpt2", "triton", {}),
    ],
    ids=str,
)
def test_sound_triton_kernels_use_under_half_of_their_tolerance(folders, family, name, formats):
    kernels = backend(name, **formats)

    for call in calls_of(folders[family], kernels, draft_rows=8 * (family == HYBRID and not kernels.exact)):
        assert largest_error([call], getattr(kernels, call.method)) < 0.5, call[:2]


@pytest.mark.skipif(HAS_GPU, reason="it stands in for a GPU's bfloat16")
@pytest.mark.parametrize("family", [HYBRID, "gpt2", "gemma3_text"])
@pytest.mark.parametrize("formats", [{}, {"quantize": "int4", "kv_dtype": torch.int8}, {"quantize": "fp8"}], ids=str)
def test_torch_s_operations_pass_in_bfloat16(folders, family, formats):
    """The interpreter cannot run bfloat16, but torch can. So this also shows that the tolerances fit that format."""
    kernels = backend("triton-fast", **formats)
    kernels.dtype, kernels.kv_dtype = torch.bfloat16, formats.get("kv_dtype", torch.bfloat16)

    for call in calls_of(folders[family], kernels, context=500):
        if call.method != "delta_rule" and kernels.fallbacks(call.method):
            assert largest_error([call], kernels.fallbacks(call.method)[-1].function) < 0.5, call[:2]


def test_sdpa_is_right_in_slices(folders, monkeypatch):
    kernels = backend("triton-fast")
    monkeypatch.setattr("ropeway.kernels.cuda.sdpa._KEYS_AT_ONCE", 130)
    monkeypatch.setattr("ropeway.kernels.cuda.sdpa._MASK_CELLS", 700)
    calls = [call for call in calls_of(folders["gemma3_text"], kernels, 60, 8) if call.method == "self_attention"]

    assert len(calls) == 2, "with a window and without"
    assert first_fault(calls, kernels.fallbacks("self_attention")[0].function) is None


def test_the_check_launches_every_build_that_serving_does_at_real_shapes():
    """Triton's own key tells builds apart, so this needs a process in which it does not interpret."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).parents[1] / "support/unchecked_builds.py"

    by_model = json.loads(subprocess.check_output([sys.executable, script], env=environment))

    assert all(each["served"] > 20 for each in by_model.values())
    assert {model: each["unchecked"] for model, each in by_model.items() if each["unchecked"]} == {}
