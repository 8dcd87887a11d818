"""An engine on a model that does no arithmetic, but does use its paged cache."""

import itertools
import zlib
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.outputs import Logprobs, SpanLogprobs
from ropeway.worker.scheduling.plan import LAST_TOKEN
from ropeway.worker.scheduling.sequence import Key, Request, Sampling
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.engine_setup import build_engine

VOCAB = 200


def hashed(context, request):
    return zlib.crc32(repr(context).encode()) % VOCAB


def within_mask(token, mask, context):
    """Return the token if the mask allows it. Otherwise the context picks an allowed one, or -1 if there is none."""
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    if token < 0 or bits[token : token + 1].any():
        return token
    allowed = np.flatnonzero(bits)
    return int(allowed[zlib.crc32(repr(context).encode()) % len(allowed)]) if len(allowed) else -1


def logprob_of(tokens):
    """Return the log-probability of the last token, whether it is sampled or scored. float32 holds it exactly."""
    return -1 - zlib.crc32(repr(list(tokens)).encode()) % 1024 / 1024


def undisturbed(request, next_token=hashed):
    """Return the output that a request must get, however it is scheduled."""
    output = list(request.output)
    while len(output) < request.max_tokens and not request.stop_token_ids.intersection(output[-1:]):
        output.append(next_token([*request.prompt, *output], request))
    return output


@dataclass
class FakeResult:
    sampled: list
    sampled_logprobs: list  # None for a row that did not ask for one.
    scored: list  # A SpanLogprobs for each span.

    def tokens(self):
        return self.sampled

    def logprobs(self, row, top):
        return Logprobs(self.sampled_logprobs[row], list(range(top)), [-2.0] * top)

    def scores(self, span):
        return self.scored[span]


class FakeRunner:
    """Each token is a function of the context as read back through the block table, so a wrong block changes it."""

    def __init__(self, limits, next_token=hashed):
        self.limits = limits
        self.next_token = next_token
        self.plans = []
        self.requests = {}  # By slot, as are the next two.
        self._tables = {}
        self._last = {}
        self._cache = {}  # The token at each block and offset.
        self._host = {}
        self._unsampled = None  # The slot and length of each sequence that the last forward pass left to be sampled.
        self._scored = []
        self._sampled = []  # By row of the last result.

    def launch(self, plan):
        self.launch_forward(plan)
        return self.launch_sampling({})

    def launch_forward(self, plan):
        assert self._unsampled is None, "the last forward pass has not been sampled"
        self.plans.append(plan)
        for slot, start, rows, branch in plan.accepted:
            self._last[slot] = self._sampled[rows[-1]]
            if branch is not None:
                self._copy_block(self.limits.branch_slots[branch], slot, start)
        for swap in plan.copies:
            assert all(0 <= block < self.limits.swap_blocks for block in swap.host_blocks)
            pairs = zip(swap.blocks, swap.host_blocks, strict=True)
            for (block, host_block), offset in itertools.product(pairs, range(self.limits.block_tokens)):
                if swap.to_host:
                    self._host[host_block, offset] = self._cache.get((block, offset))
                else:
                    self._cache[block, offset] = self._host[host_block, offset]
        for slot, request in plan.admitted:
            self.requests[slot] = request
            self._tables[slot] = {}
        for _, slot, index, block in plan.new_blocks:
            assert 0 <= block < self.limits.blocks
            self._tables[slot][index] = block
        runs = [
            (slot, start, [self._last[slot] if each == LAST_TOKEN else each for each in token_ids], samples)
            for slot, start, token_ids, samples, _ in plan.spans()
        ]
        assert len(set(plan.slots)) == len(runs) <= self.limits.max_num_seqs
        assert not plan.drafts or sum(plan.samples) <= self.limits.max_draft_rows
        assert 0 < plan.tokens <= self.limits.max_num_batched_tokens
        self._unsampled = []
        runs = self._with_branches_apart(runs, plan)
        for slot, start, tokens, samples in runs:
            assert tokens
            for position, token in enumerate(tokens, start):
                self._cache[self._cache_offset(slot, position)] = token
            self._unsampled += [(slot, start + len(tokens) - back) for back in reversed(range(samples))]
        self._scored = [self._score(span, runs) for span in plan.scored]

    def launch_sampling(self, masks):
        rows, self._unsampled = self._unsampled, None
        tokens, logprobs = [], []
        for row, (slot, length) in enumerate(rows):
            token = self._sample(slot, length)
            if row in masks:
                token = within_mask(token, masks[row], self._context(slot, length))
            if not row or rows[row - 1][0] != slot:  # A draft's token stays out of the slot until it is accepted.
                self._last[slot] = token
            wanted = self.requests[slot].sampling.top_logprobs is not None
            tokens.append(token)
            logprobs.append(logprob_of([*self._context(slot, length), token]) if wanted else None)
        self._sampled = tokens
        return FakeResult(tokens, logprobs, self._scored)

    def _with_branches_apart(self, runs, plan):
        """Give each branch a run and a block table of its own, with a copy of the one block that it may write to."""
        runs = list(runs)
        for number, (slot, start, rows) in enumerate(plan.branches):
            own, at = self.limits.branch_slots[number], plan.slots.index(slot) + number
            tokens, cut = runs[at][2], len(runs[at][2]) - len(rows)
            runs[at : at + 1] = (slot, start, tokens[:cut], cut), (own, start, tokens[cut:], len(rows))
            index = start // self.limits.block_tokens
            assert (start + len(rows) - 1) // self.limits.block_tokens == index
            self.requests[own] = self.requests[slot]
            self._tables[own] = self._tables[slot] | {index: self.limits.blocks + number}
            self._copy_block(slot, own, start)
        return runs

    def _copy_block(self, source_slot, target_slot, position):
        source, target = (self._cache_offset(slot, position)[0] for slot in (source_slot, target_slot))
        for offset in range(self.limits.block_tokens):
            self._cache[target, offset] = self._cache.get((source, offset))

    def _sample(self, slot, length):
        """Some tests replace it, to skip reading the whole context."""
        return self.next_token(self._context(slot, length), self.requests[slot])

    def _cache_offset(self, slot, position):
        index, offset = divmod(position, self.limits.block_tokens)
        return self._tables[slot][index], offset

    def _context(self, slot, length):
        return [self._cache[self._cache_offset(slot, position)] for position in range(length)]

    def _score(self, span, runs):
        rows = [(slot, start + offset) for slot, start, tokens, _ in runs for offset in range(len(tokens))]
        logprobs = [
            logprob_of([*self._context(slot, position + 1), token])
            for (slot, position), token in zip(rows[span.row :], span.token_ids, strict=False)
        ]
        top_ids = list(range(span.top_logprobs)) * len(logprobs)
        return SpanLogprobs(logprobs, top_ids, [-2.0] * len(top_ids))


