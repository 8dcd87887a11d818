"""Makes it an error for a recorded step to compute with anything but the back end's kernels."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ropeway.kernels.interface import StepInput

_MAKE_TENSORS = (torch.ops.aten.empty, torch.ops.aten.lift_fresh)


class Guard:
    """Watches one step's first recording for each kind of batch: decodes, prefill, with adapters, and so on.

    Watching them all would be slow, since nearly every batch with prefill needs a new recording.
    """

    def __init__(self) -> None:
        self._kinds_seen: set[tuple[bool, ...]] = set()

    def watching(self, batch: StepInput) -> AbstractContextManager[Any]:
        kind = tuple(value > 0 if isinstance(value, int) else value is None for value in vars(batch).values())
        if kind in self._kinds_seen:
            return nullcontext()
        self._kinds_seen.add(kind)
        return _OnlyKernels()


class _OnlyKernels(TorchDispatchMode):
    """A replay repeats kernel launches alone, so it would silently leave out a torch operation or a collective."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func.overloadpacket not in _MAKE_TENSORS:
            raise RuntimeError(f"a compiled step called {func}, but only the back end's kernels can be replayed")
        return func(*args, **(kwargs or {}))
