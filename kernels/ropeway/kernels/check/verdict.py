"""Runs the cases of the kernel check, and says how an implementation fails them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ropeway.kernels.check.case import Call, Case, Function

_WHOLE_NUMBERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By size in bytes.
_MAX_ERROR_CHARACTERS = 400  # A compiler's error may quote a whole kernel before it gives the cause.


def first_fault(calls: Iterable[Call], function: Function) -> str | None:
    """Return the rest of a sentence whose subject is the implementation, or None if it passes every case."""
    for call in calls:
        where = call.shape
        try:
            for case in call.cases():
                where = f"{call.shape}; {case.size}"
                if fault := judge(case, function):
                    return f"{fault} ({where})"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"did not compile or run ({where}): {_root_cause(error)}"
    return None


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[-_MAX_ERROR_CHARACTERS:]}"


def judge(case: Case, function: Function) -> str | None:
    first = case.run(function)
    if not same_bits(first, case.run(function)):
        return "gave different results in two launches"
    error = case.error(first).item()
    if error <= 1:  # NaN fails.
        return None
    return f"is off by {error:.3g} times what rounding allows" if error < torch.inf else "gave a wrong result"


def same_bits(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(torch.equal(*(each.view(_WHOLE_NUMBERS[each.itemsize]) for each in pair)) for pair in pairs)
