"""A stream may move between workers whose processors differ."""

import json
import os
import platform
import subprocess
import sys

import pytest
from packages import package

package("numba")

import kernel_digests

from ropeway.kernels.cpu.tile import TILE_PANELS


def digests_on(cpu, features, *names):
    environment = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    return json.loads(subprocess.check_output([sys.executable, kernel_digests.__file__, *names], env=environment))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_a_processor_without_f16c_or_avx_gives_the_same_bits():
    """Attention converts to float16 and back."""
    _, digests = digests_on("x86-64-v2", "", "attention")

    assert digests == kernel_digests.digests("attention")


@pytest.mark.skipif(TILE_PANELS == 1, reason="needs AVX-512")
def test_avx_512_and_avx2_give_the_same_bits():
    tile, digests = digests_on("haswell", "+avx2,+fma,+f16c")

    assert tile == [6, 1]
    assert digests == kernel_digests.digests()
