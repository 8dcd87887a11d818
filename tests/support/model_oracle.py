"""Holds an engine's log-probabilities to transformers'."""

import itertools
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
from fake_model import run_to_end

from ropeway.worker.adapters.packing import load_adapter
from ropeway.worker.adapters.tables import BaseRows
from ropeway.worker.engine import Engine
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.cache_groups import cache_groups
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.ranks import ALONE
from ropeway.worker.scheduling.adapter_policy import AdapterPolicy
from ropeway.worker.scheduling.batch_policy import BatchPolicy
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.original_context import OriginalContext
from ropeway.worker.scheduling.scheduler import Scheduler
from ropeway.worker.scheduling.sequence import Request, Sampling
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.pool_size import added_tokens
from ropeway.worker.startup.start import start


def load(folder, **settings):
    return start(folder, WorkerSettings(**{"device": "cpu", "kv_cache_tokens": 4096, **settings}))


def load_drafting(folder, **settings):
    """Return an engine whose clocks say that drafts cost nothing, so that it always makes some."""
    with patch("ropeway.worker.startup.preparation.time", SimpleNamespace(monotonic=lambda: 0.0)):
        engine = load(folder, **settings).engine
    return Engine(engine.scheduler, engine.runner, itertools.count().__next__)


def engine_of(folder, kernels, slots=1, budget=16, blocks=40, swap=0, ranks=ALONE, adapters=(), room=None, **policies):
    """`blocks` is for each group of layers. `engine.adapters` has an `Adapter` for each folder; `room` of them fit."""
    config = replace(read_config(folder), frees_windows=not swap)
    windows = tuple(group.window for group in cache_groups(config))
    limits = Limits(slots, budget, blocks * len(windows), 16, swap, headroom_tokens=1, windows=windows)
    limits = replace(limits, snapshots=8 if config.delta_net else 0)
    if config.original_context:
        limits = replace(limits, original_context=OriginalContext(config.original_context))
    weights = Safetensors(folder, ranks)
    model = Decoder(config, weights, kernels, ranks=ranks)
    packed = [load_adapter(each, model, BaseRows(model, weights)) for each in adapters]
    if packed:
        sizes = sorted((each.adapter.size for each in packed), reverse=True)
        added = added_tokens(model, [each.adapter.vocab_size for each in packed], WorkerSettings())
        limits = replace(limits, max_loras=len(packed), lora_elements=sum(sizes[:room]), added_tokens=added)
        policies["policy"] = AdapterPolicy(BatchPolicy(), limits)
    runner = ModelRunner(model, limits)
    for each in packed:
        runner.adapters.weights[each.digest] = [each.parts[ranks.rank]]
    for part in (part for layer in runner.caches for part in vars(layer).values()):
        if part is not None and part.is_floating_point():
            part.fill_(torch.nan)
    engine = Engine(Scheduler(limits, **policies), runner, lambda: 0.0, 1)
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
