"""Follows one request's output through its grammar."""

import copy
import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from ropeway.worker.grammars.budget import Budget
from ropeway.worker.grammars.vocabulary import Vocabulary

SLOW_MASK_SECONDS = 0.005  # A grammar whose masks take longer on average has them computed on a thread.
MAX_REPLAY_SECONDS = 20.0
_SMOOTHING = 0.25
_MAX_PREFIXES = 32  # A mask that allows more tokens is taken to force none.


class Matcher:
    """Its mask depends only on the tokens so far, so a preempted or moved request gets the masks that it would have."""

    def __init__(self, grammar: LLMatcher | None, budget: Budget | None, vocabulary: Vocabulary) -> None:
        self.mask: bytes | None = None  # For the next token. None allows all.
        self.error = ""  # If it is set, the mask allows nothing.
        self._grammar = grammar
        self._budget = budget
        self._vocabulary = vocabulary
        self._mean_seconds = 0.0

    @property
    def slow(self) -> bool:
        return self._mean_seconds > SLOW_MASK_SECONDS

    def advance(self, tokens: Sequence[int]) -> None:
        """Take some tokens of the output, and compute the mask for the next."""
        self.mask = self._grammar_mask(self._grammar, tokens) if self._grammar else None
        if self._budget is None:
            return
        for token in tokens:
            self._budget.count(token, self._vocabulary.tokens[token])
        due = self._budget.due
        # In the middle of a character, the grammar does not allow the closing tag yet.
        if due is not None and self.allows(due):
            self.mask = self._vocabulary.mask_of(due)

    def fork(self) -> "Matcher":
        """Return a copy that advances on its own. Both go on adding to the same table of the lexer's states."""
        fork = copy.copy(self)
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

    def _grammar_mask(self, grammar: LLMatcher, tokens: Sequence[int]) -> bytes:
        began = started = time.thread_time()
        for token in tokens:  # llguidance holds the GIL while it consumes, so a long replay must not be one call.
            started = time.thread_time()
            if started - began > MAX_REPLAY_SECONDS:
                return self._fail(f"following it through the output so far takes over {MAX_REPLAY_SECONDS:g} s")
            if not grammar.consume_token(token):
                break
        mask = grammar.compute_bitmask()
        self._mean_seconds += _SMOOTHING * (time.thread_time() - started - self._mean_seconds)
        if grammar.is_error():
            # llguidance's later lines quote the output, and errors are logged.
            error = grammar.get_error().partition("\n")[0][:300]
            return self._fail("no text can complete it" if error == "NoExtensionBias" else error)
        return mask[: self._vocabulary.mask_bytes]

    def _fail(self, error: str) -> bytes:
        self.error = error
        return bytes(self._vocabulary.mask_bytes)
