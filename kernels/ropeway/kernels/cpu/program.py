"""A recorded list of kernel launches, and the threads that run it without returning to Python.

Each thread has a share of every launch: adjacent tasks, so that what one prefetches for the next lands in the right
core's cache. A thread that has done its share takes from the others'. A launch starts once the one before it is done.
Between programs the helpers sleep in native code, and one call wakes them all. Through Python, each would need the GIL.
"""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from ropeway.kernels.cpu.native import F32, I32, I64, Pointer, call, compiled, inline, instruction

# A launch is a row of int64: the kernel's address, its first task's number, one past its last, then its arguments.
_ADDRESS, _FIRST, _END, _ARGUMENTS = range(4)
_MAX_ARGUMENTS = 20
_ROW = _ARGUMENTS + _MAX_ARGUMENTS
_APART = 16  # Counters this far apart share no cache line.
_SPINS = 4000  # A few microseconds. After that, the task that we wait for may belong to a thread that needs this core.
# The words through which a pool's threads meet. The lock and the condition are POSIX's, which take at most 64 bytes.
_ROUND, _LAUNCHES, _TABLE, _COUNTERS, _SCRATCH, _SCRATCH_STRIDE = range(6)
_LEFT, _LOCK, _CONDITION, _CONTROL_WORDS = range(_APART, 5 * _APART, _APART)
_STOP = -1  # In place of a number of launches.


class Program:
    def __init__(self) -> None:
        self._rows: list[list[int]] = []
        self._table: Any = None
        self.launches = self.tasks = 0
        self.scratch_floats = 0
        self.calls: list[tuple[int, int, Callable[[], None]]] = []  # Each with the launches and tasks before it.
        self._joined: tuple[Program, Program] | None = None  # The last argument and result of `followed_by`.

    def launch(
        self, kernel: Callable[..., None], tasks: int, *arguments: Tensor | float, scratch_floats: int = 0
    ) -> None:
        """Append a launch. Only addresses are kept: the tensors' memory must outlast the program."""
        function = compiled(kernel, tuple(a.dtype if isinstance(a, Tensor) else None for a in arguments))
        words = [_word(argument) for argument in arguments] + [0] * (_MAX_ARGUMENTS - len(arguments))
        self._rows.append([function.address, self.tasks, self.tasks + tasks, *words])
        self.launches += 1
        self.tasks += tasks
        self.scratch_floats = max(self.scratch_floats, scratch_floats)

    def call(self, function: Callable[[], None]) -> None:
        """Append a call to Python, such as a collective. The threads stop before it and start again after it."""
        self.calls.append((self.launches, self.tasks, function))

    def followed_by(self, other: "Program") -> "Program":
        """Return one program with the launches of both. Neither may be given more launches afterwards."""
        if self._joined is None or self._joined[0] is not other:
            joined = Program()
            joined._table = np.concatenate([self._finished_table(), other._finished_table()])
            joined._table[self.launches :, _FIRST : _END + 1] += self.tasks
            joined.launches = self.launches + other.launches
            joined.tasks = self.tasks + other.tasks
            joined.scratch_floats = max(self.scratch_floats, other.scratch_floats)
            later_calls = [(self.launches + at, self.tasks + tasks, function) for at, tasks, function in other.calls]
            joined.calls = self.calls + later_calls
            self._joined = other, joined
        return self._joined[1]

    def address(self, launch: int) -> int:
        return int(self._finished_table()[launch:].ctypes.data)

    def _finished_table(self) -> Any:
        if self._table is None:
            self._table = np.array(self._rows, dtype=np.int64).reshape(-1, _ROW)
            self._rows = []
        return self._table


def _word(argument: Tensor | float) -> int:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    return argument if isinstance(argument, int) else int(struct.unpack("i", struct.pack("f", argument))[0])


