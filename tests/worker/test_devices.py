"""What a user is told when the NVIDIA driver is too old. Each process loads a stand-in for the driver's libraries."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

LIBCUDA = "int cuDriverGetVersion(int *version) { *version = VERSION; return STATUS; }"
NVML = """
#include <string.h>
int nvmlInit_v2(void) { return STATUS; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strncpy(out, "550.54.15", size); return 0; }
"""
TOO_OLD = (
    "NVIDIA driver 550.54.15 supports only CUDA 12.4 and torch needs CUDA 13: "
    "upgrade the driver to 580 or later, or install a torch that is built for CUDA 12"
)
# The installed torch may be any build, so the commands are told which CUDA it is for.
WITH_CUDA_13 = "from ropeway.worker.startup import devices; devices._torch_cuda_major = lambda: 13; "


def install_driver(folder, version, status=0, nvml_status=0):
    for name, source, result in (("libcuda.so.1", LIBCUDA, status), ("libnvidia-ml.so.1", NVML, nvml_status)):
        flags = ["-shared", "-fPIC", f"-DVERSION={version}", f"-DSTATUS={result}", "-o", folder / name, "-xc", "-"]
        subprocess.run(["cc", *flags], input=source, text=True, check=True)


def run(folder, code, *arguments):
    """Run Python in `folder`, whose libraries and packages come before the machine's."""
    command = [sys.executable, "-c", code, *arguments]
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


def check_driver(folder, torch_cuda, device):
    """What `check_driver` returns and what it logs, beside a torch that cannot be imported."""
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").write_text("raise AssertionError('torch was imported')")
    (folder / "torch/version.py").write_text(f"cuda = {torch_cuda!r}")
    done = run(folder, f"from ropeway.worker.startup.devices import check_driver; print(check_driver({device!r}))")
    return done.stdout.strip(), done.stderr.strip()


@pytest.mark.parametrize(
    ("version", "status", "torch_cuda", "device"),
    [
        pytest.param(13000, 0, "13.0", "cuda:1", id="the same version"),
        pytest.param(12040, 0, "12.8", "auto", id="an older minor version"),
        pytest.param(13010, 0, "12.8", "auto", id="a newer driver"),
        pytest.param(12040, 0, None, "auto", id="torch for CPUs"),
        pytest.param(12040, 0, "13.0", "cpu", id="the CPU was asked for"),
        pytest.param(0, 34, "13.0", "auto", id="the toolkit's stub library"),
    ],
)
def test_a_driver_that_is_no_obstacle_is_not_mentioned(tmp_path, version, status, torch_cuda, device):
    install_driver(tmp_path, version, status)

    assert check_driver(tmp_path, torch_cuda, device) == (device, "")


def test_without_nvml_or_a_torch_for_that_driver_the_warning_names_neither(tmp_path):
    install_driver(tmp_path, 11080, nvml_status=18)
    problem = "the NVIDIA driver supports only CUDA 11.8 and torch needs CUDA 12: upgrade the driver to 525 or later"

    assert check_driver(tmp_path, "12.8", "auto") == ("cpu", f"Using the CPU, because {problem}")


@pytest.mark.parametrize("command", ["serve MODEL --port=0 --http-port=0", "worker MODEL", "selftest"])
def test_a_command_that_is_given_a_gpu_stops_with_one_line(tmp_path, tiny, command):
    install_driver(tmp_path, 12040)
    arguments = [tiny if word == "MODEL" else word for word in command.split()]

    done = run(tmp_path, WITH_CUDA_13 + "import ropeway.cli.__main__", *arguments, "--device=cuda")

    complaints = [line for line in done.stderr.splitlines() if '"level": "info"' not in line]
    assert done.returncode == 1
    assert complaints == [f"Error: --device is cuda, but {TOO_OLD}"]


def test_auto_warns_once_and_gives_every_worker_the_cpu(tmp_path):
    install_driver(tmp_path, 12040)
    code = "from ropeway.supervision.devices import *; print(*(each.device for each in spread(WorkerSettings(), 2)))"

    done = run(tmp_path, WITH_CUDA_13 + code)

    assert (done.stdout, done.stderr) == ("cpu cpu\n", f"Using the CPU, because {TOO_OLD}\n")
