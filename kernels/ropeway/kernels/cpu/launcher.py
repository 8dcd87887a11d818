"""Launches kernels: at once, or into a recording of a step that is replayed later."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ropeway.kernels.cpu.memory import Buffers
from ropeway.kernels.cpu.only_kernels import Guard
from ropeway.kernels.cpu.program import Program, ThreadPool
from ropeway.kernels.cpu.tasks import stretches
from ropeway.kernels.interface import Input, Output

_MAX_PROGRAMS = 256
EMPTY = torch.empty(0)  # In place of float32 values that a kernel will not read.


class Launcher:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPool(threads)
        self._buffers = Buffers()
        self._recording: Program | None = None
        self._deferred: Program | None = None

    def new(self, rows: int, width: int) -> Tensor:
        """Return an uninitialised float32 matrix. In a recording, its memory outlasts the tensor."""
        return torch.empty(rows, width) if self._recording is None else self._buffers.take(rows, width)

    def launch(self, kernel: Callable[..., None], tasks: int, *arguments: Any, scratch_floats: int = 0) -> None:
        program = self._recording or Program()
        program.launch(kernel, tasks, *arguments, scratch_floats=scratch_floats)
        if self._recording is None:
            self._run(program)

    def by_stretches(self, kernel: Callable[..., None], rows: int, width: int, *arguments: Any) -> None:
        """Launch a kernel whose task is a stretch of a row, and whose first argument is the width."""
        self.launch(kernel, rows * stretches(width), width, *arguments)

    def call(self, function: Callable[[], None]) -> None:
        """Call Python after the launches so far."""
        program = self._recording or Program()
        program.call(function)
        if self._recording is None:
            self._run(program)

    def compile(self, step: Callable[[Input], Output]) -> Callable[[Input], Output]:
        """Record the step's launches once for each layout, and replay them in native code.

        A step that returns nothing runs together with the next one, which saves waking the threads a second time.
        """
        programs: OrderedDict[object, tuple[Program, Output]] = OrderedDict()
        guard = Guard()

        def replay(batch: Input) -> Output:
            layout = batch.layout()
            if layout not in programs:
                with guard.watching(batch):
                    programs[layout] = self._record(step, batch)
                if len(programs) > _MAX_PROGRAMS:
                    programs.popitem(last=False)
            programs.move_to_end(layout)
            program, result = programs[layout]
            self._run(program, defer=result is None)
            return result

        return replay

    def _run(self, program: Program, defer: bool = False) -> None:
        if self._deferred is not None:
            program = self._deferred.followed_by(program)
        self._deferred = program if defer else None
        if not defer:
            self._pool.run(program)

    def _record(self, step: Callable[[Input], Output], batch: Input) -> tuple[Program, Output]:
        program = self._recording = Program()
        try:
            return program, step(batch)
        finally:
            self._recording = None


def strided(x: Tensor) -> tuple[Tensor, int]:
    """Return a matrix as a kernel takes it."""
    return x, x.stride(0)


def or_empty(x: Tensor | None) -> Tensor:
    return EMPTY if x is None else x
