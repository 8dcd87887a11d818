"""Chooses the device that a worker runs on, and checks that the NVIDIA driver is new enough for torch.

With a driver that is too old, torch still counts the GPUs, through NVML, and fails at their first use.
Only `resolve_device` imports torch, so that a router may call the rest.
"""

import ctypes
import logging
import runpy
from importlib.util import find_spec
from pathlib import Path

from ropeway.kernels.driver import driver_cuda_version
from ropeway.kernels.errors import UnsupportedError

_log = logging.getLogger(__name__)
# The first driver of each major version of CUDA. It also runs that version's later minor versions.
_FIRST_DRIVERS = {12: 525, 13: 580}
_NVML_VERSION_BYTES = 80


def resolve_device(name: str) -> str:
    """Return the value of --device as "cpu" or "cuda:N"."""
    import torch

    name = check_driver(name)
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return "cpu"
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise UnsupportedError(f"--device is {name}, but torch sees {torch.cuda.device_count()} GPUs")
    return f"cuda:{index}"


def check_driver(name: str) -> str:
    """Return the value of --device, unless the driver is too old: then "auto" becomes "cpu", and a GPU is refused."""
    problem = None if name == "cpu" else _driver_problem()
    if problem is None:
        return name
    if name != "auto":
        raise UnsupportedError(f"--device is {name}, but {problem}")
    _log.warning("Using the CPU, because %s", problem)
    return "cpu"


def _driver_problem() -> str | None:
    """Say how the driver falls short and what to do about it, or return None if it does not."""
    supported = driver_cuda_version()
    if supported is None:
        return None
    major, minor = supported
    needed = _torch_cuda_major()
    if needed is None or needed <= major:
        return None
    release = _driver_release()
    driver = f"NVIDIA driver {release}" if release else "the NVIDIA driver"
    remedy = "upgrade the driver"
    if needed in _FIRST_DRIVERS:
        remedy += f" to {_FIRST_DRIVERS[needed]} or later"
    if major in _FIRST_DRIVERS:  # No supported version of torch is built for an older CUDA.
        remedy += f", or install a torch that is built for CUDA {major}"
    return f"{driver} supports only CUDA {major}.{minor} and torch needs CUDA {needed}: {remedy}"


def _torch_cuda_major() -> int | None:
    """Read `torch.version.cuda` from its file, since torch takes seconds to import. A CPU build has none."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else None


def _driver_release() -> str:
    """Return the driver's version as nvidia-smi shows it, or an empty string where NVML does not work."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return ""
    release = ctypes.create_string_buffer(_NVML_VERSION_BYTES)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(release, _NVML_VERSION_BYTES)
        nvml.nvmlShutdown()
    return release.value.decode()
