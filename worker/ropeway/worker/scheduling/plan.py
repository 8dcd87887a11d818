"""What the scheduler tells the runner to do in one iteration. It is plain data, and shares no state with either."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ropeway.worker.scheduling.cost import Work
from ropeway.worker.scheduling.sequence import Key, Request


class Admission(NamedTuple):
    """A request takes over a slot, so the runner must load its sampling settings there."""

    slot: int
    request: Request


class NewBlock(NamedTuple):
    """One entry to write into a slot's block table. With several tables, `slot` counts the rows of those before."""

    slot: int
    table_index: int
    block: int


class StateCopy(NamedTuple):
    """A copy between two rows of recurrent state: a slot's and a snapshot's."""

    source: int
    target: int


class Start(NamedTuple):
    """A sequence runs its first chunk."""

    key: Key
    cached_tokens: int  # It did not have to compute these, because they were cached or swapped in.


class Draft(NamedTuple):
    """A decode row whose input is a guess of what the row before it samples. Both are of one sequence."""

    row: int
    token: int
    spare_slot: int  # It samples here, so that a rejected draft leaves nothing in the slot of its sequence.


class Accepted(NamedTuple):
    """A sequence goes on from the sampling state of its last accepted draft."""

    slot: int
    spare_slot: int


@dataclass(frozen=True, slots=True)
class Chunk:
    """The part of one sequence's prefill that runs in this iteration."""

    slot: int
    start: int  # The position of its first token.
    token_ids: tuple[int, ...]
    samples: bool  # Only the chunk that ends a prefill samples a token.


@dataclass(frozen=True, slots=True)
class ScoredSpan:
    """Adjacent prompt tokens of one sequence, whose log-probabilities this iteration computes."""

    sequence: int
    row: int  # The batch's row for the token before the first. Each decode has a row, and then each token of a chunk.
    start: int  # The position of the first.
    token_ids: tuple[int, ...]
    top_logprobs: int
    vocab_size: int


@dataclass(frozen=True, slots=True)
class Swap:
    """A copy of blocks between the device's pool and the host's."""

    to_host: bool
    blocks: tuple[int, ...]
    host_blocks: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """The work of one iteration.

    A decode's input is the token that its slot sampled last, which the runner reads on the device. So a plan can be
    made before the result of the previous one is known, unless that one has drafts.
    """

    admitted: tuple[Admission, ...] = ()
    new_blocks: tuple[NewBlock, ...] = ()
    swaps: tuple[Swap, ...] = ()  # The runner makes them in this order, before it computes anything.
    state_copies: tuple[StateCopy, ...] = ()  # So are these.
    decode_slots: tuple[int, ...] = ()
    decode_positions: tuple[int, ...] = ()
    chunks: tuple[Chunk, ...] = ()
    # The id of the sequence in each row of the result: first the decodes, then the chunks that sample.
    sampling: tuple[int, ...] = ()
    started: tuple[Start, ...] = ()
    scored: tuple[ScoredSpan, ...] = ()
    drafts: tuple[Draft, ...] = ()  # They are among the decodes. A plan that has any has no chunks.
    accepted: tuple[Accepted, ...] = ()  # From the previous plan. The runner applies them before `admitted`.

    @property
    def tokens(self) -> int:
        return len(self.decode_slots) + sum(len(chunk.token_ids) for chunk in self.chunks)

    @property
    def sampling_slots(self) -> tuple[int, ...]:
        """The slot in which each row of the result samples."""
        slots = [*self.decode_slots, *(chunk.slot for chunk in self.chunks if chunk.samples)]
        for draft in self.drafts:
            slots[draft.row] = draft.spare_slot
        return tuple(slots)

    @cached_property
    def work(self) -> Work:
        """The work apart from the drafts."""
        chunks = ((chunk.start, len(chunk.token_ids)) for chunk in self.chunks)
        decodes = len(self.decode_slots) - len(self.drafts)
        return Work.of(decodes, sum(self.decode_positions) - self.draft_context, chunks)

    @property
    def draft_context(self) -> int:
        """The number of keys that the drafts attend to."""
        return sum(self.decode_positions[draft.row] for draft in self.drafts)
