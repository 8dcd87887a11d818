"""How a checkpoint that is quantised already stores its matrices. It needs no torch, so the simulator can use it."""

from dataclasses import dataclass, field

_NEAREST_FLAGS = {"uint8": "int8", "nvfp4": "int4", "mxfp4": "int4"}


@dataclass(frozen=True)
class Quantization:
    """The loader goes by each matrix's tensors, so one that is stored in floats stays so, whatever is listed here."""

    method: str  # gptq, gptq_v2, awq, compressed-tensors, fp8, modelopt or mxfp4
    format: str  # Of most matrices: int4, int8, uint8 (which has groups), fp8, nvfp4 or mxfp4
    groups: tuple[int, ...] = ()  # The sizes that groups of weights have, except in fp8. 0 is a whole row.
    fp8_block: tuple[int, int] | None = None  # The outputs and inputs that share a scale.
    activation_order: bool = False  # Whether a group's inputs may be scattered over the row.
    symmetric: bool = False  # Whether every zero point of a GPTQ checkpoint is the middle level, whatever it stores.
    # Patterns of modules' names, each with their format, or None for floats. Only estimates of memory use them.
    exceptions: tuple[tuple[str, str | None], ...] = field(default=(), repr=False)

    @property
    def nearest_flag(self) -> str:
        """The value of `--quantize` that gives random weights about this size."""
        return _NEAREST_FLAGS.get(self.format, self.format)