class ThreadPool:
    """The calling thread and its helpers."""

    def __init__(self, threads: int) -> None:
        self._scratch = torch.empty(threads, 0)
        self._control = np.zeros(_CONTROL_WORDS, dtype=np.int64)
        self._one_program = threading.Lock()
        self._compiled = compiled(_serve, (None, torch.int64))

    @cached_property
    def _take_part(self) -> Callable[[int], None]:
        """Start the helpers, at the first program. They end with the pool, so they must not refer to it."""
        control, threads, library = self._control, len(self._scratch), ctypes.CDLL(None)
        library.pthread_mutex_init(ctypes.c_void_p(control[_LOCK:].ctypes.data), None)
        library.pthread_cond_init(ctypes.c_void_p(control[_CONDITION:].ctypes.data), None)
        native = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self._compiled.address)  # Releases the GIL.

        def serve(thread: int) -> None:
            native(thread, 0, threads, control.ctypes.data)

        def stop() -> None:
            control[_LAUNCHES] = _STOP
            serve(0)

        for thread in range(1, threads):
            threading.Thread(target=serve, args=(thread,), name=f"kernels_{thread}", daemon=True).start()
        weakref.finalize(self, stop).atexit = False
        return serve

    def run(self, program: Program) -> None:
        with self._one_program:
            self._run(program)

    def _run(self, program: Program) -> None:
        if program.scratch_floats > self._scratch.shape[1]:
            self._scratch = torch.empty(len(self._scratch), -(-program.scratch_floats // 1024) * 1024)
        first_launch = first_task = 0
        for launches, tasks, function in program.calls:
            if tasks > first_task:
                self._run_launches(program, range(first_launch, launches), first_task)
            function()
            first_launch, first_task = launches, tasks
        if program.tasks > first_task:
            self._run_launches(program, range(first_launch, program.launches), first_task)

    def _run_launches(self, program: Program, launches: range, tasks_done: int) -> None:
        threads = len(self._scratch)
        counters = np.zeros(_APART + threads * (_APART + len(launches)), dtype=np.int64)
        counters[0] = tasks_done
        tables = len(launches), program.address(launches.start), counters.ctypes.data
        self._control[_LAUNCHES : _SCRATCH_STRIDE + 1] = *tables, self._scratch.data_ptr(), self._scratch.stride(0)
        self._take_part(0)


@instruction(types.int64, None, types.int64)
def _add(builder: Any, counter: Any, amount: Any) -> Any:
    """Returns what it held before."""
    return builder.atomic_rmw("add", counter, amount, "acq_rel")


@instruction(types.int64, None)
def _read(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", align=8)


@instruction(types.int32, types.int64)
def _yield_core(builder: Any, _: Any) -> Any:
    return call(builder, "sched_yield", I32)


def _posix(name: str, *words: int) -> Any:
    """An instruction that calls a function with the addresses of these words of a pool's control."""
    return instruction(types.int32, None)(
        lambda builder, control: call(builder, name, I32, *(builder.gep(control, [I64(word)]) for word in words))
    )


def _pointer_at(element: Any, machine_type: Any) -> Any:
    kind = types.CPointer(element)
    return instruction(kind, types.int64)(lambda builder, address: builder.inttoptr(address, machine_type.as_pointer()))


_lock, _unlock = _posix("pthread_mutex_lock", _LOCK), _posix("pthread_mutex_unlock", _LOCK)
_sleep, _wake_all = _posix("pthread_cond_wait", _CONDITION, _LOCK), _posix("pthread_cond_broadcast", _CONDITION)
_words_at, _floats_at = _pointer_at(types.int64, I64), _pointer_at(types.float32, F32)


@instruction(types.void, None, types.int64, None)
def _call_kernel(builder: Any, launch: Any, task: Any, scratch: Any) -> None:
    """Every argument is a 64-bit word, and C's calling convention lets a kernel ignore those past its own."""
    words = [builder.load(builder.gep(launch, [I64(i)])) for i in range(_ROW)]
    signature = ir.FunctionType(ir.VoidType(), [I64, scratch.type, *[I64] * _MAX_ARGUMENTS])
    builder.call(builder.inttoptr(words[_ADDRESS], signature.as_pointer()), [task, scratch, *words[_ARGUMENTS:]])


@inline
def _await(counter: Pointer, count: int) -> None:
    spins = 0
    while _read(counter) < count:
        spins += 1
        if spins > _SPINS:
            _yield_core(0)


@inline
def _work(thread: int, scratch: Pointer, threads: int, launches: int, table: Pointer, counters: Pointer) -> None:
    """`counters` has the number of tasks done, then for each thread how many of its share of each launch are taken."""
    done = counters
    for number in range(launches):
        launch = table + number * _ROW
        tasks = launch[_END] - launch[_FIRST]
        for turn in range(threads):
            owner = (thread + turn) % threads
            first, end = tasks * owner // threads, tasks * (owner + 1) // threads
            claimed, finished = counters + _APART + owner * (_APART + launches) + number, 0
            while first + _read(claimed) < end:
                task = first + _add(claimed, 1)
                if task < end:
                    _call_kernel(launch, task, scratch)
                    finished += 1
            if finished:
                _add(done, finished)
            if _read(done) >= launch[_END]:
                break
        _await(done, launch[_END])


@inline
def _start_round(control: Pointer) -> None:
    _lock(control)
    control[_ROUND] += 1
    _unlock(control)
    _wake_all(control)


@inline
def _sleep_past(control: Pointer, rounds: int) -> None:
    _lock(control)
    while control[_ROUND] == rounds:
        _sleep(control)
    _unlock(control)


def _serve(thread: int, _: Pointer, threads: int, control: Pointer) -> None:
    """Thread 0 starts a round, and returns when every thread has left it. A helper returns only when told to stop."""
    rounds = 0
    while True:
        if thread:
            _sleep_past(control, rounds)
        else:
            control[_LEFT] = 0
            _start_round(control)
        if control[_LAUNCHES] == _STOP:
            return
        scratch = _floats_at(control[_SCRATCH]) + thread * control[_SCRATCH_STRIDE]
        _work(thread, scratch, threads, control[_LAUNCHES], _words_at(control[_TABLE]), _words_at(control[_COUNTERS]))
        _add(control + _LEFT, 1)
        rounds += 1
        if not thread:
            _await(control + _LEFT, threads)
            return