def fake_engine(
    max_num_seqs=8,
    max_num_batched_tokens=64,
    blocks=1000,
    block_tokens=4,
    depth=1,
    next_token=hashed,
    ageing=float("inf"),
    swap_blocks=0,
    headroom=4,
    clock=None,
    drafter=None,
    masks=None,
    **policies,
):
    """Return an engine and its runner. The default clock advances by 1 at each reading, about twice an iteration."""
    draft_rows = min(64, max_num_batched_tokens) if drafter else 0
    limits = Limits(max_num_seqs, max_num_batched_tokens, blocks, block_tokens, swap_blocks, headroom, draft_rows)
    runner = FakeRunner(limits, next_token)
    return engine_of(limits, runner, drafter, depth, clock, masks, ageing, **policies), runner


def engine_of(
    limits,
    runner,
    drafter=None,
    depth=1,
    clock=None,
    masks=None,
    ageing=float("inf"),
    policy=None,
    finished=None,
    **flags,
):
    """Build an engine as the server does. A `policy` takes the place of the one that the flags would choose."""
    settings = WorkerSettings(priority_ageing=ageing, **flags)
    return build_engine(
        limits, settings, runner, clock or itertools.count().__next__, depth, drafter, masks, policy, finished
    )


def with_free_drafts(engine):
    """Let every iteration take as long as any other, overlapped or not, so that drafts are always worth their rows."""
    engine.commit = partial(engine.commit, elapsed=1.0)
    return engine


def count_branches(engine):
    """Return a counter of the branches that the engine goes on to send, and of those that win."""
    counts, plan = Counter(), engine.scheduler.plan

    def counted(now):
        made = plan(now)
        counts.update(sent=len(made.branches), won=sum(each.branch is not None for each in made.accepted))
        return made

    engine.scheduler.plan = counted
    return counts


def request(number, prompt=1, output=1, **more):
    tokens = tuple((number * 31 + position) % VOCAB for position in range(prompt))
    return Request(Key(b"", number), tokens, output, Sampling(VOCAB), **more)


@dataclass
class History:
    """Records, by request number, its tokens, their log-probabilities and the iteration of each."""

    outputs: dict = field(default_factory=dict)
    logprobs: dict = field(default_factory=dict)
    scores: dict = field(default_factory=dict)  # For each, a Logprobs by position in its prompt.
    iterations: dict = field(default_factory=dict)
    preempted: list = field(default_factory=list)
    cached: dict = field(default_factory=dict)  # The cached tokens at each one's first start.
    failed: list = field(default_factory=list)
    mask_errors: dict = field(default_factory=dict)
    resumed_from: dict = field(default_factory=dict)  # The output that each already had when it was submitted.
    count: int = 0

    def step(self, engine):
        if (report := engine.step()) is None:
            return
        self.count += 1
        for scores in report.progress.scores:
            self._add_scores(scores)
        new = report.progress.outputs
        for (_, number), index, token, logprobs in zip(new.keys, new.indexes, new.token_ids, new.logprobs, strict=True):
            output = self.outputs.setdefault(number, list(self.resumed_from.get(number, ())))
            assert index == len(output)
            output.append(token)
            self.iterations.setdefault(number, []).append(self.count)
            self.logprobs.setdefault(number, []).append(logprobs)
        for (_, number), tokens in report.progress.started:
            self.cached.setdefault(number, tokens)
        self.preempted += [number for _, number in report.progress.preempted]
        self.failed += [number for _, number in report.progress.failed]
        self.mask_errors |= report.mask_errors or {}

    def _add_scores(self, scores):
        (_, number), values = scores.key, scores.values
        known = self.scores.setdefault(number, {})
        assert not known or scores.start == max(known) + 1
        assert not self.iterations.get(number), "scores come before or with the first token"
        top = len(values.top_ids) // len(values.logprobs)
        for at, logprob in enumerate(values.logprobs):
            part = slice(at * top, (at + 1) * top)
            known[scores.start + at] = Logprobs(logprob, values.top_ids[part], values.top_logprobs[part])


def run_to_end(engine, requests=(), history=None, max_steps=20_000):
    history = history or History()
    for each in requests:
        _, number = each.key
        history.resumed_from[number] = each.output
        engine.scheduler.submit(each)
    for _ in range(max_steps):
        if engine.idle:
            return history
        history.step(engine)
    raise AssertionError("the engine is making no progress")
