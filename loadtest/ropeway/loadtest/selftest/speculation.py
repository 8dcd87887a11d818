"""Checks that drafts change no answer, and measures what they cost on text that cannot be guessed."""

import random
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ropeway.loadtest.selftest import model_checks, rig
from ropeway.loadtest.selftest.findings import Bench, Check, Figure
from ropeway.loadtest.selftest.kernel_checks import STYLES
from ropeway.worker.engine import Engine
from ropeway.worker.scheduling.drafts import PlanStep
from ropeway.worker.scheduling.sequence import Key, Request, Sequence
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.speculation.acceptance import Guess
from ropeway.worker.speculation.budget import DraftBudget
from ropeway.worker.speculation.proposal import Proposal
from ropeway.worker.startup.engine_setup import build_engine

_LENGTHS = [(1 + 7 * number, 90 - 9 * number) for number in range(5)]
_CLIENTS = (1, 4, 16, 64)
_SURE = 1 - 1e-6


class ScriptedDrafter:
    """Guesses each request's known output, but gets a share of the tokens wrong. It claims to be sure of them all.

    In `doubt_share` of its proposals it has two branches, and doubts the first guess. Either branch may be wrong.
    """

    def __init__(self, outputs: Mapping[Key, list[int]], wrong_share: float, doubt_share: float = 0.0) -> None:
        self._outputs = outputs
        self._wrong_share = wrong_share
        self._doubt_share = doubt_share
        self._random = random.Random(0)

    def propose(self, proposals: list[Proposal], budget: DraftBudget, plan_step: PlanStep) -> None:
        for proposal in proposals:
            guesses = self._guesses(proposal.sequence)
            if self._doubt_share and self._random.random() < self._doubt_share:
                other = [Guess(int(guesses[0].token == 0), _SURE), *guesses[1:2]]
                guesses, proposal.runner_up = self._random.sample([guesses[:4], other], 2)
                guesses[0] = guesses[0]._replace(prior=0.3)
            for guess in guesses:
                if not proposal.add(guess):
                    break

    def preview(self, proposals: list[Proposal], budget: DraftBudget) -> bool:
        return True

    def forget(self, sequence: Sequence) -> None:
        pass

    def _guesses(self, sequence: Sequence) -> list[Guess]:
        guesses = []
        for token in self._outputs[sequence.request.key][len(sequence.output) :][:8]:
            wrong = self._random.random() < self._wrong_share
            guesses.append(Guess((token + wrong) % sequence.request.sampling.vocab_size, _SURE))
        return guesses


def check_speculation(bench: Bench) -> Iterator[Check]:
    """Without --exact, a draft's row may differ in its last bits, so there the answers are held to the reference."""
    config = bench.scale.small_model
    plain = rig.requests_of(config, _LENGTHS, *({**style, "top_logprobs": 10} for style in STYLES))
    requests = [replace(request, speculate=True) for request in plain]
    for mode in ("exact",) if bench.device == "cpu" else ("fast", "exact"):
        engine = rig.engine_of(bench, config, exact=mode == "exact", speculation="lookup", **model_checks.SQUEEZED)
        compiles, waits = model_checks.count_compiles(bench), model_checks.count_waits(bench, engine)
        expected = model_checks.run_to_end(engine, plain).answers
        outputs = {key: [token for token, _ in answer] for key, answer in expected.items()}
        drafter = ScriptedDrafter(outputs, wrong_share=0.2, doubt_share=0.5)
        engine = build_engine(
            engine.scheduler.limits, WorkerSettings(), rig.runner_of(engine), depth=engine.depth, drafter=drafter
        )
        answers = model_checks.run_to_end(engine, requests).answers

        totals = engine.totals
        yield Check(
            f"drafts were accepted and rejected, {mode}", not 0 < totals.accepted_tokens < totals.drafted_tokens
        )
        yield Check(f"kernels compiled after ready, with drafts, {mode}", compiles())
        if bench.device != "cpu":
            yield Check(f"launches that waited for the GPU, with drafts, {mode}", len(waits))
        if mode == "exact":
            yield Check("drafts change no exact answer", sum(answers[key] != expected[key] for key in expected))
        else:
            error = model_checks.largest_error(bench, config, requests, answers)
            yield Check("whole model with drafts, fast", error, model_checks.TOLERANCE["cuda"])


def time_speculation(bench: Bench) -> Iterator[Figure]:
    """Random weights at temperature 1 write noise, which is the worst case. One worker runs it both ways, in turns."""
    config, iterations = bench.scale.large_model, bench.scale.iterations
    # Without a prefix cache no answer is kept, so a request that is repeated cannot be guessed from its first run.
    engine = rig.engine_of(bench, config, max_num_seqs=max(_CLIENTS), speculation="lookup", prefix_cache=False)
    shares = {}
    for clients in _CLIENTS:
        plain = rig.requests_of(config, [(bench.scale.mean_length, iterations)] * clients, {"temperature": 1.0})
        requests = [replace(request, speculate=True) for request in plain]
        ratios = [_decode_seconds(engine, plain) / _decode_seconds(engine, requests) for _ in range(3)]
        shares[f"{clients}_clients"] = statistics.median(ratios)
    yield Figure("speed with lookup on noise, large model", min(shares.values()), "of that without, at worst", shares)


def _decode_seconds(engine: Engine, requests: list[Request]) -> float:
    for request in requests:
        engine.scheduler.submit(request)
    while engine.scheduler.load().queued_tokens:
        engine.step()
    began = time.perf_counter()
    while not engine.idle:
        engine.step()
    return time.perf_counter() - began
