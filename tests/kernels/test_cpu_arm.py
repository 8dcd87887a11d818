"""The kernels as Arm servers compile them, run under QEMU. A stream may move between such a worker and any other."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from packages import package
from programs import program

package("numba")

import arm_emulator
import kernel_digests

# For each of LLVM's processors: the QEMU model that runs its code, and the instruction that multiplies bytes.
PROCESSORS = {"neoverse-n1": ("neoverse-n1", "sdot"), "neoverse-v1": ("max,sve256=on", "smmla")}
# Patterns for the names of the kernels' object files.
INTEGER_KERNELS = {"int4": "linear-float32-int32", "int8": "linear-*-int8", "int8 keys": "attend-*-int8"}
FLOAT_KERNELS = {"bf16": "linear-bfloat16-*", "fp16 cache": "attend-float16-*"}
BRANCH = re.compile(r"(?:b|b\.\w+|[ct]bn?z)\t(?:.*, )?([0-9a-f]+) <")


@dataclass(frozen=True)
class Build:
    folder: Path
    product: str
    digests: dict[str, str]

    def loops(self, kernel, instruction):
        """The kernel's innermost loops that have the instruction, each as a list of its lines of assembly."""
        (code,) = self.folder.glob(f"{kernel}.o")
        listing = subprocess.check_output([arm_emulator.DISASSEMBLER, "-d", "--no-show-raw-insn", code], text=True)
        loops, block = [], {}
        for address, line in re.findall(r"^ +([0-9a-f]+):\t(.*)$", listing, re.MULTILINE):
            block[address] = line
            if branch := BRANCH.match(line):
                if branch[1] in block:
                    loops.append([*block.values()][[*block].index(branch[1]) :])
                block = {}
        return [loop for loop in loops if count(loop, instruction)]


def count(loop, instruction):
    return sum(line.startswith(f"{instruction}\t") for line in loop)


def spills(loop):
    return [line for line in loop if "[sp" in line]


@pytest.fixture(scope="module", params=PROCESSORS)
def build(request, tmp_path_factory):
    for name in (arm_emulator.COMPILER, arm_emulator.DISASSEMBLER, arm_emulator.EMULATOR):
        program(name)
    folder, (model, product) = tmp_path_factory.mktemp(request.param), PROCESSORS[request.param]
    output = subprocess.check_output([sys.executable, arm_emulator.__file__, request.param, model, folder])
    return Build(folder, product, json.loads(output))


@pytest.mark.timeout(900)  # It waits for every kernel to compile, for both machines.
def test_arm_gives_the_same_bits_as_this_machine(build):
    assert build.digests == kernel_digests.digests()


@pytest.mark.parametrize("kernel", INTEGER_KERNELS)
def test_every_height_of_an_integer_tile_multiplies_bytes_and_stays_in_registers(build, kernel):
    loops = build.loops(INTEGER_KERNELS[kernel], build.product)

    assert len(loops) >= 6
    for loop in loops:
        assert not spills(loop)
        assert len(loop) < 3.5 * count(
            loop, build.product
        )  # One row of int4 has the most: it unpacks for each product.


@pytest.mark.parametrize("kernel", FLOAT_KERNELS)
def test_the_float_tile_stays_in_registers(build, kernel):
    loops = [loop for loop in build.loops(FLOAT_KERNELS[kernel], "fmla") if count(loop, "prfm")]

    assert len(loops) >= 6
    assert not any(map(spills, loops))
