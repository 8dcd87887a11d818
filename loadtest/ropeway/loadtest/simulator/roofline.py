"""Estimates an iteration's time from the bytes that it must read and the arithmetic that it must do."""

from collections import Counter
from dataclasses import asdict, replace

from ropeway.kernels.errors import UnsupportedError
from ropeway.loadtest.simulator.collectives import Collectives
from ropeway.loadtest.simulator.devices import Device
from ropeway.loadtest.simulator.errors import SimulationError
from ropeway.loadtest.simulator.machine import BLOCK_TOKENS, Machine
from ropeway.loadtest.simulator.shapes import Shape
from ropeway.loadtest.simulator.weight_bytes import model_bytes, tower_bytes, weight_bytes
from ropeway.worker.cache_specs import AttentionSpec, by_pool, cache_groups, state_bytes, token_bytes
from ropeway.worker.models.split import check_size
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan, Swap
from ropeway.worker.settings import GIB, WorkerSettings
from ropeway.worker.startup import limits as sizing

_EXACT_WARNING = "--exact is priced only in the collectives between ranks; what it costs in the kernels is left out"


class _Matrices:
    """The time to multiply by some matrices, which is that of reading them or of the arithmetic, whichever is more."""

    def __init__(self, weights: int, bytes_each: float, device: Device, share: float = 1) -> None:
        """Each row uses a `share` of the matrices, chosen at random."""
        self._read_seconds = weights * bytes_each / device.bytes_per_second
        self._row_seconds = 2 * weights * share / device.flops
        self._unused = 1 - share

    def seconds(self, rows: int) -> float:
        return max(self._read_seconds * (1 - self._unused ** max(1, rows)), rows * self._row_seconds)


class _Attention:
    """The time of the layers that have one shape and one window, or none."""

    def __init__(self, heads: int, spec: AttentionSpec, layers: int, device: Device, value_bytes: int) -> None:
        self._window = spec.window
        # These are the seconds to read one token's keys and values, and for one query to attend to it.
        key_bytes = spec.token_bytes(value_bytes)
        self._key_seconds = layers * key_bytes / device.bytes_per_second
        self._pair_seconds = 4 * layers * heads * spec.head_dim / device.flops

    def seconds(self, plan: Plan) -> float:
        window = self._window
        positions = plan.starts[: plan.decodes]
        earlier = [min(each, window - 1) for each in positions] if window else positions
        seconds = (sum(earlier) + len(earlier)) * max(self._key_seconds, self._pair_seconds)
        for chunk in plan.chunks:
            length, start = len(chunk.token_ids), min(chunk.start, window or chunk.start)
            mean_keys = start + (length + 1) / 2
            pairs = length * min(mean_keys, window or mean_keys)
            seconds += max((start + length) * self._key_seconds, pairs * self._pair_seconds)
        return seconds


