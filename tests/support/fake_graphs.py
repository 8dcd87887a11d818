"""CUDA graphs for `fake_gpu`.

As on a GPU, a capture runs nothing, and a replay repeats the recorded launches with the recorded scalars and addresses.
A GPU would not notice if those were out of date. The stand-in records the step afresh for each replay, and compares.
"""

import gc
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest

import torch
from fake_gpu import Allocator, GpuFault, plain_torch, poison
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Address:
    """A tensor as a graph knows it, which does not keep its memory alive."""

    owner: str  # "graph" for memory that was allocated during the capture, and otherwise "program"
    number: int  # The allocation's place in the capture, or the identity of the program's storage.
    offset: int
    shape: tuple
    strides: tuple
    dtype: torch.dtype
    storage: weakref.ref = field(compare=False, repr=False)
    size: int = field(compare=False, repr=False)


class Pool:
    def __init__(self, gpu):
        self.allocator = Allocator()
        gpu.graph_pools.add(self)


class Recording:
    def __init__(self, allocator):
        self.launches = []
        self._allocator = allocator
        self._numbers = weakref.WeakKeyDictionary()
        self._count = 0

    def allocate(self, storage):
        self._allocator.add(storage)
        self._numbers[storage] = self._count
        self._count += 1

    def add(self, name, function, arguments):
        if gc.isenabled():
            raise GpuFault("the garbage collector is on inside a capture, where it could destroy another graph")
        self.launches.append((name, function, tree_map_only(Tensor, self._address, arguments)))

    def _address(self, tensor):
        storage = tensor.untyped_storage()
        owner = ("graph", self._numbers[storage]) if storage in self._numbers else ("program", id(storage))
        view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype
        return Address(*owner, *view, weakref.ref(storage), storage.nbytes())


@contextmanager
def _recording(gpu, allocator):
    gpu.recording = Recording(allocator)
    try:
        yield gpu.recording
    finally:
        gpu.recording = None


class Graph:
    """`torch.cuda.CUDAGraph`. `gpu.current_step` must be a call that does eagerly what a replay stands for."""

    def __init__(self, gpu):
        self._gpu = gpu
        self._pool = None
        self._launches = None

    @contextmanager
    def capturing(self, pool=None, stream=None, capture_error_mode="global"):
        """`torch.cuda.graph`."""
        gpu = self._gpu
        gpu.synchronize()
        gpu.empty_cache()
        gpu.note("capture")
        self._pool = pool or Pool(gpu)
        with _recording(gpu, self._pool.allocator) as recording:
            yield
        self._launches = recording.launches

    def replay(self):
        gpu = self._gpu
        gpu.note("replay", launches=[name for name, _, _ in self._launches])
        self._compare(self._record_afresh())
        kept = [each.storage() for each in self._addresses() if each.owner == "program"]
        if any(storage is None for storage in kept):
            raise GpuFault("an address has moved: the graph uses memory that has been freed")
        if not gpu.meta:
            gpu.stream.enqueue(lambda: self._run(kept))

    def _addresses(self):
        return [each for each in tree_leaves(self._launches) if isinstance(each, Address)]

    def _record_afresh(self):
        gc.disable()
        try:
            with _recording(self._gpu, Allocator()) as recording:
                self._gpu.current_step()
        finally:
            gc.enable()
        return recording.launches

    def _compare(self, wanted):
        for recorded, launch in zip_longest(self._launches, wanted, fillvalue=("nothing", None, ())):
            name = recorded[0]
            if name != launch[0]:
                raise GpuFault(f"the graph launches {name} where this batch needs {launch[0]}")
            if recorded[2] == launch[2]:
                continue
            for old, new in zip_longest(tree_leaves(recorded[2]), tree_leaves(launch[2])):
                if old != new and repr(old) != repr(new):  # NaN differs from itself.
                    change = "an address has moved" if isinstance(old, Address) else "a scalar has changed"
                    raise GpuFault(f"{change}: {name} was captured with {old}, but this batch needs {new}")

    def _run(self, kept):
        """The graphs of a pool share its memory, so this one may overwrite any result of the others."""
        for storage in self._pool.allocator.storages:
            poison(storage)
        temporaries = {}

        def tensor_at(address):
            storage = address.storage()
            if storage is None:
                if address.number not in temporaries:
                    temporaries[address.number] = torch.UntypedStorage(address.size)
                    poison(temporaries[address.number])
                storage = temporaries[address.number]
            return torch.empty(0, dtype=address.dtype).set_(storage, address.offset, address.shape, address.strides)

        with plain_torch():
            for _, function, arguments in self._launches:
                function(*tree_map_only(Address, tensor_at, arguments))
