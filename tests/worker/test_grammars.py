"""Masks in the engine: an answer under a grammar depends on its request and on nothing else."""

import json
import threading
import time
from contextlib import closing

import pytest
from agents import TOOLS, chat, pipelines, say, scripted
from checkpoints import EOS
from fake_model import History, engine_of, fake_engine, request

from ropeway.fairness.queue import SchedulingInfo
from ropeway.fairness.threads import FairThreads
from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.loadtest.selftest.speculation import ScriptedDrafter
from ropeway.protos.grammars import GrammarThreads
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.grammars import matcher
from ropeway.worker.grammars.masks import GrammarMasks
from ropeway.worker.link import frames
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Key
from ropeway.worker.speculation.lookup import Lookup

LIST = json.dumps({"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "minItems": 20})
FORMS = [
    {"prompt": "a", "structured_output": {"json_schema": LIST}},
    {"prompt": "b"},
    {"prompt": "c", "structured_output": {"regex": "[a-zé]{10,50}"}},
    {"chat": chat(tools=TOOLS[1:], tool_choice={"name": "now"}, enable_thinking=True), "reasoning": {"max_tokens": 9}},
    {"chat": chat(enable_thinking=True), "reasoning": {"max_tokens": 5}},
]
CROWD = [
    form | {"sampling": {"seed": seed}, "stopping": {"max_tokens": 90}, "top_logprobs": 2}
    for seed, form in enumerate(FORMS * 3)
]


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        yield make()


@pytest.fixture(scope="module")
def real_engine(tiny):
    model = Decoder(read_config(tiny), Safetensors(tiny), CpuKernels(1))

    def make(slots=16, budget=64, blocks=400, swap=0, depth=1, drafter=None):
        limits = Limits(slots, budget, blocks, 16, swap, headroom_tokens=16, max_draft_rows=budget if drafter else 0)
        return engine_of(limits, ModelRunner(model, limits), drafter, depth, masks=new_masks())

    return make


@pytest.fixture(scope="module")
def alone(pipeline, real_engine):
    return run(pipeline, real_engine(slots=1), CROWD)


def new_masks():
    return GrammarMasks(FairThreads(GrammarThreads(), 4, 4, time.monotonic))


def submit(pipeline, engine, number, fields):
    message = pipeline.validate(**fields).submit
    message.id, message.weight = number, 1
    decoded = frames.decode_request(b"", message, 258, 0)
    if message.HasField("grammar"):
        engine.masks.add(decoded.key, pipeline.matcher(**fields))
    engine.scheduler.submit(decoded)


def run(pipeline, engine, requests, failing=()):
    history = History()
    with closing(engine.masks.threads):
        for number, fields in enumerate(requests):
            submit(pipeline, engine, number, fields)
            history.resumed_from[number] = fields.get("resume_token_ids", ())
        while not engine.idle:
            history.step(engine)
    assert (len(engine.masks), engine.scheduler.paused, history.failed) == (0, set(), list(failing))
    return history


@pytest.mark.parametrize("all_slow", [False, True])
@pytest.mark.parametrize(
    "setting", [{}, {"depth": 2}, {"blocks": 24, "budget": 20}, {"blocks": 24, "depth": 2, "swap": 30}], ids=str
)
def test_company_overlap_preemption_and_pauses_change_nothing(
    pipeline, real_engine, alone, setting, all_slow, monkeypatch
):
    monkeypatch.setattr(matcher, "SLOW_MASK_SECONDS", -1 if all_slow else 1e9)

    together = run(pipeline, real_engine(**setting), CROWD)

    assert bool(together.preempted) == ("blocks" in setting)
    assert (together.outputs, together.logprobs) == (alone.outputs, alone.logprobs)


@pytest.mark.parametrize("wrong_share", [None, 0.2, 1], ids=["lookup", "often right", "always wrong"])
@pytest.mark.parametrize("setting", [{"slots": 4}, {"blocks": 24, "depth": 2}], ids=str)
def test_a_grammar_and_a_budget_follow_drafts_and_forget_the_rejected(
    pipeline, real_engine, alone, setting, wrong_share
):
    outputs = {(b"", number): output for number, output in alone.outputs.items()}
    engine = real_engine(drafter=ScriptedDrafter(outputs, wrong_share) if wrong_share else Lookup(), **setting)

    drafted = run(pipeline, engine, CROWD)

    assert 0 < engine.totals.accepted_tokens < engine.totals.drafted_tokens
    assert (drafted.outputs, drafted.logprobs) == (alone.outputs, alone.logprobs)


@pytest.mark.parametrize("slow", [False, True])
def test_text_that_a_grammar_forces_is_drafted_unless_its_masks_are_slow(pipeline, real_engine, slow, monkeypatch):
    monkeypatch.setattr(matcher, "SLOW_MASK_SECONDS", -1 if slow else 1e9)
    forced = "the quick brown fox, jumping over lazy dogs: "
    fields = {"prompt": "a", "structured_output": {"regex": forced + "[0-9]"}, "stopping": {"max_tokens": 90}}
    engine = real_engine(drafter=ScriptedDrafter({(b"", 0): []}, 0))

    history = run(pipeline, engine, [fields])

    assert bytes(history.outputs[0][:-2]).decode() == forced
    assert engine.totals.accepted_tokens == engine.totals.drafted_tokens
    assert history.count == len(forced) + 2 if slow else history.count < len(forced) / 2


def test_a_dead_end_among_the_drafts_fails_the_request_as_it_does_without_them(tmp_path_factory, real_engine):
    regex = "some forced text, and then a byte that no token has: ~ and more"
    fields = {"prompt": "a", "structured_output": {"regex": regex}, "stopping": {"max_tokens": 90}}
    with pipelines(tmp_path_factory) as make:
        pipeline = make()
        pipeline.validate(**fields).vocabulary.vocabulary.tokens[ord("~")] = b""

        plain = run(pipeline, real_engine(), [fields], failing=[0])
        drafted = run(pipeline, real_engine(drafter=Lookup()), [fields], failing=[0])

    assert plain.mask_errors
    assert (drafted.outputs, drafted.mask_errors) == (plain.outputs, plain.mask_errors)


@pytest.mark.parametrize("form", [{"regex": "a{60000}"}, {"regex": "a{1000000}"}], ids=str)
def test_only_the_start_of_a_long_forced_text_is_worked_out(pipeline, real_engine, form):
    fields = {"prompt": "a", "structured_output": form, "stopping": {"max_tokens": 40}}
    engine = real_engine(drafter=Lookup())

    history = run(pipeline, engine, [fields, fields])

    assert [bytes(output) for output in history.outputs.values()] == [b"a" * 40] * 2
    assert engine.totals.accepted_tokens > 0


def test_a_random_model_keeps_to_each_form(pipeline, alone):
    numbers, _, word, call, thought = (pipeline.parse(alone.outputs[n], **CROWD[n]) for n in range(5))

    assert numbers.text.lstrip("[ \n\t")[:1].isdigit()
    assert set(word.text) <= set("abcdefghijklmnopqrstuvwxyzé")
    assert call.parsed_calls == [("now", {})]
    assert 9 <= call.reasoning_tokens <= 12  # A character that has begun is finished first.
    assert thought.reasoning_tokens == 5


@pytest.mark.parametrize("cut", [1, 7, 12])
def test_another_worker_goes_on_with_the_same_tokens(pipeline, real_engine, alone, cut):
    numbers = [number for number, output in alone.outputs.items() if len(output) > cut]
    resumed = [CROWD[number] | {"resume_token_ids": alone.outputs[number][:cut]} for number in numbers]

    outputs = run(pipeline, real_engine(depth=2), resumed).outputs

    assert [outputs[at] for at in range(len(numbers))] == [alone.outputs[number] for number in numbers]


@pytest.mark.parametrize(
    ("script", "budget", "start"),
    [
        ("<think>abcdef", 3, "<think>abc</think>"),
        ("<think>abcdef", 0, "<think></think>"),
        ("<think>a</think>\n\nbcdefghijklmnop", 9, "<think>a</think>\n\nbcdefghijklmnop"),
        ("No <think>abcdef", 1, "No <think>abcdef"),
    ],
)
def test_a_budget_ends_only_reasoning_that_is_open(pipeline, script, budget, start):
    fields = {"chat": chat(say(script)), "reasoning": {"max_tokens": budget}, "stopping": {"max_tokens": 60}}

    [output] = run(pipeline, fake_engine(masks=new_masks(), next_token=scripted)[0], [fields]).outputs.values()

    assert output == [*start.encode(), EOS]


def test_a_grammar_that_comes_back_does_not_bind_the_request_that_took_its_slot(pipeline, real_engine, alone):
    """A request is submitted again under its key when its matcher has to be rebuilt."""
    engine, history = real_engine(slots=2), History()
    with closing(engine.masks.threads):
        submit(pipeline, engine, 0, CROWD[0])
        engine.step()
        engine.scheduler.cancel(Key(b"", 0))
        engine.masks.remove(Key(b"", 0))
        submit(pipeline, engine, 1, CROWD[1])
        history.step(engine)
        submit(pipeline, engine, 0, CROWD[0])
        while not engine.idle:
            history.step(engine)

    assert history.outputs == {number: alone.outputs[number] for number in (0, 1)}


def test_the_forward_pass_is_launched_before_the_previous_tokens_are_awaited(pipeline):
    engine, runner = fake_engine(masks=new_masks(), depth=2)
    events = []
    for owner, name in [(runner, "launch_forward"), (runner, "launch_sampling"), (engine.scheduler, "commit")]:
        method = getattr(owner, name)
        setattr(owner, name, lambda *given, name=name, method=method: events.append(name) or method(*given))

    run(pipeline, engine, [{"structured_output": {"regex": "a{9}"}, "stopping": {"max_tokens": 3}}])

    assert events == [
        "launch_forward",
        "launch_sampling",
        *["launch_forward", "commit", "launch_sampling"] * 2,
        "commit",
    ]


def test_a_slow_grammar_delays_only_its_own_request(pipeline, monkeypatch):
    monkeypatch.setattr(matcher, "SLOW_MASK_SECONDS", -1)
    engine, history, gate = fake_engine(masks=new_masks(), depth=2)[0], History(), threading.Event()
    with closing(engine.masks.threads):
        submit(pipeline, engine, 0, {"structured_output": {"regex": "abc"}, "stopping": {"max_tokens": 9}})
        advance = matcher.Matcher.advance
        monkeypatch.setattr(matcher.Matcher, "advance", lambda *given: gate.wait(20) and advance(*given))
        engine.scheduler.submit(request(1, output=30))
        for _ in range(40):
            history.step(engine)
        lengths = {number: len(output) for number, output in history.outputs.items()}
        gate.set()
        while not engine.idle:
            history.step(engine)

    assert lengths == {0: 1, 1: 30}
    assert history.outputs[0] == [*b"abc", EOS]


def paused_after_a_step(pipeline, tenants, seconds):
    """Run an iteration in which each mask takes so long. Return whose requests the next one sends to threads."""
    engine, history = fake_engine(masks=new_masks(), max_num_seqs=len(tenants))[0], History()
    with closing(engine.masks.threads):
        for number, tenant in enumerate(tenants):
            own = pipeline.matcher(structured_output={"regex": "a*"})
            own.owner = SchedulingInfo(tenant)
            own.advance = lambda *_, own=own, took=seconds[number]: vars(own).update(took)
            engine.masks.add(request(number).key, own)
            engine.scheduler.submit(request(number, output=9))
        for _ in range(3):
            history.step(engine)
            if engine.scheduler.paused:
                break
    return [tenants[key.id] for key in sorted(engine.scheduler.paused)]


def test_masks_past_their_tenants_share_of_an_iteration_go_to_threads(pipeline):
    tenants = ["flood"] * 20 + ["quiet"]

    assert paused_after_a_step(pipeline, tenants, [{"mean_seconds": 0.004}] * 21) == ["flood"] * 8


def test_one_long_mask_sends_its_tenants_other_masks_to_threads(pipeline):
    seconds = [{"last_seconds": 1.0}, {}, {}]

    assert paused_after_a_step(pipeline, ["flood", "flood", "quiet"], seconds) == ["flood", "flood"]
