"""How a checkpoint that is quantised already stores its matrices. It needs no torch, so the simulator can use it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quantization:
    """A matrix that the checkpoint stores in floats stays so, whatever its config lists."""

    method: str  # gptq, gptq_v2, awq, compressed-tensors or fp8
    groups: tuple[int, ...] = ()  # The sizes that groups of 4-bit weights have. 0 is a whole row.
    fp8_block: tuple[int, int] | None = None  # The outputs and inputs that share a scale.
    activation_order: bool = False  # Whether a group's inputs may be scattered over the row.
    symmetric: bool = False  # Whether every zero point of a GPTQ checkpoint is 8, whatever it stores.

    @property
    def format(self) -> str:
        return "int4" if self.groups else "fp8"
