"""Divides the memory of the host, and of each GPU, among the workers of several models.

A worker sizes its pools by what is free when it starts, which depends on who started first. With a fixed share it gets
the same pools at every start, and leaves room for a model that is still loading or is being restarted.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import click

from ropeway.kernels.errors import UnsupportedError
from ropeway.loadtest.simulator.errors import SimulationError
from ropeway.loadtest.simulator.roofline import kv_value_bytes
from ropeway.loadtest.simulator.shapes import shape_of, shape_of_config
from ropeway.loadtest.simulator.weight_bytes import model_bytes, tower_bytes
from ropeway.worker.cache_specs import cache_groups, token_bytes
from ropeway.worker.models.encoder_architecture import EncoderConfig
from ropeway.worker.models.pooling_config import read_pooling_config
from ropeway.worker.settings import CUDA_CONTEXT_BYTES, GIB, WorkerSettings
from ropeway.worker.startup.limits import batched_tokens

_PROCESS_BYTES = GIB // 2  # What a rank holds on the host before it loads a model.


class Footprint(NamedTuple):
    """The bytes of all of a worker's ranks that its model and its flags fix, as estimated from config.json."""

    weights: float
    cache: float  # With --kv-cache-tokens.
    swap: float  # With --swap-tokens.
    has_pools: bool = True  # If not, more memory is of no use to it.


@dataclass(frozen=True)
class Placed:
    """A worker that has its device."""

    model: str
    settings: WorkerSettings
    footprint: Footprint

    @property
    def gpus(self) -> range:
        if self.settings.device == "cpu":
            return range(0)
        first = int(self.settings.device.removeprefix("cuda:"))
        return range(first, first + self.settings.tensor_parallel_size)

    @property
    def gpu_bytes(self) -> float:
        """The least that it can run in, on each of its GPUs."""
        held = (self.footprint.weights + self.footprint.cache) / self.settings.tensor_parallel_size
        return (held + CUDA_CONTEXT_BYTES) / self.settings.gpu_memory_utilization

    @property
    def host_bytes(self) -> float:
        """The least that it can run in on the host. On a CPU, its host tier comes out of its KV cache's share."""
        settings = self.settings
        tier = (settings.kv_host_gib or 0) * GIB
        held = settings.tensor_parallel_size * _PROCESS_BYTES + self.footprint.swap
        if self.gpus:
            return held + tier
        return held + self.footprint.weights + self.footprint.cache + tier / settings.cpu_memory_utilization


class _Claim(NamedTuple):
    worker: Placed
    least_bytes: float
    chosen_gib: float | None  # The operator's own choice of its share.


def footprint_of(name: str, folder: Path, settings: WorkerSettings) -> Footprint:
    folders = [folder, *([Path(settings.draft_model)] if settings.draft_model and not settings.conflict() else [])]
    try:
        if pooling := read_pooling_config(folder):
            if isinstance(pooling.body, EncoderConfig):
                return _encoder_footprint(pooling.body, settings)
            shapes = [shape_of_config(pooling.body)]
        else:
            shapes = [shape_of(str(each / "config.json")) for each in folders]
    except (SimulationError, UnsupportedError) as error:
        raise click.ClickException(f"{name}: {error}") from None
    weights = sum(model_bytes(shape, settings.quantize) for shape in shapes)
    device_type = "cpu" if settings.device == "cpu" else "cuda"
    weights += settings.tensor_parallel_size * tower_bytes(shapes[0], settings, device_type)
    groups = [cache_groups(shape.to_config().cache_specs) for shape in shapes]
    token = sum(token_bytes(each, kv_value_bytes(settings.kv_dtype)) for each in groups)
    return Footprint(weights, token * (settings.kv_cache_tokens or 0), token * (settings.swap_tokens or 0))


def _encoder_footprint(config: EncoderConfig, settings: WorkerSettings) -> Footprint:
    """An encoder holds only its weights and an iteration's activations. Both are taken at their largest, in float32."""
    width, up_width = config.hidden_size, config.intermediate_size * (1 + config.gated)
    layer = width * (4 * width + up_width + config.intermediate_size)
    weights = config.layers * layer + (config.vocab_size + config.positions) * width
    tokens = max(batched_tokens(settings, "cuda"), config.positions)
    activations = tokens * (6 * width + 2 * up_width)
    return Footprint(4 * (weights + activations), cache=0, swap=0, has_pools=False)


def with_memory_shares(workers: Sequence[Placed], gpu_bytes: Sequence[int], host_bytes: int) -> list[Placed]:
    """Give each worker its share of the host, and of any GPU that it does not have to itself."""
    claims = [_Claim(each, each.host_bytes, each.settings.host_memory_gib) for each in workers]
    on_host = _divided(host_bytes, claims, "the host", "host-memory-gib")
    on_gpu: dict[int, float] = {}  # By the worker's index. Its ranks all take the least of their GPUs' shares.
    for gpu, total in enumerate(gpu_bytes):
        sharers = {index: each for index, each in enumerate(workers) if gpu in each.gpus}
        if len(sharers) > 1:
            claims = [_Claim(each, each.gpu_bytes, each.settings.gpu_memory_gib) for each in sharers.values()]
            for index, share in zip(sharers, _divided(total, claims, f"cuda:{gpu}", "gpu-memory-gib"), strict=True):
                on_gpu[index] = min(share, on_gpu.get(index, share))
    shared = []
    for index, each in enumerate(workers):
        gpu_gib = on_gpu.get(index, each.settings.gpu_memory_gib)
        settings = replace(each.settings, host_memory_gib=on_host[index], gpu_memory_gib=gpu_gib)
        shared.append(replace(each, settings=settings))
    return shared


def _divided(total_bytes: int, claims: Sequence[_Claim], place: str, flag: str) -> list[float]:
    """Return each claim's GiB: what was chosen for it, or else its least and, for pools, an equal part of the rest."""
    needs = [each.chosen_gib or each.least_bytes / GIB for each in claims]
    left = total_bytes / GIB - sum(needs)
    if left < 0 and any(each.chosen_gib is None for each in claims):
        by_model: Counter[str] = Counter()
        for claim, need in zip(claims, needs, strict=True):
            by_model.update({claim.worker.model: need})
        listed = ", ".join(f"{model} about {need:.1f} GiB" for model, need in by_model.items())
        raise click.ClickException(
            f"{place} has {total_bytes / GIB:.1f} GiB of memory free, and the models need more: {listed}. "
            f"Serve fewer, use --quantize, or set each one's {flag} yourself"
        )
    growing = [each.chosen_gib is None and each.worker.footprint.has_pools for each in claims]
    return [need + left / sum(growing) if grows else need for need, grows in zip(needs, growing, strict=True)]
