"""Continuous batching: which sequences run in each iteration, and how many of their tokens."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ropeway.worker.scheduling.block_pool import BlockPool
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


class Scheduler:
    """First come, first served. Plans must be committed in order, but the next may be made before that.

    The oldest sequence is never preempted and never left out of a plan, and any request fits the empty pool.
    So every request finishes.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._pool = BlockPool(limits.blocks)
        self._free_seats = list(reversed(range(limits.max_num_seqs)))
        self._waiting: OrderedDict[Key, Request] = OrderedDict()
        self._running: dict[Key, Sequence] = {}  # Oldest first.
        self._queued_tokens = 0
        self._new_blocks: list[tuple[int, int, int]] = []
        self._preempted: list[Key] = []

    def __contains__(self, key: Key) -> bool:
        return key in self._waiting or key in self._running

    def __iter__(self) -> Iterator[Key]:
        return iter([*self._running, *self._waiting])

    def __len__(self) -> int:
        return len(self._running) + len(self._waiting)

    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), self._queued_tokens, self._pool.taken / self._pool.size)

    def submit(self, request: Request) -> None:
        assert len(request.prompt) + request.max_tokens <= self.limits.blocks * self.limits.block_tokens
        self._waiting[request.key] = request
        self._queued_tokens += _prefill_tokens(request)

    def cancel(self, key: Key) -> None:
        if key in self._running:
            self._retire(self._running[key])
        elif key in self._waiting:
            self._queued_tokens -= _prefill_tokens(self._waiting.pop(key))

    def plan(self) -> Plan:
        """Give every decoding sequence its token, then spend the rest of the budget on prefill."""
        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        positions, block_tokens = [], self.limits.block_tokens
        for sequence in list(self._running.values()):
            position = sequence.computed
            if not sequence.live:
                break  # Preempted just now, as were all after it.
            if position < len(sequence.prefill):
                prefills.append(sequence)
            elif position < sequence.last and (position % block_tokens or self._grow(sequence)):
                decodes.append(sequence)
                positions.append(position)
                sequence.computed = position + 1

        admitted = self._admit()
        shares = _share(self.limits.max_num_batched_tokens - len(decodes), prefills + admitted)
        started = tuple(sequence.request.key for sequence in shares if sequence.computed == 0)
        chunks = tuple(self._chunk(sequence, tokens) for sequence, tokens in shares.items())
        new_blocks, self._new_blocks = self._new_blocks, []
        return Plan(
            seated=tuple((sequence.seat, sequence.request) for sequence in admitted),
            new_blocks=tuple(new_blocks),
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
            if token < 0 or len(output) == request.max_tokens or token in request.stop_token_ids:
                self._retire(sequence)
        preempted, self._preempted = self._preempted, []
        return Progress(tuple(tokens), plan.started, tuple(preempted), tuple(failed))

    def _admit(self) -> list[Sequence]:
        admitted = []
        while self._waiting and self._free_seats:
            request = next(iter(self._waiting.values()))
            blocks = self._blocks_for(_prefill_tokens(request))
            # Room for each running sequence to grow, or the newcomer would be preempted within a few iterations.
            if not self._pool.reserve(blocks, headroom=len(self._running)):
                break
            del self._waiting[request.key]
            self._running[request.key] = sequence = Sequence(request, self._free_seats.pop(), blocks)
            admitted.append(sequence)
        return admitted

    def _chunk(self, sequence: Sequence, tokens: int) -> Chunk:
        start = sequence.computed
        sequence.computed += tokens
        self._queued_tokens -= tokens
        while len(sequence.blocks) < self._blocks_for(sequence.computed):
            sequence.reserved -= 1
            self._take_block(sequence)
        return Chunk(sequence.seat, start, sequence.prefill[start : sequence.computed], not sequence.prefill_left)

    def _grow(self, sequence: Sequence) -> bool:
        """Find a decoding sequence its next block, preempting from the youngest up. False if its own turn came."""
        while not self._pool.reserve(1):
            self._preempt(next(reversed(self._running.values())))
            if not sequence.live:
                return False
        self._take_block(sequence)
        return True

    def _take_block(self, sequence: Sequence) -> None:
        block = self._pool.take()
        self._new_blocks.append((sequence.seat, len(sequence.blocks), block))
        sequence.blocks.append(block)

    def _preempt(self, sequence: Sequence) -> None:
        key = sequence.request.key
        self._retire(sequence)
        self.submit(replace(sequence.request, output=tuple(sequence.output)))
        self._waiting.move_to_end(key, last=False)
        self._preempted.append(key)

    def _retire(self, sequence: Sequence) -> None:
        sequence.live = False
        del self._running[sequence.request.key]
        self._queued_tokens -= max(0, sequence.prefill_left)
        self._pool.release(sequence.blocks, sequence.reserved)
        self._free_seats.append(sequence.seat)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.block_tokens)


def _prefill_tokens(request: Request) -> int:
    return len(request.prompt) + len(request.output)


def _share(budget: int, prefills: list[Sequence]) -> dict[Sequence, int]:
    """Half to the oldest, so that a long prompt ends; the rest to the nearest done, so that short ones pass it."""
    if not prefills:
        return {}
    oldest = prefills[0]
    shares = {oldest: min(oldest.prefill_left, -(-budget // 2))}
    budget -= shares[oldest]
    for sequence in sorted(prefills, key=lambda sequence: sequence.prefill_left):
        if not budget:
            break
        had = shares.get(sequence, 0)
        shares[sequence] = min(sequence.prefill_left, had + budget)
        budget -= shares[sequence] - had
    return shares
