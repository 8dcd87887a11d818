"""Reads a matrix of a quantised checkpoint, in the format that its tensors show."""

import torch

from ropeway.kernels.weight import Weight
from ropeway.worker.loading import float_formats, integer_formats
from ropeway.worker.loading.part import WHOLE_MATRIX, Part
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.loading.stored_matrix import StoredMatrix
from ropeway.worker.loading.weights import Weights


def read_quantized(
    weights: Weights, name: str, outputs: int, inputs: int, config: Quantization, part: Part = WHOLE_MATRIX
) -> Weight | None:
    """Return None if the checkpoint leaves this matrix in floats. Only the values of `part` are unpacked."""
    matrix = StoredMatrix.of(weights, name, outputs, inputs, part)
    if f"{name}.qweight" in weights and config.method in ("gptq", "gptq_v2", "awq"):
        return (integer_formats.awq if config.method == "awq" else integer_formats.gptq)(matrix, config)
    if f"{name}.weight_global_scale" in weights or f"{name}.weight_scale_2" in weights:
        return float_formats.nvfp4(matrix)
    if f"{name}.weight_packed" in weights:
        return integer_formats.compressed_words(matrix, config)
    for scales in (f"{name}.weight_scale_inv", f"{name}.weight_scale"):  # Despite its name, the first multiplies too.
        if scales in weights:
            values = weights.read(f"{name}.weight", outputs, inputs, dtypes=(torch.float8_e4m3fn, torch.int8))
            if values.dtype == torch.int8:
                return integer_formats.compressed_bytes(matrix, values, config)
            return float_formats.fp8(matrix, values, scales, config)
    return None
