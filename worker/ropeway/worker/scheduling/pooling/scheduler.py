"""Packs the inputs of all requests into iterations, in fair order, and commits their vectors."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ropeway.fairness.queue import Account, FairQueue
from ropeway.worker.scheduling.outputs import Load, Outputs, Progress, Vectors
from ropeway.worker.scheduling.plan import Plan, Span, Start
from ropeway.worker.scheduling.pooling.inputs import Input, PoolingPlan, PoolingResult, inputs_of
from ropeway.worker.scheduling.pooling.spans import SpanMaker
from ropeway.worker.scheduling.sequence import Key, Request


@dataclass(eq=False, slots=True)
class _Job:
    """A request, from its arrival to its last vector."""

    key: Key
    account: Account[Key]
    unplanned: deque[Input]  # The first may have some of its chunks planned.
    queued_tokens: int
    vectors_left: int
    position: int = 0  # Where the next chunk of its first unplanned input begins.
    started: bool = False


class PoolingScheduler:
    """Gives each turn of the fair queue to one span, so a request of many inputs holds up no other tenant.

    Plans must be committed in the order in which they were made, but the next may be made before the last is committed.
    """

    can_plan_ahead = True
    tiers = None
    images = None

    def __init__(self, spans: SpanMaker, ageing_seconds: float = math.inf) -> None:
        self.limits = spans.limits
        self.holdings = spans.holdings
        self._spans = spans
        self._queue: FairQueue[Key] = FairQueue(ageing_seconds)
        self._jobs: dict[Key, _Job] = {}
        self._partway: dict[Key, _Job] = {}  # Those that have an input partly planned.
        self._waiting = 0
        self._queued_tokens = 0
        self._last_turn: tuple[Account[Key], int] | None = None  # Who had it, and for how many tokens.

    def __iter__(self) -> Iterator[Key]:
        return iter(list(self._jobs))

    def __len__(self) -> int:
        return len(self._jobs)

    def load(self) -> Load:
        return Load(len(self._jobs) - self._waiting, self._waiting, self._queued_tokens, self._spans.kv_usage)

    def ready_at(self) -> float:
        return -math.inf if self._jobs else math.inf

    def submit(self, request: Request) -> None:
        inputs = deque(inputs_of(request))
        account = self._queue.open(request.scheduling)
        self._jobs[request.key] = _Job(request.key, account, inputs, len(request.prompt), len(inputs))
        self._waiting += 1
        self._queued_tokens += len(request.prompt)
        # A tenant that starts to wait enters at the level from before the last turn. Otherwise it would tie with the
        # tenant that had that turn, which could then fill the next iteration too.
        last, tokens = self._last_turn or (account, 0)
        refund = tokens if last.waiting else 0
        last.charge(-refund)
        self._queue.push(account, request.key, request.scheduling.since)
        last.charge(refund)

    def cancel(self, key: Key) -> None:
        """Drop a request and free what it holds. An unknown key is ignored, since the request may just have ended."""
        job = self._jobs.pop(key, None)
        if job is None:
            return
        if self._partway.pop(key, None):
            self._spans.drop(job.unplanned[0])
        self._waiting -= not job.started
        self._queued_tokens -= job.queued_tokens
        self._queue.remove(job.account, key)
        self._queue.close(job.account)

    def plan(self, now: float) -> PoolingPlan:
        """Take turns until the budget is spent, or the input whose turn it is does not fit."""
        spans: list[tuple[Input, Span]] = []
        started = []
        room = self.limits.max_num_batched_tokens
        while room > 0 and len(spans) < self.limits.max_num_seqs and (turn := self._next_turn(now, room)):
            job, span = turn
            spans.append((job.unplanned[0], span))
            room -= len(span.token_ids)
            if not job.started:
                job.started = True
                self._waiting -= 1
                started.append(Start(job.key, span.start))
            self._advance(job, span)
        return self._spans.end_plan(spans, tuple(started))

    def commit(self, plan: PoolingPlan, result: PoolingResult) -> Progress:
        """Wait for a plan's vectors. A request fails if any of its own holds NaN or infinity."""
        values = result.vectors()
        ending = plan.ending
        rows_by_key: defaultdict[Key, list[int]] = defaultdict(list)
        for row, each in enumerate(ending):
            if each.request.key in self._jobs:
                rows_by_key[each.request.key].append(row)
        vectors = []
        failed = []
        ended = []
        for key, rows in rows_by_key.items():
            job = self._jobs[key]
            job.vectors_left -= len(rows)
            own = values[rows]
            is_usable = np.isfinite(own).all()
            if is_usable:
                vectors.append(Vectors(key, [ending[row].index for row in rows], own.tobytes()))
            else:
                failed.append(key)
            if not is_usable or not job.vectors_left:
                ended.append(key)
                self.cancel(key)
        return Progress(Outputs([], [], [], []), plan.started, (), tuple(failed), tuple(ended), vectors=tuple(vectors))

    def observe(self, plan: Plan, seconds: float) -> None:
        """No decision here depends on an iteration's time."""

    def _next_turn(self, now: float, room: int) -> tuple[_Job, Span] | None:
        """If the input that is due lacks a slot or blocks, those that hold them go on, and so free them."""
        due = self._queue.due(now)
        if due is None:
            return None
        for job in (self._jobs[due], *self._partway.values()):
            if span := self._spans.next_span(job.unplanned[0], job.account, room):
                return job, span
        return None

    def _advance(self, job: _Job, span: Span) -> None:
        """Charge the tenant for a span. Tokens that the prefix cache spared it are free."""
        end = len(job.unplanned[0].token_ids) if span.samples else span.start + len(span.token_ids)
        job.queued_tokens -= end - job.position
        self._queued_tokens -= end - job.position
        if span.samples:
            job.position = 0
            job.unplanned.popleft()
            self._partway.pop(job.key, None)
        else:
            job.position = end
            self._partway[job.key] = job
        self._queue.use_turn(job.account)
        if not job.unplanned:
            self._queue.remove(job.account, job.key)
        job.account.charge(len(span.token_ids))
        self._last_turn = job.account, len(span.token_ids)
