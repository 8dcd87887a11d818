"""A stand-in for a CUDA device, under which the worker's GPU code runs unchanged on a machine that has none.

A tensor on the device is a CPU tensor that says it is on "cuda:0", and Triton's interpreter runs the kernels. With
`meta=True` it is a meta tensor and nothing is computed, so a model of any size can be tried.

The stand-in is as strict as CUDA allows. Work waits in its stream until the host waits for it, so a result that is read
too early is poison, and a staging buffer that is reused too early changes the upload. No operation may mix host and
device tensors. `fake_graphs` adds capture and replay, and `fake_cuda` puts it all in torch's place.
"""

import weakref
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
_aten = torch.ops.aten
_ALLOCATORS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class GpuFault(Exception):
    """Something that a real GPU would refuse, or would silently get wrong."""


@contextmanager
def plain_torch():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def poison(storage):
    """All ones are NaN in every float format, and -1 in every integer."""
    storage.fill_(255)


@dataclass
class Allocator:
    """Like torch's caching allocator, it keeps the most memory that it has needed. It has no fragmentation."""

    allocated: int = 0
    reserved: int = 0
    storages: weakref.WeakSet = field(default_factory=weakref.WeakSet)

    def add(self, storage):
        self.storages.add(storage)
        self.allocated += storage.nbytes()
        self.reserved = max(self.reserved, self.allocated)
        weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        self.allocated -= size


class Stream:
    def __init__(self, gpu, device=None):
        self._gpu = gpu
        self._queue = deque()
        self._launched = 0
        gpu.streams.append(self)

    def enqueue(self, work):
        self._queue.append(work)
        self._launched += 1

    @property
    def finished(self):
        return self._launched - len(self._queue)

    def run(self, until=None):
        """Run the first `until` pieces of work that were ever launched, or all of them."""
        with plain_torch():
            while self._queue and (until is None or self.finished < until):
                self._queue.popleft()()

    def wait_event(self, event):
        self.enqueue(lambda: event.stream.run(event.position))

    def record_event(self, event=None):
        self._gpu.events_pending += 1
        return Event(self._gpu, self, self._launched)


@dataclass
class Event:
    gpu: "FakeGpu"
    stream: Stream
    position: int

    def query(self):
        """Work runs only while the host waits, so an event that nobody has waited for is like one on a hung GPU."""
        return self.stream.finished >= self.position

    def synchronize(self):
        self.gpu.refuse_in_capture("waiting for an event")
        self.gpu.note("wait", in_flight=self.gpu.events_pending)
        self.gpu.events_pending -= 1
        self.stream.run(self.position)


class FakeGpu:
    def __init__(self, memory_bytes, meta=False):
        self.memory_bytes = memory_bytes
        self.meta = meta
        self.backing = torch.device("meta" if meta else "cpu")
        self.streams = []
        self.stream = Stream(self)
        self.allocator = Allocator()
        self.graph_pools = weakref.WeakSet()
        self.recording = None
        self.events_pending = 0
        self.history = []
        self.making_on_device = False
        self.pinned = weakref.WeakSet()
        self.registered = set()  # The addresses of host memory that was pinned in place.
        self._storages = weakref.WeakSet()

    def note(self, what, **details):
        self.history.append({"what": what, **details})

    def holds(self, tensor):
        return tensor.untyped_storage() in self._storages

    @property
    def used_bytes(self):
        return self.allocator.reserved + sum(pool.allocator.reserved for pool in self.graph_pools)

    def empty_cache(self):
        self.allocator.reserved = self.allocator.allocated

    def adopt(self, tensor):
        """Make a new tensor one of the device's."""
        storage = tensor.untyped_storage()
        self._storages.add(storage)
        if not self.meta:
            poison(storage)
        if self.recording is None:
            self.allocator.add(storage)
        else:
            self.recording.allocate(storage)
        if self.used_bytes > self.memory_bytes:
            raise torch.OutOfMemoryError(f"{self.used_bytes} bytes are needed, of {self.memory_bytes}")
        return tensor

    def launch(self, name, function, arguments):
        """Have the device call `function(*arguments)`, in its turn."""
        if self.recording is not None:
            self.recording.add(name, function, arguments)
            return
        self.note("launch", name=name)
        if not self.meta:
            self.stream.enqueue(lambda: function(*arguments))

    def refuse_in_capture(self, action):
        if self.recording is not None:
            raise GpuFault(f"{action} makes the host wait for the device, inside a capture")

    def stall(self, action):
        """The host waits for the current stream."""
        self.refuse_in_capture(action)
        self.note("stall", action=action)
        self.stream.run()

    def synchronize(self, device=None):
        """Streams have no order among themselves, so the newest goes first."""
        self.refuse_in_capture("torch.cuda.synchronize")
        self.note("stall", action="torch.cuda.synchronize")
        for stream in reversed(self.streams):
            stream.run()

    @contextmanager
    def on_stream(self, stream):
        previous = self.stream
        self.stream = stream
        try:
            yield
        finally:
            self.stream = previous