class Roofline:
    """The layers' matrices, the head and attention run in turn, each at the slower of its reads and its arithmetic."""

    def __init__(self, shape: Shape, device: Device, quantize: str | None = None, kv_dtype: str = "auto") -> None:
        layer_bytes, expert_bytes, table_bytes = weight_bytes(shape, quantize)
        self._layers = [_Matrices(shape.layer_weights, layer_bytes, device)]
        if experts := shape.experts:
            self._layers.append(_Matrices(shape.expert_weights, expert_bytes, device, experts.top_k / experts.count))
        self._head = _Matrices(shape.head_weights, table_bytes, device)
        attending = (layer for layer in shape.to_config().each_layer if not layer.delta_net)
        specs = Counter(AttentionSpec(layer.kv_heads, layer.head_dim, layer.window) for layer in attending)
        value_bytes = kv_value_bytes(kv_dtype)
        self._attention = [_Attention(shape.heads, spec, layers, device, value_bytes) for spec, layers in specs.items()]
        groups = cache_groups(shape.to_config().cache_specs)
        # A recurrent state is read and written once for each sequence in an iteration, and for each copy.
        self._state_seconds = 2 * state_bytes(groups) / device.bytes_per_second
        # For each pool, this is the time to swap a block or a state.
        self._swap_seconds = [
            (BLOCK_TOKENS * token_bytes([first], value_bytes) // first.share + state_bytes([first]))
            / device.host_bytes_per_second
            for first, *_ in by_pool(groups)
        ]

    def seconds(self, plan: Plan) -> float:
        seconds = sum(attention.seconds(plan) for attention in self._attention)
        seconds += len(plan.slots) * self._state_seconds
        for copy in plan.copies:
            if isinstance(copy, Swap):
                seconds += len(copy.blocks) * self._swap_seconds[copy.pool]
            else:
                seconds += self._state_seconds
        rows = plan.tokens
        return seconds + sum(each.seconds(rows) for each in self._layers) + self._head.seconds(sum(plan.samples))


def kv_value_bytes(kv_dtype: str) -> int:
    return 2 if kv_dtype == "auto" else 1


def roofline_machine(name: str, shape: Shape, device: Device, settings: WorkerSettings) -> Machine:
    """Describe a worker that has a device for each rank. The ranks run in step, so any one of them sets the pace."""
    ranks = settings.tensor_parallel_size
    try:
        check_size(shape.to_config(), ranks)
    except UnsupportedError as error:
        raise SimulationError(str(error)) from None
    part = shape.of_rank(ranks)
    limits, warnings = _limits_and_warnings(part, device, settings)
    roofline = Roofline(part, device, settings.quantize, settings.kv_dtype)
    collectives = Collectives(shape, device, ranks, settings.exact)
    return Machine(
        name,
        limits,
        shape.positions,
        lambda plan: roofline.seconds(plan) + collectives.seconds(plan),
        {"kind": "roofline", "shape": asdict(shape), "device": asdict(device)},
        warnings=(*warnings, _EXACT_WARNING) if settings.exact else warnings,
        device=device,
    )


def _limits_and_warnings(shape: Shape, device: Device, settings: WorkerSettings) -> tuple[Limits, tuple[str, ...]]:
    """Size the pools as a worker would, for the part of the model that is on one device.

    A `--kv-cache-tokens` that does not fit gets only a warning, so that a model can be tried on too small a device.
    """
    usable = device.memory_bytes * settings.gpu_memory_utilization
    weights = model_bytes(shape, settings.quantize)
    weights += tower_bytes(shape, settings, "cuda", usable - weights)
    gpu = sizing.Device("cuda", BLOCK_TOKENS, device.memory_bytes, usable - weights)
    try:
        limits = sizing.batch_limits(replace(settings, speculation="off"), gpu, shape.to_config())
    except UnsupportedError as error:
        raise SimulationError(f"{error}, or raise --tensor-parallel-size") from None
    weights += sizing.device_state_bytes(limits)
    value_bytes = kv_value_bytes(settings.kv_dtype)
    limits = sizing.divided_for_context(limits, settings, shape.positions, int(usable - weights), value_bytes)
    block_bytes = limits.block_bytes(value_bytes)
    blocks = sizing.pool_blocks(limits, settings, shape.positions, int(usable - weights) // block_bytes)
    if blocks < 1:
        raise SimulationError(
            f"{weights / 2**30:.1f} GiB of weights leave no room for a KV cache in {usable / 2**30:.1f} GiB of a GPU: "
            "raise --tensor-parallel-size or --memory-gib, use --quantize int8, or give --kv-cache-tokens"
        )
    warnings = _memory_warnings(weights, blocks, block_bytes, device.memory_bytes, usable)
    limits = sizing.with_pools(limits, settings, blocks, block_bytes)
    host_bytes = int((settings.kv_host_gib or 0) * GIB) // settings.tensor_parallel_size
    return sizing.with_tiers(limits, settings, value_bytes, host_bytes), warnings


def _memory_warnings(weights: int, blocks: int, block_bytes: int, memory: float, usable: float) -> tuple[str, ...]:
    pool = blocks * block_bytes
    if weights + pool <= memory:
        return ()
    fitting = int(usable - weights) // block_bytes * BLOCK_TOKENS
    advice = f"about {fitting:,} tokens fit" if fitting > 0 else "the weights alone leave no room"
    return (
        f"this machine cannot exist: --kv-cache-tokens takes {pool / 2**30:,.1f} GiB and the weights "
        f"{weights / 2**30:,.1f} GiB, but the device has {memory / 2**30:,.1f} GiB; {advice}",
    )
