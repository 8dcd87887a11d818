"""Reads the matrices of GPTQ, AWQ and compressed-tensors, whose weights are whole numbers of 4 or 8 bits."""

import math

import torch
from torch import Tensor

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.four_bit import GROUPS
from ropeway.kernels.weight import Weight
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.loading.stored_matrix import StoredMatrix, fields
from ropeway.worker.loading.weights import Weights

_INT32 = (torch.int32,)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # The place in a word of each of its eight outputs.
# These are by the bits of a weight.
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
_MIDDLE = {4: 8, 8: 128}


def gptq(matrix: StoredMatrix, config: Quantization) -> Weight:
    weights, name, outputs, inputs, _, _ = matrix
    group = _group_size(config, inputs, counts=weights.shape(f"{name}.scales")[:1])
    bits = _bits(inputs, words=weights.shape(f"{name}.qweight")[:1])
    count = -(-inputs // group)
    packed = weights.read(f"{name}.qweight", _words(inputs, bits), outputs, dtypes=_INT32)
    zeros = weights.read(f"{name}.qzeros", count, _words(outputs, bits), dtypes=_INT32)
    if config.method == "gptq":  # It stores each zero point less one. A 0 borrows from its neighbour in the word.
        zeros = zeros + _ONE_IN_EACH_FIELD[bits]
    zeros = fields(zeros, bits)[:, :outputs]
    if config.symmetric and (zeros != _MIDDLE[bits]).any():  # Some tools store them by the other convention.
        weights.note(f"{name}.qzeros", "symmetric")
    scales = weights.read(f"{name}.scales", count, outputs)
    order = _order(weights, f"{name}.g_idx", inputs, group)
    values = matrix.unpacked(packed.T, bits)
    return _weight(matrix, values, bits, scales.T, None if config.symmetric else zeros.T, group, order)


def awq(matrix: StoredMatrix, config: Quantization) -> Weight:
    weights, name, outputs, inputs, rows, columns = matrix
    group = config.groups[0] or inputs
    count = -(-inputs // group)

    def by_output(words: Tensor, wanted: Tensor) -> Tensor:
        own_words, places = (wanted // 8).unique(return_inverse=True)
        return fields(words[:, own_words], 4)[:, 8 * places + torch.tensor(_AWQ_NIBBLES)[wanted % 8]].T

    every_output = torch.arange(outputs)
    packed = weights.read(f"{name}.qweight", inputs, -(-outputs // 8), dtypes=_INT32)
    zeros = weights.read(f"{name}.qzeros", count, -(-outputs // 8), dtypes=_INT32)
    scales = weights.read(f"{name}.scales", count, outputs)
    values = by_output(packed[columns.start : columns.stop], every_output[rows])
    return _weight(matrix, values, 4, scales.T, by_output(zeros, every_output), group, None)


def compressed_words(matrix: StoredMatrix, config: Quantization) -> Weight:
    """Read compressed-tensors' pack-quantized form. Its signed values and zero points are stored plus the middle."""
    weights, name, outputs, inputs, _, _ = matrix
    bits = _bits(inputs, words=weights.shape(f"{name}.weight_packed")[1:])
    packed = weights.read(f"{name}.weight_packed", outputs, _words(inputs, bits), dtypes=_INT32)
    return _compressed(matrix, matrix.unpacked(packed, bits), bits, config)


def compressed_bytes(matrix: StoredMatrix, stored: Tensor, config: Quantization) -> Weight:
    """Read its int-quantized form, as in W8A8, where each weight is an int8."""
    return _compressed(matrix, matrix.unpacked(stored, 8) ^ _MIDDLE[8], 8, config)


def _compressed(matrix: StoredMatrix, values: Tensor, bits: int, config: Quantization) -> Weight:
    weights, name, outputs, inputs, _, _ = matrix
    scales_name, zeros_name = f"{name}.weight_scale", f"{name}.weight_zero_point"
    shape = weights.shape(scales_name)
    group = inputs
    if math.prod(shape) > 1:  # Otherwise the whole matrix has one scale.
        group = _group_size(config, inputs, counts=shape[1:])
        shape = outputs, -(-inputs // group)
    scales = weights.read(scales_name, *shape).expand(outputs, -(-inputs // group))
    if zeros_name not in weights:
        zeros = None
    elif weights.shape(zeros_name) == shape:  # Older releases never packed them.
        zeros = (weights.read(zeros_name, *shape, dtypes=(torch.int8,)).int() + _MIDDLE[bits]).expand_as(scales)
    else:
        words = weights.read(zeros_name, _words(outputs, bits), scales.shape[1], dtypes=_INT32)
        zeros = fields(words.T, bits)[:, :outputs].T
    return _weight(matrix, values, bits, scales, zeros, group, _order(weights, f"{name}.weight_g_idx", inputs, group))


def _words(values: int, bits: int) -> int:
    return -(-values * bits // 32)


def _bits(inputs: int, words: tuple[int, ...]) -> int:
    """Matrices may differ in their bits. `words` is the part of a packed tensor's shape that runs along the inputs."""
    return 8 if words == (_words(inputs, 8),) else 4


def _group_size(config: Quantization, inputs: int, counts: tuple[int, ...]) -> int:
    """Matrices may differ in the size of their groups. `counts` is the part of the scales' shape that counts them."""
    sizes = [each or inputs for each in config.groups or (0,)]
    return next((each for each in sizes if counts == (-(-inputs // each),)), sizes[0])


def _order(weights: Weights, name: str, inputs: int, group: int) -> Tensor | None:
    """With activation order, each input names its group. Return the inputs sorted by group, unless they are so."""
    if name not in weights:
        return None
    groups, order = weights.read(name, inputs, dtypes=(torch.int32, torch.int64)).sort(stable=True)
    if not torch.equal(groups.long(), torch.arange(inputs) // group):
        raise UnsupportedError(f"{name} does not put the inputs into groups of {group}")
    return None if torch.equal(order, torch.arange(inputs)) else order.int()


def _weight(
    matrix: StoredMatrix,
    values: Tensor,
    bits: int,
    scales: Tensor,
    zeros: Tensor | None,
    group: int,
    order: Tensor | None,
) -> Weight:
    """`values` are the part's, and the rest are the whole matrix's. Without `zeros`, each is the middle level.

    A larger group than the kernels take becomes several, with the same scale and zero point.
    """
    rows, columns = matrix.rows, matrix.columns
    if order is not None and len(columns) < matrix.inputs:
        raise UnsupportedError(
            f"{matrix.name} is stored in activation order, which quantization_config does not say, "
            "so tensor parallelism cannot split its inputs: use --exact"
        )
    if bits == 8 and zeros is None and group >= matrix.inputs:  # That is plain int8, whose kernels are the fastest.
        return Weight((values ^ _MIDDLE[8]).view(torch.int8), scales[rows].float().contiguous(), group=len(columns))
    size = GROUPS[-1] if group >= matrix.inputs else math.gcd(group, GROUPS[-1])
    sources = torch.arange(columns.start, columns.stop, size) // group
    scales = scales[rows].float()[:, sources]
    zeros = torch.full_like(scales, _MIDDLE[bits]) if zeros is None else zeros[rows].float()[:, sources]
    values = values if order is None else values[:, order]
    return Weight(values, scales, zeros, size, order, unsigned_format="int4" if bits == 4 else "uint8")
