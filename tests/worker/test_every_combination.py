"""No feature of a worker excludes another, and no mix of them changes a bit of an answer."""

import json
import random
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
from adapters import save_adapter
from agents import pipelines
from checkpoints import add_multi_token_head, save_model
from fake_model import History, count_branches, run_to_end
from families import TYPICAL, UNEQUAL_POOLS
from prepared_ranks import serve, started

from ropeway.kernels.cpu.attention_plan import SPLIT
from ropeway.loadtest.selftest.speculation import ScriptedDrafter
from ropeway.worker.execution import model_runner
from ropeway.worker.execution.batch import BatchBuilder
from ropeway.worker.scheduling.cache.holdings import Tier
from ropeway.worker.scheduling.plan import Swap
from ropeway.worker.scheduling.sequence import Key, Request, Sampling, Scoring
from ropeway.worker.scheduling.tiers.rates import Rates

VOCAB = 258
TWO_KEY_HEADS = {"linear_num_key_heads": 2}  # Two ranks need one each.
MODELS = {
    "full": ("qwen3", TYPICAL["qwen3"]),
    "windowed": ("gemma3_text", TYPICAL["gemma3_text"]),
    "recurrent": ("qwen3_5_text", TYPICAL["qwen3_5_text"] | TWO_KEY_HEADS),
    "experts": ("qwen3_moe", TYPICAL["qwen3_moe"]),
}
ONLY_WITH_TIERS = {"two pools": ("gemma4_text", UNEQUAL_POOLS)}
NUMBERS = json.dumps({"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 60})
GRAMMARS = [None, {"regex": "(forced text, [a-c]{3} ){20}"}, None, {"json_schema": NUMBERS}]
FEW = dict.fromkeys(range(97, 100), 12.0)  # Under this bias a random model repeats itself, so lookup finds guesses.
STYLES = [{"logit_bias": FEW}, {"temperature": 0.8, "logit_bias": FEW, "frequency_penalty": 0.02}, {"temperature": 1.0}]
PLAIN = {"max_num_seqs": 1, "speculation": "off", "prefix_cache": False, "kv_cache_tokens": 512}


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        yield make()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(kind):
        folder = tmp_path_factory.mktemp(kind)
        family, changes = (MODELS | ONLY_WITH_TIERS)[kind]
        save_adapter(folder / "adapter", save_model(folder, family, **changes), spread=0.02)
        if kind == "recurrent":
            add_multi_token_head(folder)
        return folder

    return save


@pytest.fixture(scope="module")
def plain(saved, pipeline):
    @cache
    def run(kind):
        with started(saved(kind), 1, 1, PLAIN) as (engine, adapter):
            return serve(engine, pipeline, requests_of(adapter), random.Random(0))[0]

    return run


def requests_of(adapter):
    """Return requests and their grammars. Between them they cross a grammar, an adapter and scoring in every way."""
    draw = random.Random(1)
    shared = draw.choices(range(256), k=40)
    requests = []
    for number in range(8):
        grammar = GRAMMARS[number % 4]
        style = STYLES[number % len(STYLES)]
        request = Request(
            Key(b"", number),
            prompt=(*shared[: draw.choice([0, 20, 40])], *draw.choices(range(256), k=draw.randint(2, 12))),
            max_tokens=draw.randint(110, 140),
            sampling=Sampling(VOCAB, seed=number, top_logprobs=2, masked=bool(grammar), **style),
            scoring=Scoring(start=1, top_logprobs=1) if number & 2 else None,
            adapter=adapter if number & 4 else None,
            speculate=True,
        )
        requests.append((request, grammar))
    return requests


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("preemption", ["recompute", "swap"])
@pytest.mark.parametrize(
    ("kind", "speculation"),
    [*product(MODELS, ["off", "lookup", "draft"]), ("recurrent", "mtp"), ("windowed", "branches")],
)
def test_every_combination_gives_the_plain_servers_bits(saved, plain, pipeline, kind, preemption, speculation, ranks):
    draw = random.Random(f"{kind} {preemption} {speculation} {ranks}")
    draft_kind = draw.choice([other for other in MODELS if other != kind])  # The same noise makes it agree at times.
    flags = {
        "preemption": preemption,
        "speculation": "lookup" if speculation == "branches" else speculation,
        "draft_model": str(saved(draft_kind)) if speculation == "draft" else None,
        "max_num_seqs": draw.randint(4, 6),
        "max_num_batched_tokens": draw.randint(16, 32),
        "kv_cache_tokens": 512,
    }
    expected = plain(kind)
    outputs = {Key(b"", number): output for number, output in expected.outputs.items()}
    drafter = ScriptedDrafter(outputs, wrong_share=0.1, doubt_share=0.8) if speculation == "branches" else None
    with started(saved(kind), ranks, draw.randint(1, 2), flags, drafter) as (engine, adapter):
        plans, launch_forward = [], engine.runner._runner.launch_forward
        engine.runner._runner.launch_forward = lambda plan: plans.append(plan) or launch_forward(plan)
        guesses, launch_guess = [], engine.runner.launch_guess
        engine.runner.launch_guess = lambda plan, first: guesses.append(first) or launch_guess(plan, first)
        branches = count_branches(engine)
        history, held = serve(engine, pipeline, requests_of(adapter), draw)

    totals = engine.totals
    assert (history.outputs, history.logprobs, history.scores) == (expected.outputs, expected.logprobs, expected.scores)
    assert history.preempted
    assert any(isinstance(copy, Swap) for plan in plans for copy in plan.copies) == (preemption == "swap")
    assert (0 < totals.accepted_tokens < totals.drafted_tokens) == (speculation != "off")
    assert 5 < branches["won"] < branches["sent"] - 5 or speculation != "branches"
    assert not branches["sent"] or kind != "recurrent"
    assert set(guesses) == ({True, False} if speculation == "mtp" else set())
    # A window of 21 tokens and a span of 32 touch five blocks at most, where a whole sequence has at least seven.
    assert 0 < held <= 5 if kind == "windowed" else held == 0


@pytest.mark.parametrize(
    ("kind", "speculation"),
    [("windowed", "lookup"), ("recurrent", "lookup"), ("recurrent", "draft"), ("recurrent", "mtp")],
)
def test_a_stream_that_moves_to_a_worker_with_drafts_and_swap_goes_on_with_the_same_bits(
    saved, plain, kind, speculation
):
    expected, cut = plain(kind), 37
    draft_model = str(saved(kind)) if speculation == "draft" else None
    flags = {"preemption": "swap", "speculation": speculation, "draft_model": draft_model, "kv_cache_tokens": 512}
    with started(saved(kind), 1, 1, flags | {"max_num_seqs": 4}) as (engine, adapter):
        requests = [each for each, grammar in requests_of(adapter) if not grammar]
        moved = [replace(each, output=tuple(expected.outputs[each.key.id][:cut]), scoring=None) for each in requests]
        history = run_to_end(engine, moved)

    assert history.outputs == {each.key.id: expected.outputs[each.key.id] for each in moved}
    assert history.logprobs == {each.key.id: expected.logprobs[each.key.id][cut:] for each in moved}
    assert engine.totals.accepted_tokens > 0


@pytest.mark.parametrize("preemption", ["recompute", "swap"])
def test_streams_that_share_a_whole_split_of_keys_keep_their_bits_when_preempted_or_moved(saved, preemption):
    draw, cut = random.Random(2), 37
    shared = draw.choices(range(256), k=SPLIT + 10)
    requests = [
        Request(
            Key(b"", number),
            prompt=(*shared, *draw.choices(range(256), k=3 + number)),
            max_tokens=80,
            sampling=Sampling(VOCAB, seed=number, top_logprobs=2, **STYLES[number % len(STYLES)]),
            speculate=True,
        )
        for number in range(5)
    ]
    with started(saved("full"), 1, 1, PLAIN) as (engine, _):
        alone = run_to_end(engine, requests)

    flags = {"preemption": preemption, "speculation": "lookup", "max_num_seqs": 3, "kv_cache_tokens": 512}
    with started(saved("full"), 1, 1, flags) as (engine, _):
        crowd, _ = serve(engine, None, [(each, None) for each in requests], draw)
    with started(saved("full"), 1, 1, flags) as (engine, _):
        moved = run_to_end(engine, [replace(each, output=tuple(alone.outputs[each.key.id][:cut])) for each in requests])

    assert crowd.preempted  # The pool has room for one copy of the prefix, so those that ran together shared it.
    assert (crowd.outputs, crowd.logprobs) == (alone.outputs, alone.logprobs)
    assert moved.outputs == alone.outputs
    assert moved.logprobs == {number: logprobs[cut:] for number, logprobs in alone.logprobs.items()}


@pytest.mark.parametrize(
    ("kind", "ranks", "flags"),
    [
        ("full", 1, {"kv_dtype": "int8", "speculation": "off"}),
        ("full", 2, {"speculation": "lookup", "preemption": "swap"}),
        ("windowed", 1, {"speculation": "lookup"}),
        ("windowed", 2, {"kv_dtype": "int8", "speculation": "off", "preemption": "swap"}),
        ("two pools", 1, {"speculation": "lookup", "preemption": "swap"}),
        ("recurrent", 1, {"speculation": "mtp", "preemption": "swap"}),
        ("recurrent", 2, {"speculation": "lookup"}),
    ],
)
def test_blocks_from_the_host_and_from_another_workers_folder_give_the_same_bits(
    saved, pipeline, tmp_path, monkeypatch, kind, ranks, flags
):
    monkeypatch.setattr(Rates, "beats_computing", lambda *_: True)  # A tiny model computes about as fast as it loads.
    draw, cut = random.Random(f"{kind} {ranks}"), 100

    def with_long_prompts(adapter):
        """The last four have the first four's tokens, under an adapter."""
        starts = [random.Random(number % 4).choices(range(256), k=150) for number in range(8)]
        return [
            (replace(each, prompt=(*starts[each.key.id], *each.prompt), scoring=None), grammar)
            for each, grammar in requests_of(adapter)
        ]

    with started(saved(kind), 1, 1, PLAIN | {"kv_dtype": flags.get("kv_dtype", "auto")}) as (engine, adapter):
        expected, _ = serve(engine, pipeline, with_long_prompts(adapter), draw)

    flags |= {"max_num_seqs": 3, "max_num_batched_tokens": 32, "kv_cache_tokens": 640}
    with started(saved(kind), ranks, 2, flags | {"kv_host_gib": 0.1}) as (engine, adapter):
        runs = [serve(engine, pipeline, with_long_prompts(adapter), draw)[0] for _ in range(2)]
        assert engine.scheduler.tiers.loader.loaded_tokens[Tier.HOST] > 4 * 128
    with started(saved(kind), ranks, 1, flags | {"kv_disk": tmp_path}) as (engine, adapter):
        runs.append(serve(engine, pipeline, with_long_prompts(adapter), draw)[0])
    with started(saved(kind), ranks, 2, flags | {"kv_disk": tmp_path}) as (engine, adapter):
        requests = [each for each, grammar in with_long_prompts(adapter) if not grammar]
        moved = [replace(each, output=tuple(expected.outputs[each.key.id][:cut])) for each in requests]
        history = History(resumed_from={each.key.id: each.output for each in moved})
        serve(engine, pipeline, [(each, None) for each in moved], draw, history)

    assert all((run.outputs, run.logprobs) == (expected.outputs, expected.logprobs) for run in runs)
    assert history.outputs == {each.key.id: expected.outputs[each.key.id] for each in moved}
    assert history.logprobs == {each.key.id: expected.logprobs[each.key.id][cut:] for each in moved}
    # A recurrent model goes on from the snapshot at the end of the prompt, and any other from its last whole block.
    skipped = {
        each.key.id: len(each.prompt) - 24 if kind == "recurrent" else each.prefill_tokens - 17 for each in moved
    }
    assert all(history.cached[number] > tokens for number, tokens in skipped.items())


def test_layers_that_share_keys_keep_every_bit_though_they_drop_rows(saved, plain, pipeline, monkeypatch):
    flags = {"speculation": "lookup", "max_num_seqs": 4, "max_num_batched_tokens": 24, "kv_cache_tokens": 512}
    with started(saved("two pools"), 1, 2, flags) as (engine, adapter):
        history, _ = serve(engine, pipeline, requests_of(adapter), random.Random(0))

    monkeypatch.setattr(model_runner, "BatchBuilder", lambda *given: BatchBuilder(*given[:-1], numbers_samples=False))
    expected = plain("two pools")

    assert engine.totals.accepted_tokens
    assert (history.outputs, history.logprobs, history.scores) == (expected.outputs, expected.logprobs, expected.scores)
