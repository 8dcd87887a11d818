"""Which ptxas makes the machine code. Each case has a process of its own, since Triton remembers the choice."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not any(metadata.distributions(name="nvidia-cuda-nvcc")), reason="needs NVIDIA's wheel")

BUNDLED = str(Path(triton.__file__).parent / "backends/nvidia/bin/ptxas")
BUILD = """
import dataclasses, json, re, sys
import kernel_builds as builds
from kernel_facts import describe
from kernel_matrix import GPUS, Attention
from ropeway.kernels.cuda import assembler

capability, driver = int(sys.argv[1]), int(sys.argv[2])
assembler.driver_cuda_version = lambda: (driver, 0)
compiler, chosen = builds.Compiler(capability), assembler.use_best_assembler(GPUS[capability].capability)
gpu = dataclasses.replace(GPUS[capability], sound_assembler=chosen.sound)
kernels = builds.backend(gpu, quantize="int8")
kernels.linear(builds.empty(64, 256), kernels.pack(builds.empty(256, 256)))
[(kernel, _)] = compiler._launched.values()
release = sum(re.findall(rb"release (\\d+)\\.(\\d+)", kernel.asm["cubin"]), ())  # Before 13, ptxas writes none.
print(json.dumps([str(chosen), list(map(int, release)), describe(kernel)["matrix_instructions"]]))
"""


def build(capability, driver, **variables):
    """Return the version that was chosen, the release that the machine code names, its instructions, and the log."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")} | variables
    done = subprocess.run(
        [sys.executable, "-c", BUILD, str(capability), str(driver)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return *json.loads(done.stdout), done.stderr


@pytest.mark.parametrize(
    ("capability", "instruction", "variables"),
    [(90, "wgmma", {"TRITON_PTXAS_PATH": BUNDLED}), (100, "tcgen05", {})],
    ids=["Hopper, in an image that names an old one", "Blackwell"],
)
def test_the_wheel_s_assembler_is_used_with_no_step_by_the_user(capability, instruction, variables):
    version, release, instructions, log = build(capability, 13, **variables)

    assert version == metadata.version("nvidia-cuda-nvcc")
    assert release >= [13, 3]
    assert (instructions, log) == ([instruction], "")


def test_a_driver_that_cannot_load_its_code_gets_triton_s_own_and_no_wgmma():
    version, release, instructions, log = build(90, 12)

    assert (version[:3], release, instructions) == ("12.", [], ["mma"])
    assert "driver 580" in log
