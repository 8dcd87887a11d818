"""What launches need to know of the chip."""

from dataclasses import dataclass
from typing import Self

import torch
import triton

from ropeway.kernels.cuda.assembler import use_best_assembler
from ropeway.kernels.interface import UnsupportedError

MAX_REGISTERS = 255  # For each thread, on every chip.


@dataclass(frozen=True)
class Gpu:
    """The defaults are an H100's, and serve the interpreter too."""

    multiprocessors: int = 132
    shared_bytes: int = 227 * 1024  # The most that one program may use.
    capability: tuple[int, int] = (9, 0)
    sound_assembler: bool = True

    @property
    def busy_programs(self) -> int:
        """How many programs of decode attention keep the memory busy."""
        return 8 * self.multiprocessors

    @property
    def wgmma(self) -> bool:
        """Whether kernels use Hopper's own matrix instruction, which an older assembler would get wrong."""
        return self.capability[0] == 9 and self.sound_assembler

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def tensor_memory(self) -> bool:
        """Whether tensor cores keep their sums outside the registers, as data-centre Blackwell's `tcgen05` does."""
        return self.capability[0] in (10, 11)

    @property
    def asynchronous_mma(self) -> bool:
        """Whether tensor cores read tiles of 64 rows or more straight from shared memory, in the background.

        The others, which include consumer Blackwell, have only `mma.sync`, whose operands are all in registers.
        """
        return self.wgmma or self.tensor_memory

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls()
        chip = torch.cuda.get_device_properties(device)
        if chip.major < 8:
            raise UnsupportedError(f"{chip.name} has compute capability {chip.major}.{chip.minor}, but 8.0 is needed")
        index = torch.cuda.current_device() if device.index is None else device.index
        shared_bytes = triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]
        capability = chip.major, chip.minor
        return cls(chip.multi_processor_count, shared_bytes, capability, use_best_assembler(capability).sound)
