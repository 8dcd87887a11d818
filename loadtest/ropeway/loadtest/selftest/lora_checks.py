"""The kernel for LoRA adapters, against the plain products."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ropeway.kernels.interface import Kernels, LoraRows
from ropeway.kernels.lora import Segments, Update, pack_adapter, tiles_of
from ropeway.loadtest.selftest.findings import Bench, Check
from ropeway.loadtest.selftest.kernel_checks import close_by_row, equal, modes, sixteen_bits

_RANKS = (8, 16, 100)
_ROWS = 150


def check_lora(bench: Bench) -> Iterator[Check]:
    """The rows have the adapters in turn, and a matrix has two segments, as a gated MLP's does."""
    hidden, kernels = bench.scale.small_model["hidden_size"], modes(bench)[-1][0]
    adapters = [
        [Update(first, _matrix(rank, hidden), _matrix(hidden, rank)) for first in (0, hidden)] for rank in _RANKS
    ]
    x = torch.randn(_ROWS, hidden).bfloat16().float()
    products = [torch.cat([x @ a.T @ b.T for _, a, b in updates], dim=1) for updates in adapters]
    expected = torch.stack([products[row % len(adapters)][row] for row in range(_ROWS)])

    whole, few = (_updates(kernels, adapters, x[:rows]) for rows in (_ROWS, 4))
    yield close_by_row("adapters of several ranks", whole, expected, sixteen_bits(kernels))
    yield equal("adapters are the same in any batch", few, whole[:4])


def _matrix(outputs: int, inputs: int) -> Tensor:
    return torch.randn(outputs, inputs).mul(inputs**-0.5).bfloat16().float()


def _updates(kernels: Kernels, adapters: list[list[Update]], x: Tensor) -> Tensor:
    buffers = [pack_adapter(updates, kernels.lora_dtype) for updates in adapters]
    tiles: list[list[int]] = []
    for number in range(len(adapters)):
        tiles += tiles_of(sum(map(len, buffers[:number])), range(number, len(x), len(adapters)))
    lora = LoraRows(
        torch.cat(buffers).to(kernels.device), torch.tensor(tiles, dtype=torch.int32, device=kernels.device)
    )
    x = x.to(kernels.device, kernels.dtype)
    out = x.new_zeros(len(x), 2 * x.shape[1])
    kernels.add_lora(out, x, Segments(first=0, total=2, widest=x.shape[1]), lora)
    return out
