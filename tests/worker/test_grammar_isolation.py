"""One request's grammar cannot fail, delay or outlive another's, through a worker's real loop and socket."""

import itertools
import json
import sys
import threading
import time
from collections import defaultdict

import pytest
from agents import pipelines
from checkpoints import EOS
from heap import needs_glibc
from llguidance import LLParserLimits
from peers import Peer
from servers import eventually

from ropeway.protos import link_pb2
from ropeway.telemetry.heap import bytes_in_use
from ropeway.worker import host
from ropeway.worker.grammars import compiler, memory_limit
from ropeway.worker.speculation.proposal import Guess

WORDS = {"json_schema": json.dumps({"type": "string", "maxLength": 30_000, "pattern": r"^[\w ]+$"})}
LONG_ANSWER = list(b'"' + b"some words " * 300)
AMBIGUOUS = {"grammar": "start: s\ns: s s | /[a-z ]/"}  # Each character takes longer than the one before.
BOOLEAN = {"json_schema": '{"type": "boolean"}'}


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        yield make()


class Router(Peer):
    """Sends what a router would, and sorts what comes back by request."""

    def __init__(self, address, pipeline):
        super().__init__(address)
        self.outputs = defaultdict(list)
        self.failures = {}
        self.failure_kinds = []
        self._pipeline = pipeline
        self._ids = itertools.count(1)
        self.socket.send(pipeline.validate(structured_output=BOOLEAN).vocabulary.SerializeToString())

    def submit(self, form, tenant, resumed=(), tokens=3, prompt="a", **fields):
        submit = self._pipeline.validate(prompt=prompt, structured_output=form, **fields).submit
        submit.id = next(self._ids)
        submit.tenant = tenant
        submit.weight = 1
        submit.output.extend(resumed)
        submit.max_tokens = len(resumed) + tokens
        self.send(submit=submit)
        return submit.id

    def result(self, number, tokens=3):
        """Wait for so many tokens of a request, or for its end. Return them, or the reason for its failure."""
        output = self.outputs[number]
        while len(output) < tokens and EOS not in output and number not in self.failures:
            iteration = self.receive().iteration
            for each, token in zip(iteration.ids, iteration.tokens, strict=True):
                self.outputs[each].append(token)
            self.failures |= {failure.id: failure.message for failure in iteration.failures}
            self.failure_kinds += [failure.kind for failure in iteration.failures]
        return self.failures.get(number, output)


@pytest.fixture
def connect(fake_worker, pipeline, stack):
    def connect(**options):
        worker = fake_worker(max_num_batched_tokens=4096, **options)
        router = Router(worker.address, pipeline)
        router.worker = worker
        stack.enter_context(router.socket)
        return router

    return connect


@pytest.fixture
def little_fuel(monkeypatch):
    """The lexer's budget covers any one mask, but not a long answer with none."""
    limits = LLParserLimits(initial_lexer_fuel=30_000, step_lexer_fuel=30_000, verbose_errors=False)
    monkeypatch.setattr(compiler, "_LIMITS", limits)


def is_idle():
    began = time.process_time()
    time.sleep(0.2)
    return time.process_time() - began < 0.02


@pytest.mark.usefixtures("little_fuel")
def test_a_long_answer_can_be_replayed(connect):
    router = connect()

    assert router.result(router.submit(WORDS, "a", LONG_ANSWER)) == list(b"aaa")


@pytest.mark.usefixtures("little_fuel")
def test_a_replay_that_fails_leaves_others_with_the_same_schema_alone(connect):
    router = connect()

    failure = router.result(router.submit(WORDS, "a", [*LONG_ANSWER, ord("!")]))

    assert "resume_token_ids" in failure
    assert router.result(router.submit(WORDS, "b", b'"')) == list(b"aaa")


def test_replays_stop_when_their_callers_leave(connect):
    router = connect()
    for _ in range(20):
        number = router.submit(AMBIGUOUS, "flood", b"a" * 4000)
        time.sleep(0.02)
        router.send(cancel=number)

    eventually(is_idle, seconds=10)


def test_a_tenant_with_endless_replays_does_not_hold_every_thread(connect):
    router = connect()
    flood = [router.submit(AMBIGUOUS, "flood", b"a" * 4000) for _ in range(40)]

    assert bytes(router.result(router.submit(BOOLEAN, "quiet"))) in (b"tru", b"fal")
    assert not any(router.outputs[number] or number in router.failures for number in flood)


