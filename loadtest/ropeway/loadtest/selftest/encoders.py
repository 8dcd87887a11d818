"""Encoders: their kernels and each family against `reference`, alone and packed, and their texts a second."""

import random
import time
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from ropeway.kernels.check.batches import make_packed
from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, PoolingMode
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.selftest import rig
from ropeway.loadtest.selftest.findings import Bench, Check, Figure
from ropeway.loadtest.selftest.kernel_checks import close_by_row, equal, modes, sixteen_bits
from ropeway.loadtest.selftest.model_checks import TOLERANCE, count_compiles
from ropeway.loadtest.selftest.scales import ENCODER_FAMILIES
from ropeway.worker.engine import Engine
from ropeway.worker.execution.pooling.packed_runner import PackedRunner
from ropeway.worker.loading.weights import RandomWeights
from ropeway.worker.models.pooling import PooledEncoder
from ropeway.worker.models.pooling_config import read_pooling_config
from ropeway.worker.models.rope import Rope
from ropeway.worker.models.rotary import rotary_table
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.outputs import Vectors
from ropeway.worker.scheduling.pooling.inputs import inputs_of
from ropeway.worker.scheduling.sequence import Key, Pooling, Request, Sampling

_HEADS = 4
_ATTENTIONS = {"heads of 32": (32, None), "heads of 64": (64, None), "heads of 64 with RoPE and a reach": (64, 64)}
_ROPE = Rope("default", theta=10_000, original_positions=8192)
_LENGTHS = (17, 1, 300, 64, 131, 2)
_TEXTS_IN_A_REQUEST = 32


def check_encoders(bench: Bench) -> Iterator[Check]:
    kernels = rig.kernels_of(bench)  # Both modes have the same attention and pooling.
    yield from _check_attention(kernels, [*_LENGTHS, bench.scale.context])
    yield from _check_pooling(kernels, [*_LENGTHS, bench.scale.context])
    for config in ENCODER_FAMILIES:
        yield from _check_family(bench, config)


def time_encoder(bench: Bench) -> Iterator[Figure]:
    scale = bench.scale
    texts = rig.uniform_lengths(scale.mean_length, scale.crowd * _TEXTS_IN_A_REQUEST)
    lengths = [length for length, _ in texts]
    parts = [lengths[first : first + _TEXTS_IN_A_REQUEST] for first in range(0, len(lengths), _TEXTS_IN_A_REQUEST)]
    engine, requests = rig.engine_of(bench, scale.encoder), _requests(scale.encoder, parts)
    began = time.perf_counter()
    _vectors(engine, requests)
    seconds = time.perf_counter() - began
    yield Figure("throughput, encoder", len(lengths) / seconds, "texts/s", {"tokens_a_second": sum(lengths) / seconds})


def _check_attention(kernels: Kernels, lengths: Sequence[int]) -> Iterator[Check]:
    for case, (head_dim, reach) in _ATTENTIONS.items():
        qkv = torch.randn(sum(lengths), 3 * _HEADS * head_dim).to(kernels.dtype)
        expected = _attend(ReferenceKernels(), qkv, lengths, reach)
        packed = _attend(kernels, qkv, lengths, reach)
        alone = torch.cat([_attend(kernels, own, [len(own)], reach) for own in qkv.split(list(lengths))])
        yield close_by_row(f"an encoder's attention, {case}", packed, expected, sixteen_bits(kernels))
        yield equal(f"an encoder's attention is the same alone and packed, {case}", packed, alone)


def _attend(kernels: Kernels, qkv: Tensor, lengths: Sequence[int], reach: int | None) -> Tensor:
    device, head_dim = kernels.device, qkv.shape[1] // (3 * _HEADS)
    rotary = None if reach is None else rotary_table(_ROPE, max(lengths), head_dim).to(device)
    given = qkv.to(device, kernels.dtype, copy=True)
    return kernels.encoder_attention(given, _HEADS, make_packed(lengths, device), rotary, reach)


def _check_pooling(kernels: Kernels, lengths: Sequence[int]) -> Iterator[Check]:
    reference, states = ReferenceKernels(), torch.randn(sum(lengths), 384).to(kernels.dtype)
    for mode in get_args(PoolingMode):
        packed, expected = (_pool(each, states, lengths, mode) for each in (kernels, reference))
        alone = torch.cat([_pool(kernels, own, [len(own)], mode) for own in states.split(list(lengths))])
        yield close_by_row(f"pooling, {mode}", packed, expected, sixteen_bits(kernels))
        yield equal(f"pooling is the same alone and packed, {mode}", packed, alone)
    scaled = kernels.unit_length(states.to(kernels.device))
    yield close_by_row("unit length", scaled, reference.unit_length(states.float()), torch.float16)


def _pool(kernels: Kernels, states: Tensor, lengths: Sequence[int], mode: PoolingMode) -> Tensor:
    batch = make_packed(lengths, kernels.device)
    return kernels.pool(states.to(kernels.device, kernels.dtype), batch.starts, batch.skipped, (mode,))


def _check_family(bench: Bench, config: dict[str, Any]) -> Iterator[Check]:
    family, requests = config["model_type"], _requests(config, [[length] for length in _LENGTHS])
    expected = _reference_vectors(bench, config, requests)
    for kernels, mode in modes(bench):
        engine = rig.engine_of(bench, config, exact=kernels.exact, max_num_seqs=8, max_num_batched_tokens=1024)
        compiles = count_compiles(bench)
        packed = _vectors(engine, requests)
        error = float((packed - expected).abs().max())
        yield Check(f"whole encoder, {family}, {mode}", error, TOLERANCE[kernels.device.type])
        if kernels.exact:
            alone = torch.cat([_vectors(engine, [request]) for request in requests])
            yield equal(f"exact results are the same alone and packed, {family}", packed, alone)
        yield Check(f"kernels compiled after ready, {family}, {mode}", compiles())


def _requests(config: dict[str, Any], lengths: Sequence[Sequence[int]]) -> list[Request]:
    """Return a request of random tokens for each list of its inputs' lengths."""
    draw, vocab = random.Random(0), range(config["vocab_size"])
    return [
        Request(Key(b"", number), tuple(draw.choices(vocab, k=sum(own))), 0, Sampling(1), pooling=Pooling(tuple(own)))
        for number, own in enumerate(lengths)
    ]


def _vectors(engine: Engine, requests: Sequence[Request]) -> Tensor:
    """Return a row for each input, in order."""
    for request in requests:
        engine.scheduler.submit(request)
    parts: list[Vectors] = []
    while not engine.idle:
        if report := engine.step():
            parts += report.progress.vectors
    parts.sort(key=lambda part: (part.key, part.indexes))
    values = torch.frombuffer(bytearray().join(part.values for part in parts), dtype=torch.float32)
    return values.view(sum(len(part.indexes) for part in parts), -1)


def _reference_vectors(bench: Bench, config: dict[str, Any], requests: Sequence[Request]) -> Tensor:
    described = read_pooling_config(rig.folder_of(bench, config))
    assert described is not None
    weights = RandomWeights(torch.device(bench.device))
    model = PooledEncoder(described, lambda _: weights, ReferenceKernels(), max(_LENGTHS))
    runner = PackedRunner(model, Limits(len(requests), sum(_LENGTHS), blocks=0, block_tokens=BLOCK_TOKENS))
    return model.forward(runner.pack([each for request in requests for each in inputs_of(request)]))
