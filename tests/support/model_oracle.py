"""Holds an engine's log-probabilities to transformers'."""

from dataclasses import replace

import fake_model
import torch
from fake_model import run_to_end, with_free_drafts

from ropeway.worker.adapters.packing import load_adapter
from ropeway.worker.adapters.tables import BaseRows
from ropeway.worker.execution.buckets import decode_buckets_for
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.ranks import ALONE
from ropeway.worker.scheduling.sequence import Request, Sampling
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.engine_setup import build_engine
from ropeway.worker.startup.limits import AdapterRoom, Device, batch_limits, with_pools
from ropeway.worker.startup.pool_size import added_tokens
from ropeway.worker.startup.preparation import prepare
from ropeway.worker.startup.start import drafter_of, start


def load(folder, **settings):
    return start(folder, WorkerSettings(**{"device": "cpu", "kv_cache_tokens": 4096, **settings}))


def load_drafting(folder, **settings):
    """Return an engine whose clocks say that drafts cost nothing, so that it always makes some."""
    prepared = prepare(folder, WorkerSettings(**{"device": "cpu", "kv_cache_tokens": 4096, **settings}))
    return drafting_engine(prepared)


def drafting_engine(prepared, runner=None, drafter=None, depth=1, masks=None, finished=None):
    """Every iteration takes as long as any other, and a draft model takes no time."""
    limits, runner = prepared.runner.limits, runner or prepared.runner
    drafter = drafter or drafter_of(prepared, runner, clock=lambda: 0.0)
    return with_free_drafts(
        build_engine(limits, prepared.settings, runner, depth=depth, drafter=drafter, masks=masks, finished=finished)
    )


def limits_of(config, slots=1, budget=16, blocks=40, swap=0, drafts=False, adapters=None):
    """Choose limits as the server does, but with next to no headroom, so that a small pool is shared."""
    settings = WorkerSettings(
        max_num_seqs=slots,
        max_num_batched_tokens=budget,
        speculation="lookup" if drafts else "off",
        preemption="swap" if swap else "recompute",
        swap_tokens=16 * swap or None,
    )
    limits = batch_limits(settings, Device("cpu", 16), config, adapters=adapters or AdapterRoom())
    return replace(with_pools(limits, settings, blocks, block_bytes=1), headroom_tokens=1)


def runner_of(model, limits, padded=False):
    """Return a runner whose caches hold NaN, so that reading what was never written shows."""
    runner = ModelRunner(model, limits, decode_buckets_for(limits) if padded else ())
    for part in (part for layer in runner.caches for part in vars(layer).values()):
        if part is not None and part.is_floating_point():
            part.fill_(torch.nan)
    return runner


def engine_of(folder, kernels, slots=1, budget=16, blocks=40, swap=0, ranks=ALONE, adapters=(), room=None, **policies):
    """`engine.adapters` has an `Adapter` for each folder; `room` of them fit."""
    weights = Safetensors(folder, ranks)
    model = Decoder(read_config(folder), weights, kernels, ranks=ranks)
    packed = [load_adapter(each, model, BaseRows(model, weights)) for each in adapters]
    sizes = sorted((each.adapter.size for each in packed), reverse=True)
    added = added_tokens(model, [each.adapter.vocab_size for each in packed], WorkerSettings())
    adapter_room = AdapterRoom(len(packed), sum(sizes[:room]), added) if packed else None
    limits = limits_of(model.config, slots, budget, blocks, swap, adapters=adapter_room)
    runner = runner_of(model, limits)
    for each in packed:
        runner.adapters.weights[each.digest] = [each.parts[ranks.rank]]
    engine = fake_model.engine_of(limits, runner, clock=lambda: 0.0, **policies)
    engine.adapters = [each.adapter for each in packed]
    return engine


def assert_matches(folder, oracle, prompt_tokens=40):
    """On the CPU, where keys and values are rounded to float16."""
    gap = largest_gap(load(folder, max_num_batched_tokens=33).engine, oracle, prompt_tokens)
    assert gap <= 5e-3, gap


def largest_gap(engine, oracle, prompt=40, steps=6, adapter=None):
    """Prefill in chunks, then decode, and compare the 20 likeliest at each step. A number means a random prompt."""
    vocab = oracle.config.vocab_size
    if isinstance(prompt, int):
        prompt = torch.randint(256, [prompt], generator=torch.Generator().manual_seed(1)).tolist()
    request = Request((b"", 0), tuple(prompt), steps, Sampling(vocab, top_logprobs=20), adapter=adapter)
    history = run_to_end(engine, [request])
    with torch.no_grad():
        logits = oracle(torch.tensor([prompt + history.outputs[0][:-1]]), logits_to_keep=steps).logits[0]
    pairs = zip(history.logprobs[0], logits.log_softmax(-1), strict=True)
    return torch.stack([torch.tensor(ours.top_logprobs) - theirs[ours.top_ids] for ours, theirs in pairs]).abs().max()
