"""Checks a model's kernels before it serves, and replaces those that fail. Every rank of a worker runs this.

A miscompiled kernel gives wrong tokens and no error, and no test elsewhere can vouch for this chip and this compiler.
"""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from ropeway.kernels.check.batches import Span, ints, make_batch
from ropeway.kernels.check.case import Bench, Call, Function
from ropeway.kernels.check.tracer import METHODS, Tracer
from ropeway.kernels.check.verdict import CheckError, first_fault, same_bits
from ropeway.kernels.interface import Batch, Fallback, ImageRows, Kernels, LoraRows, PackedBatch, UnsupportedError
from ropeway.worker.execution.cache_memory import plain_caches
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.execution.rotary_rows import rotary_rows_for
from ropeway.worker.execution.scorer import SLICE_ROWS
from ropeway.worker.execution.warm_up import one_token_prompt
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.layers.decoder_layer import Cache
from ropeway.worker.models.pooling import PooledDecoder, PooledEncoder, PoolingModel
from ropeway.worker.models.vision.architecture import TowerConfig
from ropeway.worker.models.vision.tower import Tower
from ropeway.worker.ranks import ALONE, Ranks
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.plan import Span as PlanSpan
from ropeway.worker.startup.limits import draft_limits
from ropeway.worker.startup.tower import traced_tower_calls

_log = logging.getLogger(__name__)


def check_kernels(
    model: Decoder, limits: Limits, draft: Decoder | None = None, tower: Tower | None = None
) -> dict[str, Fallback]:
    calls = traced_calls(model, limits, draft, tower.config if tower else None)
    calls += traced_tower_calls(tower) if tower else []
    return check_calls(model.kernels, calls, model.ranks)


def check_calls(kernels: Kernels, calls: list[Call], ranks: Ranks = ALONE) -> dict[str, Fallback]:
    """Return the fallbacks that the back end uses from now on, by method. A fault with no fallback stops the start."""
    replaced = {}
    for method in METHODS:
        own_calls = [call for call in calls if call.method == method]
        if fault := _fault_on_any_rank(own_calls, getattr(kernels, method), ranks):
            fallback = _first_sound_fallback(kernels, method, fault, own_calls, ranks)
            _log.warning("The kernel %s %s. Using %s in its place, which is slower", method, fault, fallback.name)
            setattr(kernels, method, fallback.function)
            replaced[method] = fallback
    return replaced


def traced_calls(
    model: Decoder, limits: Limits, draft: Decoder | None = None, tower: TowerConfig | None = None
) -> list[Call]:
    most_samples = max(limits.max_samples, min(SLICE_ROWS, limits.max_num_batched_tokens))
    tracer = Tracer(Bench(model.kernels, limits.max_num_batched_tokens, most_samples, model.max_positions))
    _trace(tracer, model, limits, tower)
    if draft:
        _trace(tracer, draft, draft_limits(limits, draft.config))
    return tracer.calls


def traced_pooling_calls(model: PoolingModel, limits: Limits) -> list[Call]:
    kernels = model.kernels
    tokens = limits.max_num_batched_tokens
    if isinstance(model, PooledEncoder):
        tokens = max(tokens, model.max_positions)
    tracer = Tracer(Bench(kernels, tokens, limits.max_num_seqs, model.max_positions))
    ids, starts, skipped = (ints(values, kernels.device) for values in ([0, 0], [0, 1, 2], [0, 0]))
    if isinstance(model, PooledEncoder):
        with tracer.tracing():
            model.forward(PackedBatch(ids, ids, ids, starts, skipped, longest=1))
    elif isinstance(model, PooledDecoder):
        batch, caches = _prefill(model.decoder, limits)
        with tracer.tracing():
            states = model.decoder.forward(batch, caches)
            model.head(model.pool(states, starts, skipped) if model.pools_every_row else states)
    tracer.note_quantizing(model.config.body.hidden_size)
    return tracer.calls


def check_replay(runner: ModelRunner, model: Decoder) -> None:
    """Compare replayed iterations with eager ones. If they differ, the runner is eager from now on.

    The replays have other tokens than the runs that were recorded, so one that keeps its first inputs is found.
    """
    _prefill_and_decode(runner, token=0)
    last_token = model.config.vocab_size - 1
    replayed = _prefill_and_decode(runner, last_token)
    with runner.eagerly():
        eager = _prefill_and_decode(runner, last_token)
    if all(model.ranks.collect(_agree(replayed, eager, model))):
        return
    fault = "A replayed iteration gave other results than an eager one"
    if model.kernels.exact:
        advice = "use --no-cuda-graphs" if model.kernels.device.type == "cuda" else "please report this"
        raise UnsupportedError(f"the kernel check failed. {fault}: {advice}")
    _log.warning("%s. Launching each kernel in place of CUDA graphs, which is slower", fault)
    runner.stop_replaying()


