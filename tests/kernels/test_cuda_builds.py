"""What the compiler makes of the GPU kernels for an A100 and an H100."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("triton")

import kernel_builds

from ropeway.kernels.cuda import int8_matmul, matmul
from ropeway.kernels.cuda.attention_tiles import choose_tiles
from ropeway.kernels.cuda.gpu import Gpu

MATRIX_KERNELS = {"_attend_splits", "_attend_chunks", "_linear", "_int8_linear"}
STREAMING_KERNELS = {"_gather", "_normalize", "_silu_mul", "_gelu", "_rope_and_store", "_scan", "_weigh"}

pytestmark = pytest.mark.parametrize("capability", kernel_builds.GPUS)


def build(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    lines = subprocess.check_output([sys.executable, kernel_builds.__file__, str(capability)], env=environment)
    return [json.loads(line) for line in lines.splitlines()]


@pytest.fixture(scope="module")
def all_builds():
    with ThreadPoolExecutor() as pool:
        return dict(zip(kernel_builds.GPUS, pool.map(build, kernel_builds.GPUS), strict=True))


@pytest.fixture
def builds(all_builds, capability):
    return all_builds[capability]


def named(builds, names):
    assert names <= {kernel["name"] for kernel in builds}
    return [kernel for kernel in builds if kernel["name"] in names]


def is_fast_decode(kernel):
    return kernel["name"] == "_attend_splits" and kernel["options"]["STRIPE"] == choose_tiles(Gpu(), exact=False).stripe


@pytest.mark.parametrize(("name", "module"), [("_linear", matmul), ("_int8_linear", int8_matmul)], ids=["bf16", "int8"])
def test_every_tiling_of_the_linear_layer_is_built(builds, capability, name, module):
    tilings = module.TILINGS if capability == 90 else module.TILINGS[1:]
    options = [kernel["options"] for kernel in named(builds, {name})]

    assert {(each["TILE_ROWS"], each["TILE_OUTPUTS"]) for each in options} == {tiling[:2] for tiling in tilings}


def test_no_kernel_spills_registers(builds):
    assert [kernel for kernel in builds if kernel["spilled_bytes"]] == []


def test_every_kernel_fits_in_shared_memory(builds, capability):
    assert max(kernel["shared_bytes"] for kernel in builds) <= kernel_builds.GPUS[capability].shared_bytes


def test_no_batch_compiles_a_kernel_after_the_warm_up(builds):
    assert {kernel["stage"] for kernel in builds} == {"warm-up", "other models"}


def test_matrix_kernels_feed_the_tensor_cores_from_a_pipeline(builds, capability):
    for kernel in named(builds, MATRIX_KERNELS):
        instruction = "wgmma" if capability == 90 and not is_fast_decode(kernel) else "mma"
        assert kernel["matrix_instructions"] == [instruction], kernel
        assert kernel["pipelined"], kernel


def test_exact_decode_and_prefill_each_sum_a_row_within_one_warp(builds):
    for kernel in named(builds, {"_attend_splits", "_attend_chunks"}):
        assert is_fast_decode(kernel) or kernel["warps_along_a_row"] == ["1"], kernel


def test_every_int8_tiling_feeds_its_inputs_in_the_same_order_and_from_registers(builds):
    """The compiler shuffles a widened operand's inputs by its width, which would change how a sum rounds."""
    widths = [dict(kernel["operand_widths"]).get("0") for kernel in named(builds, {"_int8_linear"})]

    assert len(set(widths)) == 1
    assert None not in widths


def test_streaming_kernels_load_16_bytes_at_a_time(builds):
    assert [kernel for kernel in named(builds, STREAMING_KERNELS) if not kernel["wide_loads"]] == []
