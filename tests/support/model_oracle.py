"""Holds an engine's log-probabilities to transformers'."""

import torch
from fake_model import run_to_end

from ropeway.worker.scheduling.sequence import Request, Sampling
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup import start


def load(folder, **settings):
    return start(folder, WorkerSettings(**{"device": "cpu", "kv_cache_tokens": 4096, **settings}))


def assert_matches(folder, oracle, prompt_tokens=40):
    """On the CPU, where keys and values are rounded to float16."""
    assert largest_gap(load(folder, max_num_batched_tokens=33).engine, oracle, prompt_tokens) <= 5e-3


def largest_gap(engine, oracle, prompt=40, steps=6):
    """Prefill in chunks, then decode, and compare the 20 likeliest at each step. A number means a random prompt."""
    vocab = oracle.config.vocab_size
    if isinstance(prompt, int):
        prompt = torch.randint(256, [prompt], generator=torch.Generator().manual_seed(1)).tolist()
    history = run_to_end(engine, [Request((b"", 0), tuple(prompt), steps, Sampling(vocab, top_logprobs=20))])
    with torch.no_grad():
        logits = oracle(torch.tensor([prompt + history.outputs[0][:-1]]), logits_to_keep=steps).logits[0]
    pairs = zip(history.logprobs[0], logits.log_softmax(-1), strict=True)
    return torch.stack([torch.tensor(ours.top_logprobs) - theirs[ours.top_ids] for ours, theirs in pairs]).abs().max()