class DeviceNames(TorchFunctionMode):
    """Translates between what the program says ("cuda", pinned memory) and where its tensors really are."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, arguments=(), options=None):
        gpu, options = self._gpu, dict(options or {})
        if function is Tensor.to:
            copy = options.pop("copy", False)
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments[1:], **options)
            return self._move(arguments[0], device, dtype, non_blocking, copy)
        if arguments and isinstance(arguments[0], Tensor) and gpu.holds(arguments[0]):
            if function == Tensor.device.__get__:
                return CUDA
            if function == Tensor.is_cuda.__get__:
                return True
            if function is Tensor.numpy:
                raise GpuFault("numpy cannot read a tensor on the device")
            if function in (Tensor.cpu, Tensor.tolist):
                return function(self._move(arguments[0], torch.device("cpu")))
        if options.pop("pin_memory", False):
            tensor = function(*arguments, **options)
            gpu.pinned.add(tensor.untyped_storage())
            if not gpu.meta:
                poison(tensor.untyped_storage())
            return tensor
        if options.get("device") is None or torch.device(options["device"]).type != "cuda":
            if any(isinstance(each, Tensor) and gpu.holds(each) for each in tree_leaves((arguments, options))):
                return function(*arguments, **options)
            with plain_torch():
                return function(*arguments, **options)
        if function in (torch.tensor, torch.as_tensor):
            return self._move(function(*arguments, **options | {"device": "cpu"}), CUDA)
        return self._make_on_device(function, *arguments, **options)

    def _make_on_device(self, function, *arguments, **options):
        self._gpu.making_on_device = True
        try:
            return function(*arguments, **options | {"device": self._gpu.backing})
        finally:
            self._gpu.making_on_device = False

    def _move(self, tensor, device, dtype=None, non_blocking=False, copy=False):
        dtype = dtype or tensor.dtype
        if device is None or (device.type == "cuda") == self._gpu.holds(tensor):
            return tensor.to(dtype, copy=copy)
        if device.type == "cuda":
            target = self._make_on_device(torch.empty, tensor.shape, dtype=dtype)
        else:
            target = torch.empty(tensor.shape, dtype=dtype)
        return target.copy_(tensor, non_blocking)


class DeviceOperations(TorchDispatchMode):
    """Turns torch's operations on device tensors into launches."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu
        self._results = {}

    @classmethod
    def _should_skip_dynamo(cls):
        """Otherwise torch imports its compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        gpu, options = self._gpu, options or {}
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor)]
        on_host = [each for each in tensors if not gpu.holds(each)]
        for_device = gpu.making_on_device or len(on_host) < len(tensors)
        if not for_device or operation.is_view or operation is _aten._unsafe_view.default:
            return operation(*arguments, **options)
        if operation.overloadpacket in _ALLOCATORS:
            return gpu.adopt(operation(*arguments, **options))
        if operation is _aten.copy_.default and on_host:
            return self._transfer(*arguments, **options)
        if any(each.dim() for each in on_host):
            raise GpuFault(f"{operation} mixes tensors of the host and of the device")
        if _READS_VALUES.intersection(operation.tags) and operation is not _aten.index.Tensor:
            gpu.stall(str(operation))
            return tree_map_only(Tensor, self._adopt_copy, operation(*arguments, **options))
        if options.get("generator") is not None:  # A launch takes the generator's state with it.
            options = options | {"generator": options["generator"].clone_state()}
        if operation._schema.is_mutable:
            gpu.launch(str(operation), _call, (operation, arguments, options))
            return options.get("out", arguments[0])
        result = tree_map_only(Tensor, self._allocate_like, self._shape_of(operation, arguments, options))
        gpu.launch(str(operation), _call_into, (result, operation, arguments, options))
        return result

    def _transfer(self, target, source, non_blocking=False):
        """Only a copy that involves pinned memory, and asks not to block, leaves the host free."""
        gpu = self._gpu
        direction, host = ("upload", source) if gpu.holds(target) else ("download", target)
        if direction == "download" and gpu.meta:
            target.zero_()
        gpu.launch(direction, Tensor.copy_, (target, source))
        storage = host.untyped_storage()
        if not non_blocking or not (storage in gpu.pinned or storage.data_ptr() in gpu.registered):
            gpu.stall(f"a blocking {direction}")
        return target

    def _shape_of(self, operation, arguments, options):
        """The operation's result on the meta device, which is slow enough to be worth remembering."""
        inputs = tree_map_only(Tensor, lambda each: (each.shape, each.stride(), each.dtype), (arguments, options))
        key = operation, repr(inputs)
        if key not in self._results:
            arguments, options = tree_map_only(Tensor, lambda each: each.to("meta"), (arguments, options))
            where = {"device": "meta"} if "device" in options else {}
            if operation is _aten._grouped_mm.default:  # It takes only bfloat16, for which float16 stands in here.
                return arguments[0].new_empty(len(arguments[0]), arguments[1].shape[2])
            self._results[key] = operation(*arguments, **options | where)
        return self._results[key]

    def _allocate_like(self, tensor):
        made = _aten.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self._gpu.backing)
        return self._gpu.adopt(made)

    def _adopt_copy(self, tensor):
        return self._allocate_like(tensor).copy_(tensor)


def _call(operation, arguments, options):
    operation(*arguments, **options)


def _call_into(result, operation, arguments, options):
    for target, source in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
        target.copy_(source)