def _prefill_and_decode(runner: ModelRunner, token: int) -> list[tuple[Tensor, int]]:
    """Return the hidden state and the sampled token of a prompt of one token, and then of a decode that follows it."""
    decode = Plan.of([PlanSpan(0, min(1, runner.max_positions - 1))])
    results = []
    for plan in (one_token_prompt(runner, token), decode):
        [sampled] = runner.launch(plan).tokens()
        results.append((runner.hidden_states[:1].cpu().clone(), sampled))
    return results


def _agree(replayed: list[tuple[Tensor, int]], eager: list[tuple[Tensor, int]], model: Decoder) -> bool:
    """The same launches give the same bits, but cuBLAS and NCCL may choose other kernels inside a capture.

    Then each layer adds a few roundings. That can also tip a near tie, after which nothing more can be compared.
    """
    tolerance = 2 * torch.finfo(model.kernels.dtype).eps * model.config.layers**0.5
    for (state, token), (eager_state, eager_token) in zip(replayed, eager, strict=True):
        same = same_bits([state], [eager_state])
        close = (state.float() - eager_state.float()).norm() <= tolerance * eager_state.float().norm()
        if not same and (model.kernels.exact or not close):
            return False
        if token != eager_token:
            return not same
    return True


def _prefill(model: Decoder, limits: Limits, tower: TowerConfig | None = None) -> tuple[Batch, list[Cache]]:
    """A batch with prefill makes every call that any batch does."""
    device = model.kernels.device
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    caches = plain_caches(model.config, model.kernels, blocks=1)
    batch = replace(make_batch(table, chunks=[Span(0, 0, 2)]), sample_rows=ints([0, 1], device))
    if rotary_rows_for(model, limits, tower):
        batch = replace(batch, rotary_rows=batch.positions)
    if model.shares_keys:
        batch = replace(batch, sample_numbers=batch.sample_rows)
    if limits.max_draft_rows:
        batch = replace(batch, drafts=True)
    if limits.max_loras:
        unread = LoraRows(table, table)
        batch = replace(batch, lora=unread, sample_lora=unread)
    return batch, caches


def _trace(tracer: Tracer, model: Decoder, limits: Limits, tower: TowerConfig | None = None) -> None:
    batch, caches = _prefill(model, limits, tower)
    with tracer.tracing():
        hidden_states = model.forward(batch, caches)
        if tower:
            images = ImageRows(hidden_states, batch.sample_rows)
            last_seen = batch.positions if tower.bidirectional else None
            model.forward(replace(batch, images=images, last_seen=last_seen), caches)
        if model.head:
            model.head.forward(batch, hidden_states, caches[-1])
            model.kernels.take(hidden_states, batch.sample_rows, out=hidden_states)
        for lora in (None, batch.lora):
            logits = model.logits(hidden_states, lora, limits.added_tokens)
            tracer.note_sampling(logits, model.config.vocab_size + limits.added_tokens)
    tracer.note_quantizing(model.config.hidden_size)


def _fault_on_any_rank(calls: list[Call], function: Function, ranks: Ranks) -> str | None:
    """The ranks must all take the same implementation, or their graphs and collectives would differ."""
    try:
        fault = first_fault(calls, function)
    except CheckError as error:
        raise UnsupportedError(f"the kernel check itself failed, at {error}. --no-kernel-check skips it") from error
    try:
        return ranks.first_of(f"{fault} on rank {ranks.rank}" if fault and ranks.size > 1 else fault)
    except RuntimeError as error:
        if fault:  # After some faults, such as a stray address, the GPU can run no collective either.
            raise UnsupportedError(f"the kernel {calls[0].method} failed its check: it {fault}") from error
        raise


def _first_sound_fallback(kernels: Kernels, method: str, fault: str, calls: list[Call], ranks: Ranks) -> Fallback:
    sentences = [f"the kernel {method} failed its check: it {fault}"]
    for fallback in kernels.fallbacks(method):
        own_fault = _fault_on_any_rank(calls, fallback.function, ranks)
        if not own_fault:
            return fallback
        sentences.append(f"The fallback, {fallback.name}, {own_fault}")
    raise UnsupportedError(". ".join([*sentences, _advice(kernels)]))


def _advice(kernels: Kernels) -> str:
    if kernels.name == "cpu":
        return (
            "Another --quantize or --kv-dtype takes other kernels. "
            "On x86, NUMBA_CPU_NAME=haswell with NUMBA_CPU_FEATURES=+avx2,+fma,+f16c takes their AVX2 forms"
        )
    if kernels.exact:
        return "Without --exact, one of torch's operations may take its place"
    return "Triton needs a C compiler and a writable cache. If it has both, run `ropeway selftest` and report this"