def test_a_tenants_own_short_request_takes_turns_with_its_endless_replays(connect):
    router = connect()
    for _ in range(20):
        router.submit(AMBIGUOUS, "a", b"a" * 4000)

    assert bytes(router.result(router.submit(BOOLEAN, "a"))) in (b"tru", b"fal")


def test_a_replay_lets_other_threads_run_in_the_middle_of_a_token(pipeline, stack):
    matcher = pipeline.matcher(structured_output=AMBIGUOUS, resume_token_ids=b"a" * 250)
    stack.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(100)  # Another thread then runs only if this one gives up the GIL.
    go, ran = threading.Event(), []
    threading.Thread(target=lambda: ran.append(go.wait())).start()

    go.set()
    for _ in range(10):
        matcher.take(ord("a"), on_thread=True)

    assert ran


def choices(number):
    return {"choice": {"options": [f"{number} {option} " + "text " * 8 for option in range(2000)]}}


@needs_glibc
def test_a_grammar_takes_no_memory_once_its_request_has_ended(connect):
    router = connect()
    router.result(router.submit(choices(0), "a"))
    before = bytes_in_use()

    for number in range(1, 9):
        router.result(router.submit(choices(number), "a"))

    eventually(lambda: bytes_in_use() - before < 2 << 20, seconds=3)


def test_a_tenant_at_its_limit_of_grammars_waits_for_its_own_to_end(connect, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_TENANT_BYTES", 300_000)
    router = connect()
    router.worker.delay = 0.002
    large = {"regex": "a*|" + "b" * 100_000}
    first, second, third = (router.submit(large, "flood", tokens=30_000) for _ in range(3))

    assert len(router.result(router.submit(large, "quiet", tokens=100), 100)) == 100
    assert router.result(first)
    assert router.result(second)
    assert not router.outputs[third]
    router.send(cancel=first)
    assert router.result(third)[:3] == list(b"aaa")


class AlwaysGuesses:
    def __init__(self, text):
        self._text = text

    def propose(self, proposals, budget, plan_step):
        for proposal in proposals:
            for token in self._text:
                if not proposal.add(Guess(token, prior=1 - 1e-6)):
                    break

    def forget(self, sequence):
        pass


def test_wrong_drafts_that_use_up_the_lexer_do_not_fail_their_request(connect, monkeypatch):
    monkeypatch.setattr(compiler, "_LIMITS", LLParserLimits(max_lexer_states=200, verbose_errors=False))
    router = connect(drafter=AlwaysGuesses(b"b" * 8))
    form = {"regex": "[ab]{0,99}c|a*b{1,9}d"}  # A token adds two states to the lexer, and its drafts eight.

    assert router.result(router.submit(form, "a", tokens=40), 40) == list(b"a" * 40)
    assert router.worker.engine.totals.iterations > 40  # One was lost to the failure.


def growing(count):
    """Each token of this grammar makes the lexer search so many remainders, and keep them."""
    return {"grammar": f"start: T\nT: /(b*(ab*){{{count}}})*b*(ab*){{0,{count - 2}}}/ & /[ab]{{20000}}/"}


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 32 << 20)
    monkeypatch.setattr(memory_limit, "MIN_ALLOWANCE", 0)
    monkeypatch.setattr(memory_limit, "MIN_SECONDS", 0.1)


@needs_glibc
@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("count", [9973, 499], ids=["in long steps", "in short steps"])
def test_a_request_whose_lexer_keeps_growing_is_ended_alone_and_freed(connect, count):
    router = connect()
    router.worker.delay = 0.001
    others = [router.submit({"regex": "a*b"}, tenant, tokens=30_000) for tenant in ("flood", "quiet")]
    router.result(others[-1])
    before = bytes_in_use()
    tokens = 1_500_000 // count

    culprit = router.submit(growing(count), "flood", tokens=tokens)

    assert "too much of the worker's memory" in router.result(culprit, tokens)
    assert router.failure_kinds == [link_pb2.Failure.INVALID]  # A router sends such a request nowhere else.
    eventually(lambda: bytes_in_use() - before < 6 << 20, seconds=3)
    for other in others:
        assert set(router.result(other, len(router.outputs[other]) + 300)) == {ord("a")}
