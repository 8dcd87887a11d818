"""What the compiler makes of the GPU kernels. `.ci/build-kernels` runs these tests for every chip."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

pytest.importorskip("triton")

import kernel_builds
import triton
from kernel_matrix import CHIPS, GPUS, KNOWN_SPILLS, TENSOR_MEMORY_COLUMNS, attention_cases, real_shape_cases

from ropeway.kernels import cuda
from ropeway.kernels.cuda import matmul, packed_matmul

SCOPE = os.environ.get("KERNEL_BUILDS", "quick")
LINEAR_KERNELS = {"_linear", "_packed_linear"}
ATTENTION_KERNELS = {"_attend_prefixes", "_attend_splits", "_attend_chunks"}
STREAMING_KERNELS = {"_gather", "_normalize", "_gated", "_activate", "_rope_and_store", "_scan", "_weigh"}
STREAMING_KERNELS |= {
    "_rotate_in_place",
    "_unit_length",
    "_normalize_heads",
    "_clamped_swiglu",
    "_soft_cap",
    "_replace_rows",
}
BEST_INSTRUCTION = {90: "wgmma", 100: "tcgen05"}


def build(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    lines = subprocess.check_output([sys.executable, kernel_builds.__file__, str(capability), SCOPE], env=environment)
    return [json.loads(line) for line in lines.splitlines()]


@pytest.fixture(scope="module")
def all_builds():
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return dict(zip(CHIPS[SCOPE], pool.map(build, CHIPS[SCOPE]), strict=True))


@pytest.fixture(params=CHIPS[SCOPE], ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture
def builds(all_builds, capability):
    return [kernel for kernel in all_builds[capability] if kernel["stage"] != "planted fault"]


def named(builds, names):
    assert names <= {kernel["name"] for kernel in builds}
    return [kernel for kernel in builds if kernel["name"] in names]


def label(kernel):
    return f"{kernel['name']} for {kernel['case']}"


def labels(kernels):
    return [label(kernel) for kernel in kernels]


def test_every_kernel_that_the_back_end_launches_is_built(builds, capability):
    source = "\n".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^ +(\w+)\[.*\]\(", source, re.MULTILINE))

    assert {kernel["name"] for kernel in builds} == launched - (
        set() if GPUS[capability].has_fp8 else {"_quantize_rows"}
    )


@pytest.mark.parametrize(
    ("name", "module"), [("_linear", matmul), ("_packed_linear", packed_matmul)], ids=["bf16", "int8"]
)
def test_every_tiling_of_the_linear_layer_is_built(builds, capability, name, module):
    tilings = module.TILINGS if capability in BEST_INSTRUCTION else module.TILINGS[1:]
    options = [kernel["options"] for kernel in named(builds, {name})]

    assert {(each["TILE_ROWS"], each["TILE_OUTPUTS"]) for each in options} == {tiling[:2] for tiling in tilings}


def test_no_kernel_spills_registers_but_those_that_are_listed(builds, capability):
    version = ".".join(triton.__version__.split(".")[:2])
    known = KNOWN_SPILLS.get((version, capability), {})

    def allowed(kernel):
        return max((size for pattern, size in known.items() if fnmatchcase(label(kernel), pattern)), default=0)

    spilling = [kernel for kernel in builds if kernel["spilled_bytes"] > allowed(kernel)]
    assert {label(kernel): kernel["spilled_bytes"] for kernel in spilling} == {}


def test_every_kernel_fits_in_shared_memory(builds, capability):
    assert labels(kernel for kernel in builds if kernel["shared_bytes"] > GPUS[capability].shared_bytes) == []


def test_only_tcgen05_takes_tensor_memory_and_no_more_than_there_is(builds):
    for kernel in builds:
        assert bool(kernel["tensor_memory_columns"]) == ("tcgen05" in kernel["matrix_instructions"]), kernel
        assert kernel["tensor_memory_columns"] <= TENSOR_MEMORY_COLUMNS, kernel


def test_no_batch_compiles_a_kernel_after_the_warm_up(builds):
    assert labels(kernel for kernel in builds if kernel["stage"] == "serving") == []


def test_no_kernel_writes_a_register_that_a_wgmma_is_reading(all_builds):
    builds = [kernel for kernel in all_builds[90] if kernel["stage"] != "planted fault"]

    assert labels(kernel for kernel in builds if kernel["early_writes"]) == []
    widening = [each for each in named(builds, {"_packed_linear"}) if each["options"]["FORMAT"] not in ("float", "fp8")]
    assert all(kernel["wgmmas_from_registers"] for kernel in widening)
    assert any(kernel["wgmmas_from_registers"] for kernel in named(builds, {"_attend_chunks"}))


def test_the_scan_finds_such_writes_in_the_int8_product_without_its_wait(all_builds):
    """If this fails under every Triton that ropeway accepts, the compiler is mended and the wait can go."""
    (planted,) = (kernel for kernel in all_builds[90] if kernel["case"] == "no wait")

    assert planted["early_writes"]


def test_no_two_products_share_their_sums(all_builds, builds):
    """Blackwell gets that wrong in a loop (triton-lang/triton#10821)."""
    (planted,) = (kernel for kernel in all_builds[90] if kernel["case"] == "two products")

    assert planted["chained_products"]
    assert labels(kernel for kernel in builds if kernel["chained_products"]) == []


def test_delta_net_s_prefill_uses_the_tensor_cores(builds, capability):
    for kernel in named(builds, {"_invert_tiles", "_carry_memory"}):
        assert BEST_INSTRUCTION.get(capability, "mma") in kernel["matrix_instructions"], kernel


def test_matrix_kernels_feed_the_tensor_cores_from_a_pipeline(builds, capability):
    """Every tiling of a linear layer thus has the same instruction, which its batch invariance needs."""
    for kernel in named(builds, LINEAR_KERNELS | ATTENTION_KERNELS):
        is_short = kernel["name"] in ATTENTION_KERNELS and kernel["options"]["ROWS"] < 64
        instruction = "mma" if is_short else BEST_INSTRUCTION.get(capability, "mma")
        assert kernel["matrix_instructions"] == [instruction], kernel
        if kernel["options"].get("HEAD_DIM") != 16:  # Such a tile has less than 16 bytes for each thread to copy.
            assert kernel["pipelined"], kernel


def test_an_encoder_s_attention_feeds_the_tensor_cores_from_a_pipeline(builds, capability):
    for kernel in named(builds, {"_attend_packed"}):
        assert kernel["matrix_instructions"] == [BEST_INSTRUCTION.get(capability, "mma")], kernel
        assert kernel["pipelined"], kernel


def test_exact_decode_and_prefill_multiply_and_sum_a_row_alike(builds, capability):
    for case in attention_cases(SCOPE, capability):
        if case.exact:
            own = [kernel for kernel in builds if kernel["case"] == str(case)]
            prefixes, decode, prefill, with_drafts = named(own, ATTENTION_KERNELS)
            assert decode["row_reductions"], case
            for fact in ("matrix_instructions", "operand_widths", "row_reductions"):
                assert decode[fact] == prefill[fact] == with_drafts[fact] == prefixes[fact], case


def test_a_shared_prefix_is_multiplied_and_summed_as_a_decode_s_own_keys_are(builds, capability):
    """Its tile may have more rows, which changes no row's sum while the warps divide the keys alike."""
    for case in attention_cases(SCOPE, capability):
        own = named(
            [kernel for kernel in builds if kernel["case"] == str(case)], {"_attend_prefixes", "_attend_splits"}
        )
        sums = [{each.split(" x ")[1] for each in kernel["row_reductions"] if "mma" in each} for kernel in own]
        products = [(kernel["matrix_instructions"], kernel["operand_widths"]) for kernel in own]
        assert sums == sums[:1] * len(own), case
        assert products == products[:1] * len(own), case


def test_the_recurrence_sums_alike_with_drafts_and_without(builds):
    kernels = named([kernel for kernel in builds if kernel["case"] == "delta net"], {"_delta_rule"})

    assert {kernel["options"]["DRAFTS"] for kernel in kernels} == {False, True}
    assert kernels[0]["row_reductions"]
    assert all(kernel["row_reductions"] == kernels[0]["row_reductions"] for kernel in kernels)


@pytest.mark.parametrize("names", [{"_scan"}, {"_choose", "_score"}], ids=["masked or not", "sampled or scored"])
def test_both_builds_of_a_log_probability_sum_alike(builds, names):
    cases = {kernel["case"] for kernel in builds if kernel["case"].startswith("masks and scores")}
    assert cases
    for case in cases:
        first, second = named([kernel for kernel in builds if kernel["case"] == case], names)
        assert first["vector_sums"], case
        assert first["vector_sums"] == second["vector_sums"], case


def test_the_last_program_of_a_decode_sees_the_splits_of_the_others(builds):
    """The interpreter has no threads and no caches, so only the compiled code can show this."""
    for kernel in named(builds, {"_attend_splits"}):
        assert kernel["around_acquire"] == {"before": "bar.sync", "after": "bar.sync", "loads": ["ld.global.cg"]}, (
            kernel
        )


def test_every_tiling_of_a_format_feeds_its_inputs_in_the_same_order(builds, capability):
    """The compiler shuffles a register operand's inputs by its width, which would change how a sum rounds.

    `tcgen05` takes no operand from registers.
    """
    by_format = {}
    for kernel in named(builds, {"_packed_linear"}):
        by_format.setdefault(kernel["options"]["FORMAT"], set()).add(dict(kernel["operand_widths"]).get("0"))

    assert {format: len(widths) for format, widths in by_format.items()} == dict.fromkeys(by_format, 1)
    assert (None in by_format["int8"]) == (capability == 100)


def test_streaming_kernels_load_16_bytes_at_a_time(builds, capability):
    """Heads of 16 are too small to give each thread that much, and an odd vocabulary's rows are not aligned.

    A whole model also gathers rows of one word, which say where each token's embedding is.
    """
    of_one_word = {f"_gather for {name} in {format}" for name, format in real_shape_cases(SCOPE, capability)}
    streaming = [kernel for kernel in named(builds, STREAMING_KERNELS) if kernel["options"].get("HEAD_DIM") != 16]
    streaming = [kernel for kernel in streaming if str(kernel_builds.ODD_VOCAB) not in kernel["case"]]
    streaming = [kernel for kernel in streaming if label(kernel) not in of_one_word]

    assert labels(kernel for kernel in streaming if not kernel["wide_loads"]) == []
