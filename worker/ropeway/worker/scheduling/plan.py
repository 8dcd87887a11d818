"""A plan tells the runner what to do in one iteration. It is plain data, and shares no state with the scheduler."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ropeway.worker.scheduling.cost import Work
from ropeway.worker.scheduling.sequence import Key, Request
from ropeway.worker.scheduling.transfers import Transfer

LAST_TOKEN = -1  # Stands in a span for the token that its slot sampled last, which the runner reads on the device.
MAX_DRAFTS = 31  # The most in one span. With the span's first token, they fill most kernels' tiles exactly.


class Span(NamedTuple):
    """The adjacent tokens of one sequence that run in an iteration.

    A decode is `LAST_TOKEN` and then any drafts, and all of its rows sample. It may end with a `Branch`. A chunk of
    prefill has only known tokens, and its last row samples if it ends the prefill.
    """

    slot: int
    start: int  # The position of its first token.
    token_ids: tuple[int, ...] = (LAST_TOKEN,)
    samples: int = 1  # How many of its last rows sample a token.
    sequence: int = 0


class Branch(NamedTuple):
    """The last rows of a decode, which start again from its first token and go on with other drafts.

    They all lie in that token's block. Their keys go to a copy of it, which replaces it if the branch is accepted.
    """

    slot: int
    start: int  # The position of the decode's first token.
    rows: range


class Admission(NamedTuple):
    """A request takes over a slot, so the runner must load its sampling settings there."""

    slot: int
    request: Request


class NewBlock(NamedTuple):
    """One entry to write into a block table."""

    group: int
    slot: int
    table_index: int
    block: int


class Copy(NamedTuple):
    """A copy within a pool, such as from a slot's recurrent state to a snapshot."""

    pool: int
    source: int
    target: int


class Swap(NamedTuple):
    """A copy between a pool on the device and its counterpart on the host. A row of state counts as a block."""

    pool: int
    to_host: bool
    blocks: tuple[int, ...]
    host_blocks: tuple[int, ...]


class Start(NamedTuple):
    """A sequence runs its first chunk."""

    key: Key
    cached_tokens: int  # The tokens that it skips, because they were cached or swapped in.


class Accepted(NamedTuple):
    """The drafts of one span that the model sampled too. Their sequence goes on from the last of them."""

    slot: int
    start: int  # The position of the first accepted draft.
    rows: range  # Their rows in the batch that ran them.
    branch: int | None = None  # If those are a branch's rows, this is its place in that plan's `branches`.


class TowerStep(NamedTuple):
    """One of the vision tower's steps, for the crop that is in a lane."""

    lane: int
    cost: int = 0  # In tokens of prefill.
    pixels: NDArray[np.uint8] | None = None  # A crop's first step has them.
    blocks: tuple[int, ...] = ()  # Its last step has these: where its output goes in the pool of embeddings.


class ImageSpan(NamedTuple):
    """Adjacent rows of a chunk, whose embeddings are some of a crop's."""

    row: int  # The batch's row of the first.
    start: int  # Its position.
    tokens: range  # Which of the crop's tokens they are.
    blocks: tuple[int, ...]  # Those of the crop's whole output.


@dataclass(frozen=True, slots=True)
class ScoredTokens:
    """Adjacent prompt tokens of one span, whose log-probabilities this iteration computes."""

    sequence: int
    row: int  # The batch's row whose logits score the first token.
    start: int  # The position of the first token.
    token_ids: tuple[int, ...]
    top_logprobs: int
    vocab_size: int


