"""Continuous batching: which sequences run in each iteration, and how many of their tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ropeway.fairness.queue import Account, FairQueue
from ropeway.worker.scheduling.block_pool import BlockPool
from ropeway.worker.scheduling.budget import share_budget
from ropeway.worker.scheduling.plan import Chunk, Load, Plan, Progress
from ropeway.worker.scheduling.sequence import Key, Request, Sequence


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    max_num_batched_tokens: int
    blocks: int
    block_tokens: int

    def __post_init__(self) -> None:
        assert self.max_num_seqs <= self.max_num_batched_tokens, "every decode needs a token of the budget"


class _Waiting(NamedTuple):
    request: Request
    account: Account[Key]
    owes: int  # Its prefill, unless it is back from a preemption.


class Scheduler:
    """Admits from a fair queue. Plans must be committed in order, but the next may be made before that.

    Any request fits the empty pool, and a preemption always lets another sequence advance. So every request finishes.
    """

    def __init__(self, limits: Limits, ageing_seconds: float = math.inf) -> None:
        self.limits = limits
        self._pool = BlockPool(limits.blocks)
        self._free_seats = list(reversed(range(limits.max_num_seqs)))
        self._queue: FairQueue[Key] = FairQueue(ageing_seconds)
        self._waiting: dict[Key, _Waiting] = {}
        self._running: dict[Key, Sequence] = {}  # Oldest first.
        self._queued_tokens = 0
        self._new_blocks: dict[tuple[int, int], int] = {}  # By seat and index: a seat may change hands within a plan.
        self._preempted: list[Key] = []
        self.evictions = 0  # Preemptions for want of memory, not for priority.

    def __iter__(self) -> Iterator[Key]:
        return iter([*self._running, *self._waiting])

    def __len__(self) -> int:
        return len(self._running) + len(self._waiting)

    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), self._queued_tokens, self._pool.taken / self._pool.size)

    def submit(self, request: Request, preempted: bool = False) -> None:
        assert len(request.prompt) + request.max_tokens <= self.limits.blocks * self.limits.block_tokens
        account = self._queue.open(request.claim)
        self._waiting[request.key] = _Waiting(request, account, owes=0 if preempted else _prefill_tokens(request))
        self._queue.push(account, request.key, request.claim.since, front=preempted)
        self._queued_tokens += _prefill_tokens(request)

    def cancel(self, key: Key) -> None:
        if key in self._running:
            self._retire(self._running[key])
        elif waiting := self._waiting.pop(key, None):
            self._queue.remove(waiting.account, key)
            self._queue.close(waiting.account)
            self._queued_tokens -= _prefill_tokens(waiting.request)

    def plan(self, now: float) -> Plan:
        """Give every decoding sequence its token, then spend the rest of the budget on prefill."""
        block_tokens = self.limits.block_tokens
        for sequence in [each for each in self._running.values() if not each.computed % block_tokens]:
            if sequence.live and len(sequence.prefill) <= sequence.computed < sequence.last:
                self._grow(sequence)
        admitted = self._admit(now)

        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        positions = []
        for sequence in self._running.values():
            position = sequence.computed
            if position < len(sequence.prefill):
                prefills.append(sequence)
            elif position < sequence.last:
                decodes.append(sequence)
                positions.append(position)
                sequence.computed = position + 1
        shares = share_budget(self.limits.max_num_batched_tokens - len(decodes), prefills)
        started = tuple(sequence.request.key for sequence in shares if sequence.computed == 0)
        chunks = tuple(self._chunk(sequence, tokens) for sequence, tokens in shares.items())
        new_blocks, self._new_blocks = self._new_blocks, {}
        return Plan(
            seated=tuple((sequence.seat, sequence.request) for sequence in admitted),
            new_blocks=tuple((*cell, block) for cell, block in new_blocks.items()),
            decode_seats=tuple([sequence.seat for sequence in decodes]),
            decode_positions=tuple(positions),
            chunks=chunks,
            sampling=(*decodes, *(sequence for sequence in shares if not sequence.prefill_left)),
            started=started,
        )

    def commit(self, plan: Plan, sampled: list[int]) -> Progress:
        """Record a plan's tokens, and retire what they finish. A negative token fails its request."""
        tokens, failed = [], []
        for row, (sequence, token) in enumerate(zip(plan.sampling, sampled, strict=True)):
            if not sequence.live:
                continue  # Finished, cancelled or preempted since this plan was made.
            request, output = sequence.request, sequence.output
            if token < 0:
                failed.append(request.key)
            else:
                tokens.append((request, len(output), token, row))
                output.append(token)
                sequence.account.charge(1)
            if token < 0 or len(output) == request.max_tokens or token in request.stop_token_ids:
                self._retire(sequence)
        preempted, self._preempted = self._preempted, []
        return Progress(tuple(tokens), plan.started, tuple(preempted), tuple(failed))

    def _admit(self, now: float) -> list[Sequence]:
        admitted = []
        while (key := self._queue.due(now)) and (top := self._queue.top()):
            if not self._fits(key, without=[]):
                if (victims := self._victims_for(top)) is None:
                    break
                key = top
                for victim in victims:
                    self._preempt(victim)
            request, account, owes = self._waiting.pop(key)
            self._queue.take(account, key)
            account.charge(owes)
            blocks = self._blocks_for(_prefill_tokens(request))
            self._pool.reserve(blocks)
            self._running[key] = Sequence(request, account, self._free_seats.pop(), blocks, protected=key != top)
            admitted.append(self._running[key])
        return admitted

    def _fits(self, key: Key, without: list[Sequence]) -> bool:
        """With a block to spare for each running sequence, or the newcomer would soon be preempted."""
        blocks = self._pool.available + sum(len(sequence.blocks) + sequence.reserved for sequence in without)
        needed = self._blocks_for(_prefill_tokens(self._waiting[key].request)) + len(self._running) - len(without)
        return bool(self._free_seats or without) and needed <= blocks

    def _victims_for(self, key: Key) -> list[Sequence] | None:
        """The fewest of a lower class that must go to make room. None if it outranks nobody, or that would not do."""
        priority = self._waiting[key].account.priority
        lower = [each for each in reversed(self._running.values()) if each.account.priority < priority]
        victims = sorted((each for each in lower if not each.protected), key=_claim_to_stay)
        counts = range(len(victims) + 1) if lower else ()
        return next((victims[:count] for count in counts if self._fits(key, victims[:count])), None)

    def _chunk(self, sequence: Sequence, tokens: int) -> Chunk:
        start = sequence.computed
        sequence.computed += tokens
        self._queued_tokens -= tokens
        while len(sequence.blocks) < self._blocks_for(sequence.computed):
            sequence.reserved -= 1
            self._take_block(sequence)
        return Chunk(sequence.seat, start, sequence.prefill[start : sequence.computed], not sequence.prefill_left)

    def _grow(self, sequence: Sequence) -> None:
        """Find a decoding sequence its next block. It may itself be the one that has to go."""
        while sequence.live and not self._pool.reserve(1):
            self._preempt(min(reversed(self._running.values()), key=_claim_to_stay))
            self.evictions += 1
        if sequence.live:
            self._take_block(sequence)

    def _take_block(self, sequence: Sequence) -> None:
        block = self._pool.take()
        self._new_blocks[sequence.seat, len(sequence.blocks)] = block
        sequence.blocks.append(block)

    def _preempt(self, sequence: Sequence) -> None:
        self.submit(replace(sequence.request, output=tuple(sequence.output)), preempted=True)
        self._retire(sequence)
        self._preempted.append(sequence.request.key)

    def _retire(self, sequence: Sequence) -> None:
        sequence.live = False
        del self._running[sequence.request.key]
        self._queue.close(sequence.account)
        self._queued_tokens -= max(0, sequence.prefill_left)
        self._pool.release(sequence.blocks, sequence.reserved)
        self._free_seats.append(sequence.seat)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.block_tokens)


def _prefill_tokens(request: Request) -> int:
    return len(request.prompt) + len(request.output)


def _claim_to_stay(sequence: Sequence) -> tuple[bool, int, float]:
    """The lowest class goes first, and within it the tenant served most. Callers list the youngest first."""
    return sequence.protected, sequence.account.priority, -sequence.account.served
