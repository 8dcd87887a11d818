"""Keeps a matcher for each request that has a grammar, and gives the engine their masks."""

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import TYPE_CHECKING

from ropeway.fairness.threads import FairThreads
from ropeway.protos.grammars import GRAMMAR_THREADS, GrammarThreads
from ropeway.worker import host
from ropeway.worker.grammars.lookahead import Lookahead
from ropeway.worker.grammars.loop_share import LoopShare
from ropeway.worker.scheduling.outputs import Progress
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.sequence import Key

if TYPE_CHECKING:  # The self-test starts workers where llguidance is missing.
    from ropeway.worker.grammars.matcher import Matcher

POLL_SECONDS = 0.002  # How long the worker's loop sleeps at most, while threads work on grammars.


def grammar_threads() -> FairThreads:
    """Return the threads on which a worker compiles grammars and computes slow masks. They start when needed."""
    per_tenant = min(max(2, host.cores() // 4), GRAMMAR_THREADS // 2)  # Most cores stay free for the model.
    return FairThreads(GrammarThreads(), GRAMMAR_THREADS, per_tenant, time.monotonic)


class GrammarMasks:
    """The engine's `Masks`. A matcher follows committed tokens only, so preemption needs nothing from it.

    Most masks take microseconds, and are computed in line. A slow matcher works on a thread, as do those past their
    tenant's share of the loop. Its request is kept in `paused` from each sample until its next mask is ready, so that
    the batch goes on without it.
    """

    def __init__(self, threads: FairThreads) -> None:
        self.paused: set[Key] = set()  # The scheduler leaves these out of its plans.
        self.threads = threads
        self._share = LoopShare()
        self._matchers: dict[Key, Matcher] = {}
        self._keys: dict[int, Key] = {}  # By slot.
        self._computing: dict[Key, Future[None]] = {}
        self._draft_masks: dict[Key, Iterator[bytes | None]] = {}  # For the rows of the next plan's drafts.

    def __len__(self) -> int:
        return len(self._matchers)

    def add(self, key: Key, matcher: "Matcher") -> None:
        self._matchers[key] = matcher

    def remove(self, key: Key) -> None:
        if self._matchers.pop(key, None) is not None:
            # Its slot may change hands while no request has a grammar, and the key may come back when it is retried.
            self._keys = {slot: each for slot, each in self._keys.items() if each != key}
        if future := self._computing.pop(key, None):
            self.threads.stop(future)
        self.paused.discard(key)

    def resume_ready(self) -> None:
        for key in [key for key, future in self._computing.items() if future.done()]:
            self._computing.pop(key).result()
            self.paused.discard(key)

    def wait(self) -> None:
        wait(self._computing.values(), POLL_SECONDS, FIRST_COMPLETED)

    def look_ahead(self, key: Key) -> Lookahead:
        """The next plan's drafts for this request must be the first of the tokens that the lookahead takes."""
        lookahead = Lookahead(self._matchers[key], self._share)
        self._draft_masks[key] = iter(lookahead.masks)
        return lookahead

    def constrains(self, plan: Plan) -> bool:
        for slot, request in plan.admitted:
            self._keys[slot] = request.key
        return any(self._keys.get(slot) in self._matchers for slot in plan.sampling_slots)

    def for_plan(self, plan: Plan) -> dict[int, bytes]:
        masks = {}
        for row, slot in enumerate(plan.sampling_slots):
            key = self._keys.get(slot)
            if key is None or key not in self._matchers:
                continue
            is_draft = row > 0 and plan.sampling_slots[row - 1] == slot
            mask = next(self._draft_masks[key]) if is_draft else self._take_mask(key)
            if mask is not None:
                masks[row] = mask
        self._draft_masks.clear()
        self._share.begin_iteration()
        return masks

    def advance(self, progress: Progress) -> dict[Key, str]:
        errors = {key: self._matchers[key].error for key in progress.failed if key in self._matchers}
        for key in progress.ended:
            self.remove(key)
        new_tokens = defaultdict(list)
        for key, token in zip(progress.outputs.keys, progress.outputs.token_ids, strict=True):
            if key in self._matchers:
                new_tokens[key].append(token)
        for key, tokens in new_tokens.items():
            matcher = self._matchers[key]
            if key in self.paused:
                self._computing[key] = self.threads.call(matcher.owner, partial(matcher.advance, tokens, True))
            else:
                matcher.advance(tokens)
                self._share.spent(matcher.owner.tenant, matcher.last_seconds)
        # One that was preempted after its sample was launched got no token, so its mask still holds.
        self.paused.intersection_update(self._computing)
        return {key: f"the grammar cannot be followed any further: {error}" for key, error in errors.items() if error}

    def _take_mask(self, key: Key) -> bytes | None:
        """Return a request's mask, and pause the request if the next one must be computed on a thread."""
        matcher = self._matchers[key]
        if matcher.slow or not self._share.reserve(matcher.owner.tenant, matcher.mean_seconds):
            self.paused.add(key)
        return matcher.mask
