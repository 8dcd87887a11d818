"""Chooses the ptxas with which Triton makes machine code.

Before release 13.3, ptxas may reuse the registers that a `wgmma` is still reading, and it miscompiles some packed
arithmetic (triton-lang/triton#11781, #11581). Triton 3.6 and 3.7 bring older ones, so NVIDIA's wheel supplies ours.
"""

import logging
import os
import re
import subprocess
from functools import cache
from importlib import metadata
from typing import NamedTuple

import triton

from ropeway.kernels.driver import driver_cuda_version

_log = logging.getLogger(__name__)
FIRST_SOUND_VERSION = (13, 3)
_WHEEL = "nvidia-cuda-nvcc"


class Assembler(NamedTuple):
    path: str
    version: tuple[int, ...]

    def __str__(self) -> str:
        return ".".join(map(str, self.version))

    @property
    def sound(self) -> bool:
        return self.version >= FIRST_SOUND_VERSION


@cache
def use_best_assembler(capability: tuple[int, int]) -> Assembler:
    """Point Triton at a sound ptxas, and return the one that it will use. Call this before any kernel is compiled.

    The one that Triton's own variable names is kept if it is sound. If there is no sound one, `wgmma` is turned off.
    """
    knob = "ptxas_blackwell" if capability[0] >= 10 else "ptxas"
    current = _assembler_at(getattr(triton.knobs.nvidia, knob).path)
    driver = driver_cuda_version()
    for assembler in (current, *map(_assembler_at, _paths_in_wheel())):
        driver_loads_it = driver is None or assembler.version[0] <= driver[0]
        if assembler.sound and driver_loads_it:
            setattr(triton.knobs.nvidia, knob, assembler.path)
            return assembler

    if not current.sound:
        os.environ["DISABLE_MMA_V3"] = "1"
        _log.warning(
            "Compiling with ptxas %s, which has known faults%s. To replace it, install %s>=13.3 and NVIDIA driver 580 "
            "or later",
            current,
            ", so the fastest matrix instructions are not used" if capability[0] == 9 else "",
            _WHEEL,
        )
    return current


def _paths_in_wheel() -> list[str]:
    files = [file for wheel in metadata.distributions(name=_WHEEL) for file in wheel.files or ()]
    return [str(file.locate()) for file in files if file.name == "ptxas"]


def _assembler_at(path: str) -> Assembler:
    banner = subprocess.check_output([path, "--version"], text=True)
    return Assembler(path, tuple(map(int, re.findall(r"V(\d+)\.(\d+)\.(\d+)", banner)[0])))
