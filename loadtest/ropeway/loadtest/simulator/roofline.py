"""Estimates an iteration's time from the bytes that it must read and the arithmetic that it must do."""

from dataclasses import asdict, replace

from ropeway.kernels.errors import UnsupportedError
from ropeway.loadtest.simulator.collectives import Collectives
from ropeway.loadtest.simulator.devices import Device
from ropeway.loadtest.simulator.errors import SimulationError
from ropeway.loadtest.simulator.machine import BLOCK_TOKENS, Machine, blocks_for
from ropeway.loadtest.simulator.shapes import Shape
from ropeway.worker.models.cache_groups import cache_groups
from ropeway.worker.models.split import check_size
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.setup import caps
from ropeway.worker.settings import MAX_DEFAULT_SWAP_BYTES, WorkerSettings
from ropeway.worker.startup.limits import for_recurrent_layers, frees_windows, with_state_rows

_WEIGHT_BYTES = {None: 2, "int8": 1, "fp8": 1 + 4 / 128, "int4": 1 / 2 + 4 / 128}  # With their scales.
_EXACT_WARNING = "--exact is priced only in the collectives between ranks; what it costs in the kernels is left out"


class _Matrices:
    """The time to multiply by some matrices, which is that of reading them or of the arithmetic, whichever is more."""

    def __init__(self, weights: int, weight_bytes: float, device: Device, share: float = 1) -> None:
        """Each row uses a `share` of the matrices, chosen at random."""
        self._read_seconds = weights * weight_bytes / device.bytes_per_second
        self._row_seconds = 2 * weights * share / device.flops
        self._unused = 1 - share

    def seconds(self, rows: int) -> float:
        return max(self._read_seconds * (1 - self._unused ** max(1, rows)), rows * self._row_seconds)


class _Attention:
    """The time of the layers that have one window, or none."""

    def __init__(self, shape: Shape, layers: int, window: int | None, device: Device, kv_dtype: str) -> None:
        self._window = window
        # These are the seconds to read one token's keys and values, and for one query to attend to it.
        self._key_seconds = layers * shape.kv_bytes(kv_dtype) / device.bytes_per_second
        self._pair_seconds = 4 * layers * shape.heads * shape.head_dim / device.flops

    def seconds(self, plan: Plan) -> float:
        window = self._window
        earlier = [min(each, window - 1) for each in plan.decode_positions] if window else plan.decode_positions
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
        layer_bytes, table_bytes = _weight_bytes(shape, quantize)
        self._layers = [_Matrices(shape.layer_weights, layer_bytes, device)]
        if experts := shape.experts:
            self._layers.append(_Matrices(shape.expert_weights, layer_bytes, device, experts.top_k / experts.count))
        self._head = _Matrices(shape.head_weights, table_bytes, device)
        windowed = len(shape.windowed_layers)
        kinds = (shape.attention_layers - windowed, None), (windowed, shape.window)
        self._attention = [_Attention(shape, layers, window, device, kv_dtype) for layers, window in kinds if layers]
        # A recurrent state is read and written once for each sequence in an iteration, and for each copy.
        self._state_seconds = 2 * shape.delta_net.state_bytes / device.bytes_per_second if shape.delta_net else 0
        self._swap_seconds = BLOCK_TOKENS * shape.layers * shape.kv_bytes(kv_dtype) / device.host_bytes_per_second

    def seconds(self, plan: Plan) -> float:
        seconds = sum(attention.seconds(plan) for attention in self._attention)
        seconds += (len(plan.decode_slots) + len(plan.chunks) + len(plan.state_copies)) * self._state_seconds
        for swap in plan.swaps:
            seconds += len(swap.blocks) * self._swap_seconds
        rows = plan.tokens
        return seconds + sum(each.seconds(rows) for each in self._layers) + self._head.seconds(len(plan.sampling))


def _weight_bytes(shape: Shape, quantize: str | None) -> tuple[float, int]:
    """Return the bytes of a weight in the layers, and of one in the head or the embedding."""
    return _WEIGHT_BYTES[shape.quantization.format if shape.quantization else quantize], 1 if quantize else 2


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
    )


def _limits_and_warnings(shape: Shape, device: Device, settings: WorkerSettings) -> tuple[Limits, tuple[str, ...]]:
    """Size the pools as a worker would, for the part of the model that is on one device.

    A `--kv-cache-tokens` that does not fit gets only a warning, so that a model can be tried on too small a device.
    """
    groups = cache_groups(replace(shape, frees_windows=frees_windows(settings)))
    limits = caps(settings, "cuda", BLOCK_TOKENS, device.memory_bytes)
    limits = replace(limits, windows=tuple(group.window for group in groups))
    block_bytes = BLOCK_TOKENS * len(groups[0].layers) * shape.kv_bytes(settings.kv_dtype)
    usable = device.memory_bytes * settings.gpu_memory_utilization
    layer_bytes, table_bytes = _weight_bytes(shape, settings.quantize)
    weights = int((shape.layer_weights + shape.expert_weights) * layer_bytes) + shape.table_weights * table_bytes
    if shape.delta_net:
        try:
            limits = with_state_rows(
                limits, shape.delta_net.state_bytes, usable - weights, for_recurrent_layers(settings)
            )
        except UnsupportedError as error:
            raise SimulationError(f"{error}, or raise --tensor-parallel-size") from None
        weights += limits.snapshot_rows.stop * shape.delta_net.state_bytes
    blocks = min(int(usable - weights) // block_bytes, len(groups) * limits.max_num_seqs * blocks_for(shape.positions))
    if settings.kv_cache_tokens:
        blocks = len(groups) * blocks_for(settings.kv_cache_tokens)
    elif blocks < len(groups):
        raise SimulationError(
            f"{weights / 2**30:.1f} GiB of weights leave no room for a KV cache in {usable / 2**30:.1f} GiB of a GPU: "
            "raise --tensor-parallel-size or --memory-gib, use --quantize int8, or give --kv-cache-tokens"
        )
    swap_blocks = blocks_for(settings.swap_tokens or 0) or min(blocks, MAX_DEFAULT_SWAP_BYTES // block_bytes)
    limits = replace(limits, blocks=blocks, swap_blocks=swap_blocks if settings.preemption == "swap" else 0)
    warnings = _memory_warnings(weights, blocks // len(groups), block_bytes * len(groups), device.memory_bytes, usable)
    return limits, warnings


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
