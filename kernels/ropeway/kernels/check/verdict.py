"""Runs the cases of the kernel check, and says how an implementation fails them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ropeway.kernels.check.case import Call, Case, Function

_WHOLE_NUMBERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By size in bytes.
_MAX_ERROR_CHARACTERS = 400  # A compiler's error may quote a whole kernel before it gives the cause.


class CheckError(Exception):
    """The check could not make its inputs or compute the reference, which says nothing about the kernel."""


def first_fault(calls: Iterable[Call], function: Function) -> str | None:
    """Return the rest of a sentence whose subject is the implementation, or None if it passes every case."""
    for call in calls:
        try:
            for case in call.cases():
                if fault := judge(case, function):
                    return f"{fault} ({call.shape}; {case.size})"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CheckError(f"{call.method} ({call.shape}): {_root_cause(error)}") from error
    return None


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[-_MAX_ERROR_CHARACTERS:]}"


def judge(case: Case, function: Function) -> str | None:
    try:
        first = case.run(function)
        if not same_bits(first, case.run(function)):  # This waits for the device, which reports its faults only now.
            return "gave different results in two launches"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"did not compile or run: {_root_cause(error)}"
    excess = case.error(first).item()
    if excess <= 1:  # NaN fails.
        return None
    return f"is off by {excess:.3g} times what rounding allows" if excess < torch.inf else "gave a wrong result"


def same_bits(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(torch.equal(*(each.view(_WHOLE_NUMBERS[each.itemsize]) for each in pair)) for pair in pairs)
