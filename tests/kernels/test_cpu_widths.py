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

from ropeway.kernels.cpu.native import FEATURES


def digests_on(cpu, features):
    environment = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    return json.loads(subprocess.check_output([sys.executable, kernel_digests.__file__], env=environment))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_a_processor_without_f16c_or_avx_gives_the_same_bits():
    """Its vectors have 128 bits, and library calls do its fused multiply-adds and its conversions of float16."""
    _, digests = digests_on("x86-64-v2", "")

    assert digests == kernel_digests.digests()


@pytest.mark.skipif(not FEATURES & {"+avx512f", "+avxvnni"}, reason="needs AVX-512 or AVX-VNNI")
def test_avx_512_or_vnni_and_plain_avx2_give_the_same_bits():
    tile, digests = digests_on("haswell", "+avx2,+fma,+f16c")

    assert tile == [6, 1]
    assert digests == kernel_digests.digests()
