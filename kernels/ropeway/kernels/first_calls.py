"""A guard against https://github.com/pytorch/pytorch/issues/188792.

On Intel processors, if several threads make a process's first call into MKL's vector functions, one of them may get a
low-precision version. A rotary table made then would give that worker other tokens than its peers.
"""

import torch


def make_first_calls() -> None:
    """One element each, which torch never splits between threads."""
    for dtype in torch.float32, torch.float64:
        one = torch.ones(1, dtype=dtype, device="cpu")
        for function in torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.erf:
            function(one)