@dataclass(frozen=True)
class Plan:
    """The work of one iteration: a `Span` for each sequence, the decodes first.

    The spans are stored as columns, because an object for each would slow the host down in a large batch. No span names
    its slot's last token, so a plan can be made while the previous one runs, if neither has drafts.
    """

    slots: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    token_ids: tuple[tuple[int, ...], ...] = ()
    samples: tuple[int, ...] = ()
    sequences: tuple[int, ...] = ()
    decodes: int = 0
    branches: tuple[Branch, ...] = ()
    scored: tuple[ScoredTokens, ...] = ()
    started: tuple[Start, ...] = ()
    tower_steps: tuple[TowerStep, ...] = ()  # They run before the spans, which may use their outputs.
    image_spans: tuple[ImageSpan, ...] = ()
    # The runner applies these in this order, before it computes anything.
    accepted: tuple[Accepted, ...] = ()  # From the last plan that had drafts.
    copies: tuple[Copy | Swap, ...] = ()
    admitted: tuple[Admission, ...] = ()
    new_blocks: tuple[NewBlock, ...] = ()
    transfers: tuple[Transfer, ...] = ()  # These only start.

    @classmethod
    def of(cls, spans: Iterable[Span], **others: Any) -> Self:
        """Make a plan from its spans, of which the decodes must come first."""
        columns: dict[str, Any] = dict(zip(_COLUMNS, zip(*spans, strict=True), strict=False))
        decodes = sum(tokens[0] == LAST_TOKEN for tokens in columns.get("token_ids", ()))
        return cls(**columns, decodes=decodes, **others)

    def spans(self, first: int = 0) -> list[Span]:
        return list(map(Span, *(getattr(self, column)[first:] for column in _COLUMNS)))

    @cached_property
    def chunks(self) -> list[Span]:
        """The spans of prefill."""
        return self.spans(self.decodes) if len(self.slots) > self.decodes else []

    @cached_property
    def decode_rows(self) -> int:
        """The number of rows that the decodes have, with their drafts. They are the batch's first, and the result's."""
        return sum(self.samples[: self.decodes])

    @property
    def drafts(self) -> int:
        return self.decode_rows - self.decodes

    @cached_property
    def tokens(self) -> int:
        return self.decode_rows + sum(len(chunk.token_ids) for chunk in self.chunks)

    @property
    def computes(self) -> bool:
        """Whether it makes an iteration. One that has only the tower's steps samples nothing."""
        return bool(self.tokens or self.tower_steps)

    @cached_property
    def sampling(self) -> tuple[int, ...]:
        """The id of the sequence in each row of the result."""
        return self._by_result_row(self.sequences)

    @cached_property
    def sampling_slots(self) -> tuple[int, ...]:
        """The slot of the sequence in each row of the result."""
        return self._by_result_row(self.slots)

    @cached_property
    def spans_with_drafts(self) -> list[tuple[int, Span]]:
        """Each decode that has drafts, with the row of its first token."""
        if not self.drafts:
            return []
        first_rows = accumulate(self.samples, initial=0)
        return [(row, span) for row, span in zip(first_rows, self.spans(), strict=False) if span.samples > 1]

    @cached_property
    def work(self) -> Work:
        """The work apart from the drafts. The tower's steps count as the prefill that they take the place of."""
        chunks = ((chunk.start, len(chunk.token_ids)) for chunk in self.chunks)
        work = Work.of(self.decodes, sum(self.starts[: self.decodes]), chunks)
        if not self.tower_steps:
            return work
        return work._replace(prefill_tokens=work.prefill_tokens + sum(step.cost for step in self.tower_steps))

    @property
    def draft_context(self) -> int:
        """The number of keys that the drafts attend to."""
        return sum(sum(range(span.start + 1, span.start + span.samples)) for _, span in self.spans_with_drafts)

    def _by_result_row(self, column: tuple[int, ...]) -> tuple[int, ...]:
        plain = 0 if self.drafts else self.decodes  # Decodes without drafts have one row each.
        return column[:plain] + tuple(chain.from_iterable(map(repeat, column[plain:], self.samples[plain:])))


_COLUMNS = "slots", "starts", "token_ids", "samples", "sequences"  # In the order of `Span`'s fields.
