"""Follows one request's output through its grammar."""

import copy
import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from ropeway.fairness.queue import SchedulingInfo
from ropeway.fairness.threads import Steps
from ropeway.worker.grammars.budget import Budget
from ropeway.worker.grammars.memory_limit import Meter
from ropeway.worker.grammars.vocabulary import Vocabulary

SLOW_MASK_SECONDS = 0.005  # A grammar whose masks take longer on average has them computed on a thread.
_SMOOTHING = 0.25
_MAX_PREFIXES = 32  # A mask that allows more tokens is taken to force none.


class Matcher:
    """Its mask depends only on the tokens so far, so a preempted or moved request gets the masks that it would have."""

    def __init__(
        self,
        grammar: LLMatcher | None,
        budget: Budget | None,
        vocabulary: Vocabulary,
        owner: SchedulingInfo,
        meter: Meter,
    ) -> None:
        self.owner = owner
        self.output: list[int] = []
        self.mask: bytes | None = None  # For the next token. None allows all.
        self.error = ""  # If it is set, the mask allows nothing.
        # The lexer builds its states as they are met, within limits. A shortcut, which is to skip masks or to follow
        # drafts, meets other states. So it can pass a limit where a mask for each token would not, and this says so.
        self.failed_by_shortcut = False
        self.last_seconds = 0.0  # The processor time of its last step, and the moving mean of those.
        self.mean_seconds = 0.0
        self._grammar = grammar
        self._budget = budget
        self._vocabulary = vocabulary
        self._witness: LLMatcher | None = None  # A copy from before its first shortcut, which shares the lexer.
        self._meter = meter

    @property
    def slow(self) -> bool:
        return self.mean_seconds > SLOW_MASK_SECONDS

    def advance(self, tokens: Sequence[int], on_thread: bool = False) -> None:
        """Take some tokens of the output, and compute the mask for the next."""
        began = time.thread_time()
        for token in tokens:
            self.take(token, on_thread)
        self._compute_mask()
        self.last_seconds = time.thread_time() - began
        self.mean_seconds += _SMOOTHING * (self.last_seconds - self.mean_seconds)
        self._meter.add_step(self.last_seconds)

    def replay(self, output: Sequence[int], mask_interval: int) -> Steps[None]:
        """Follow an output from its start, with a mask after every so many tokens, or with 0 only at its end."""
        if output and mask_interval != 1:
            self._note_shortcut()
        for index, token in enumerate(output):
            if mask_interval and index % mask_interval == 0:
                self.advance([])
                yield
            if self._grammar and self._grammar.is_error():
                break
            began = time.monotonic()  # This thread's clock would miss the work, which one of llguidance's does.
            self.take(token, on_thread=True)
            self._meter.add_step(time.monotonic() - began)
            yield
        self.advance([])

    def take(self, token: int, on_thread: bool) -> None:
        """Take one token, and leave the mask as it was."""
        self.output.append(token)
        if self._budget:
            self._budget.count(token, self._vocabulary.tokens[token])
        if self._grammar and on_thread:
            self._vocabulary.consume_without_gil(self._grammar, token)
        elif self._grammar:
            self._grammar.consume_token(token)

    def fork(self) -> "Matcher":
        """Return a copy that advances on its own, and keeps only its new tokens. The two share one lexer."""
        self._note_shortcut()
        fork = copy.copy(self)
        fork.output = []
        fork._grammar = self._grammar and self._grammar.deep_copy()
        fork._budget = copy.copy(self._budget)
        return fork

    def allows(self, token: int) -> bool:
        return self.mask is None or (token // 8 < len(self.mask) and bool(self.mask[token // 8] >> token % 8 & 1))

    def forced_token(self) -> int | None:
        """Return the longest token that can come next, if every other that can is a prefix of it."""
        if self.mask is None or not 0 < int.from_bytes(self.mask).bit_count() <= _MAX_PREFIXES:
            return None
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(self.mask, np.uint8), bitorder="little")).tolist()
        pieces = {token: self._vocabulary.tokens[token] for token in allowed}
        longest = max(pieces, key=lambda token: len(pieces[token]))
        others = (piece for token, piece in pieces.items() if token != longest)
        return int(longest) if all(piece and pieces[longest].startswith(piece) for piece in others) else None

    def _note_shortcut(self) -> None:
        if self._grammar and not self._witness and not self._grammar.is_error():
            self._witness = self._grammar.deep_copy()

    def _compute_mask(self) -> None:
        self.mask = self._grammar_mask(self._grammar) if self._grammar else None
        due = self._budget.due if self._budget else None
        free_text = self._budget.free_text_id if self._budget else None
        # The closing tag waits for the end of a character, where the grammar allows it, and for that of a call.
        if due is not None and self.allows(due) and (free_text is None or self.allows(free_text)):
            self.mask = self._vocabulary.mask_of(due)

    def _grammar_mask(self, grammar: LLMatcher) -> bytes:
        mask = grammar.compute_bitmask()
        if not grammar.is_error():
            return mask[: self._vocabulary.mask_bytes]
        if self._witness:  # A spent lexer is often reported as a token that does not fit, but it fails every copy.
            self._witness.compute_bitmask()
            self.failed_by_shortcut = self._witness.is_error()
        # llguidance's later lines quote the output.
        error = grammar.get_error().partition("\n")[0][:300]
        self.error = "no text can complete it" if error == "NoExtensionBias" else error
        return bytes(self._vocabulary.mask_bytes)
