"""Puts `fake_gpu` in the place of `torch.cuda` and of Triton's launcher, in a test or in a server's workers."""

import json
import os
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import interpreter
import torch
from fake_gpu import DeviceNames, DeviceOperations, FakeGpu, GpuFault, Stream, plain_torch
from fake_graphs import Graph, Pool
from torch.utils._pytree import tree_leaves

from ropeway.kernels.interface import Batch

H100_BYTES = 81_559 << 20
_CHIP = SimpleNamespace(name="Fake H100", major=9, minor=0, multi_processor_count=132)
_SITECUSTOMIZE = """
import sys
if "worker" in sys.orig_argv:
    import fake_cuda
    fake_cuda.install_in_worker({history!r}, {multiprocessors})
    {code}
"""


@contextmanager
def fake_cuda(memory_bytes=H100_BYTES, meta=False, multiprocessors=_CHIP.multi_processor_count):
    """Yields the `FakeGpu`. With few multiprocessors, the interpreter has fewer programs to run."""
    interpreter.prepare()
    gpu = FakeGpu(memory_bytes, meta)
    chip = SimpleNamespace(**vars(_CHIP) | {"total_memory": memory_bytes, "multi_processor_count": multiprocessors})
    with ExitStack() as stack:
        for each in (*_torch_patches(gpu, chip), *_triton_patches(gpu), *_backend_patches(gpu)):
            stack.enter_context(each)
        stack.enter_context(DeviceNames(gpu))
        stack.enter_context(DeviceOperations(gpu))
        yield gpu


def worker_environment(folder, multiprocessors, code=""):
    """Variables that give a server's workers a fake GPU, and a function that reads what the GPU has been asked.

    Each worker then runs `code`, which is one line.
    """
    history = Path(folder, "history.jsonl")
    Path(folder, "sitecustomize.py").write_text(
        _SITECUSTOMIZE.format(history=str(history), multiprocessors=multiprocessors, code=code)
    )
    paths = [folder, Path(__file__).parent, *filter(None, [os.environ.get("PYTHONPATH")])]

    def read_history():
        return [json.loads(line) for line in history.read_text().splitlines()]

    return {"PYTHONPATH": os.pathsep.join(map(str, paths))}, read_history


_worker_stack = ExitStack()


def install_in_worker(history, multiprocessors):
    gpu = _worker_stack.enter_context(fake_cuda(multiprocessors=multiprocessors))
    file = _worker_stack.enter_context(open(history, "a", buffering=1))  # noqa: SIM115
    gpu.note = lambda what, **details: print(json.dumps({"what": what, **details}), file=file)


def _torch_patches(gpu, chip):
    class Generator(torch.Generator):
        device = None  # Hides the property, so that an instance can have its own.

        def __new__(cls, device="cpu"):
            generator = super().__new__(cls)
            generator.device = torch.device(device)
            return generator

    yield patch("torch.Generator", Generator)
    yield patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        get_device_properties=lambda device=None: chip,
        get_device_capability=lambda device=None: (chip.major, chip.minor),
        mem_get_info=lambda device=None: (gpu.memory_bytes - gpu.used_bytes, gpu.memory_bytes),
        memory_reserved=lambda device=None: gpu.used_bytes,
        empty_cache=gpu.empty_cache,
        synchronize=gpu.synchronize,
        cudart=lambda: SimpleNamespace(
            cudaHostRegister=lambda address, size, flags: gpu.registered.add(address) or 0,
            cudaHostUnregister=gpu.registered.discard,
        ),
        Event=lambda blocking: None,  # Only `Stream.record_event` takes one, and makes its own.
        Stream=partial(Stream, gpu),
        stream=gpu.on_stream,
        current_stream=lambda: gpu.stream,
        graph_pool_handle=partial(Pool, gpu),
        CUDAGraph=partial(Graph, gpu),
        graph=Graph.capturing,
    )


def _triton_patches(gpu):
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def interpret(kernel, grid, arguments, options):
        run(kernel, *arguments, grid=grid, warmup=False, **options)

    def launch(kernel, *arguments, grid, warmup, **options):
        with plain_torch():
            tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
            if not all(map(gpu.holds, tensors)):
                raise GpuFault(f"{kernel.fn.__name__} was given a tensor of the host")
            if any(size > limit for size, limit in zip(grid, (2**31 - 1, 65_535, 65_535), strict=False)):
                raise GpuFault(f"{kernel.fn.__name__} has a grid of {grid}, which is more than CUDA allows")
            if all(grid):  # Triton launches nothing for an empty grid.
                gpu.launch(kernel.fn.__name__, interpret, (kernel, grid, arguments, options))

    yield patch.object(InterpretedFunction, "run", launch)
    utils = SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": 227 * 1024})
    yield patch.object(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils)))


def _backend_patches(gpu):
    from ropeway.kernels.check import verdict
    from ropeway.kernels.cuda.backend import CudaKernels
    from ropeway.worker.tiers import lane

    if gpu.meta:  # The check's launches are made, but there are no results to judge.
        yield patch.object(verdict, "judge", lambda case, function: case.run(function) and None)

    def run_at_once(self, job):
        """The stand-in knows only one thread. The job's launches still wait in their own stream."""
        future = Future()
        lane._run(job, future)
        return future

    yield patch.object(lane.Lane, "submit", run_at_once)
    compile_step = CudaKernels.compile

    def compile_and_watch(kernels, step):
        compiled = compile_step(kernels, step)

        def watched(batch):
            if isinstance(batch, Batch):
                gpu.note("step", prefill=bool(batch.longest_chunk), padded=batch.padded, tokens=len(batch.token_ids))
            gpu.current_step = partial(getattr(compiled, "step", compiled), batch)
            try:
                return compiled(batch)
            finally:
                gpu.current_step = None

        return watched

    yield patch.object(CudaKernels, "compile", compile_and_watch)
    # The interpreter multiplies bfloat16 matrices wrongly; float16 takes the same paths through the kernels.
    yield patch.dict(CudaKernels.__init__.__kwdefaults__, dtype=torch.float16)
