"""A request as the worker receives it, and the sequence that tracks it while it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropeway.fairness.queue import Account, SchedulingInfo


class Key(NamedTuple):
    """Identifies a request. Each router numbers its own requests, so the id alone is not unique."""

    router: bytes
    id: int


class Adapter(NamedTuple):
    digest: str
    size: int  # The adapter's part of `Limits.lora_elements`.
    vocab_size: int = 0  # This differs from the model's if the adapter's embeddings were resized.
    changes_head: bool = False
    changes_tower: bool = False  # If so it takes no images, since a tower runs without adapters.


@dataclass(frozen=True, slots=True)
class Sampling:
    vocab_size: int
    seed: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # With None, no log-probabilities are returned at all.
    masked: bool = False  # Whether a grammar gives it a mask of the allowed tokens before each sample.


@dataclass(frozen=True, slots=True)
class Scoring:
    """Asks for the log-probabilities of the prompt's tokens, from the position `start` on."""

    start: int
    top_logprobs: int = 0


@dataclass(frozen=True, slots=True)
class Pooling:
    """Asks for no tokens, but for a vector for each of the inputs that lie end to end in the prompt."""

    lengths: tuple[int, ...]
    first_segments: tuple[int, ...] = ()  # How many of each input's first tokens have type 0. By default, all.
    unpooled_tokens: int = 0  # How many of each input's first tokens are left out of its pooling.


@dataclass(frozen=True, slots=True)
class Crop:
    """An image or one of its tiles, which a vision tower encodes alone, and the run of prompt tokens that it fills."""

    start: int
    tokens: int
    image_hash: bytes
    key: bytes  # Crops share the tower's output only if this is the same. It covers the request's cache scope.
    height: int
    width: int
    pixels: NDArray[np.uint8] | None = field(default=None, repr=False, compare=False)  # [height, width, 3]

    @property
    def end(self) -> int:
        return self.start + self.tokens


@dataclass(frozen=True, slots=True)
class Request:
    """Asks for the tokens that follow `prompt + output`.

    A new request has no output yet. One that was preempted, or moved from another worker, differs only in having some.
    """

    key: Key
    prompt: tuple[int, ...]
    max_tokens: int  # This and `min_tokens` count the tokens already in `output`.
    sampling: Sampling
    output: tuple[int, ...] = ()
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    scheduling: SchedulingInfo = field(default_factory=SchedulingInfo)
    scoring: Scoring | None = None
    speculate: bool = False  # Whether it may be given drafts, and so several tokens in one iteration.
    adapter: Adapter | None = None
    pooling: Pooling | None = None
    crops: tuple[Crop, ...] = ()  # In the prompt's order.

    @property
    def prefill_tokens(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def skippable_tokens(self) -> int:
        """How many of its first tokens may be cached or swapped in. The next must run, since its logits are needed."""
        return (self.prefill_tokens if self.scoring is None else self.scoring.start) - 1

    def without_pixels(self) -> "Request":
        """Return the request as a runner needs it. That may keep it past its end, or send it to other ranks."""
        return replace(self, crops=tuple(replace(crop, pixels=None) for crop in self.crops)) if self.crops else self


class Sequence:
    """The state of a request from its admission until it leaves the batch.

    Preemption ends the sequence. The request gets a new one, with a new id, when it is admitted again.
    """

    __slots__ = (
        "account",
        "block_hashes",
        "blocks",
        "computed_tokens",
        "id",
        "last_position",
        "loading",
        "num_cached_blocks",
        "output",
        "prefill",
        "prefill_tokens",
        "protected",
        "request",
        "reserved_blocks",
        "scored_until",
        "slot",
        "started",
    )

    def __init__(self, sequence_id: int, request: Request, account: Account[Key], slot: int, protected: bool) -> None:
        self.id = sequence_id
        self.request = request
        self.account = account
        self.slot = slot
        # A sequence that passed a higher class by ageing is protected: that class may not preempt it for its slot.
        self.protected = protected

        self.prefill = request.prompt + request.output
        self.prefill_tokens = len(self.prefill)
        self.output = list(request.output)  # Only committed tokens are here.
        self.computed_tokens = 0  # Planned tokens count as computed, so this may be ahead of `output`.
        # The last token is sampled but never fed back, so this is also the most tokens that are ever computed.
        # An `OriginalContext` may lower it, and the request then goes on in a new sequence.
        self.last_position = len(request.prompt) + request.max_tokens - 1
        self.started = False  # Whether any plan has had a chunk of it.
        self.loading = False  # Whether it sits out iterations, while its blocks come from the host or the disk.
        self.scored_until = 0  # The position after its last committed score, if it has any.

        self.blocks = 0  # The length of each of its block tables.
        self.reserved_blocks = 0  # What the rest of its prefill adds to each table, for which it has room set aside.
        self.block_hashes: list[bytes] = []  # One for each full block, or none without a prefix cache.
        self.num_cached_blocks = 0  # How many of its first blocks have been offered to the prefix cache.

    @property
    def prefill_left(self) -> int:
        return self.prefill_tokens - self.computed_tokens

    @property
    def committed_tokens(self) -> int:
        """The length of its prompt and its committed output."""
        return len(self.request.prompt) + len(self.output)

    def remainder(self) -> Request:
        """Return the request that takes up where the sequence's committed tokens and scores end."""
        scoring = self.request.scoring
        if self.scored_until == len(self.request.prompt):
            scoring = None
        elif scoring is not None and self.scored_until:
            scoring = replace(scoring, start=self.scored_until)
        return replace(self.request, output=tuple(self.output), scoring=scoring)

    def length_after(self, growth: int) -> int:
        """Return its length once its prefill and up to `growth` more tokens are computed."""
        length = max(self.computed_tokens, self.prefill_tokens)
        return min(length + growth, self.last_position)

    def tokens_from(self, position: int) -> tuple[int, ...]:
        """Return the tokens of its prompt and its committed output, from `position` on."""
        prompt = self.request.prompt
        first_output = max(0, position - len(prompt))
        return (*prompt[position:], *self.output[first_output:])

    def tokens_between(self, start: int, end: int) -> tuple[int, ...]:
        prompt = self.request.prompt
        return (*prompt[start:end], *self.output[max(0, start - len(prompt)) : max(0, end - len(prompt))])
