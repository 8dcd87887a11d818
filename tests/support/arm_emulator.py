"""Prints the digests of `kernel_digests` for an Arm processor, on any machine.

usage: arm_emulator.py LLVM_CPU QEMU_CPU FOLDER [CASE...]

numba compiles for Arm in this process, at the host's speed, and only the kernels' machine code runs under QEMU.
Each kernel is left in FOLDER, as an object file named for the kernel and the dtypes that it takes.
"""

import json
import os
import struct
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch
from llvmlite import binding

COMPILER, EMULATOR, DISASSEMBLER = "aarch64-linux-gnu-gcc", "qemu-aarch64", "aarch64-linux-gnu-objdump"
_WORDS = 41  # As in arm_launch.c.


class Emulator:
    """Runs each launch at once, on a copy of its tensors' memory, and copies that back."""

    def __init__(self, cpu, folder):
        self._cpu, self._folder = cpu, folder
        self._executable = cache(self._link)
        self._main = folder / "main"
        subprocess.run([COMPILER, "-c", Path(__file__).with_name("arm_launch.c"), "-o", self._main], check=True)

    def launch(self, kernel, tasks, *arguments, scratch_floats=0):
        from ropeway.kernels.cpu.program import _word

        executable = self._executable(kernel, tuple(a.dtype if torch.is_tensor(a) else None for a in arguments))
        arguments = torch.full((1 + scratch_floats,), torch.nan), *arguments
        words, pointers, memory, places = [0] * _WORDS, 0, bytearray(), {}
        for number, argument in enumerate(arguments):
            words[number] = _word(argument)
            if torch.is_tensor(argument) and argument.data_ptr():
                storage = argument.untyped_storage()
                if storage.data_ptr() not in places:
                    octets = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                    places[storage.data_ptr()] = len(memory), octets
                    memory += octets.tobytes() + bytes(-len(octets) % 64)
                words[number] += places[storage.data_ptr()][0] - storage.data_ptr()
                pointers |= 1 << number
        header = struct.pack(f"<{3 + _WORDS}q", len(memory), tasks, pointers, *words)
        result = subprocess.check_output([EMULATOR, "-cpu", self._cpu, executable], input=header + memory)
        for start, octets in places.values():
            octets[:] = memoryview(result)[start : start + len(octets)]

    def _link(self, kernel, dtypes):
        from ropeway.kernels.cpu.native import compiled

        function = compiled(kernel, dtypes)
        names = sorted({str(dtype).removeprefix("torch.") for dtype in dtypes if dtype})
        executable = self._folder / "-".join([kernel.__name__, *names])
        code = executable.with_suffix(".o")
        code.write_bytes(function._library._get_compiled_object())
        # The symbols that are left unresolved are Python's, with which numba would report an exception.
        options = f'-Wl,--defsym=kernel="{function.native_name}",--unresolved-symbols=ignore-all'
        subprocess.run([COMPILER, "-static", self._main, code, options, "-lm", "-o", executable], check=True)
        return executable


def main(llvm_cpu, qemu_cpu, folder, *cases):
    # numba reads its target when it is imported. It keeps a kernel's object code only if it has just compiled it.
    os.environ.update(NUMBA_CPU_NAME=llvm_cpu, NUMBA_CPU_FEATURES="", XDG_CACHE_HOME=folder)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
    import kernel_digests

    from ropeway.kernels.cpu.program import Program

    Program.launch = Emulator(qemu_cpu, Path(folder)).launch
    print(json.dumps({name: kernel_digests.digest(name) for name in cases or kernel_digests.CASES}))


if __name__ == "__main__":
    main(*sys.argv[1:])
