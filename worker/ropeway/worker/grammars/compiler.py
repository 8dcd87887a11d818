"""Builds each request's matcher on a thread. A request waits here, and holds no slot, until its first mask is ready.

No compiled grammar is kept for another request. Copies of one share a lexer, with its budget and its error state, so
one request could fail the rest. A typical schema compiles in a few milliseconds.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from llguidance import LLMatcher, LLParserLimits

from ropeway.fairness.threads import FairThreads, Steps
from ropeway.protos import link_pb2
from ropeway.protos.link import MAX_VOCABULARIES
from ropeway.telemetry.heap import bytes_in_use
from ropeway.worker import host
from ropeway.worker.grammars.budget import Budget
from ropeway.worker.grammars.matcher import Matcher
from ropeway.worker.grammars.memory_limit import MemoryLimit
from ropeway.worker.grammars.vocabulary import Vocabulary
from ropeway.worker.scheduling.sequence import Key, Request

# These limit the source of live requests' grammars. Compiled, a grammar takes 25 to 90 times as much memory.
MAX_TENANT_BYTES = 16 << 20
MAX_BYTES = 32 << 20
_SMALL_BYTES = 64 << 10  # Any tenant may have this much, so that others cannot shut it out.
# An object needs an item for each property, and llguidance's default allows only 2,000.
# The lexer's default fuel is too little for thousands of ranges, or for a pattern with several look-aheads.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=200_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=5_000_000,
    verbose_errors=False,
)
# Only a mask renews the lexer's budget, but masks take most of the time. So a replay tries first with none, then with
# one for every 16 tokens, and last with one for each, as when the output was generated.
_MASK_INTERVALS = 0, 16, 1


@dataclass
class _Entry:
    request: Request
    grammar: link_pb2.Grammar
    vocabulary: Vocabulary
    size: int
    future: Future[Matcher] | None = None  # It is None while the request waits for memory.


class Compiler:
    def __init__(self, threads: FairThreads) -> None:
        self._threads = threads
        self._vocabularies: dict[bytes, deque[Vocabulary]] = {}  # By router.
        self._entries: dict[Key, _Entry] = {}  # For every live request that has a grammar.
        self._pending: dict[Key, _Entry] = {}  # Those whose matchers have not been taken, oldest first.
        self._bytes: Counter[str] = Counter()  # By tenant, of the entries that have a future.
        self._may_have_room = False
        self.memory = MemoryLimit(bytes_in_use, host.free_memory, time.monotonic)

    def __len__(self) -> int:
        return len(self._pending)

    def __iter__(self) -> Iterator[Key]:
        """Iterate over a copy of the keys of the waiting requests, so that the caller may cancel as it goes."""
        return iter(list(self._pending))

    def set_vocabulary(self, router: bytes, message: link_pb2.Vocabulary) -> None:
        """Routers that send the same vocabulary share it."""
        same = (known for own in self._vocabularies.values() for known in own if known.digest == message.digest)
        vocabulary = next(same, None) or Vocabulary(message)
        self._vocabularies.setdefault(router, deque(maxlen=MAX_VOCABULARIES)).append(vocabulary)

    def forget(self, router: bytes) -> None:
        self._vocabularies.pop(router, None)

    def submit(self, request: Request, grammar: link_pb2.Grammar) -> None:
        """Queue a request for its matcher, or raise ValueError. Call `release` when the request ends."""
        known = self._vocabularies.get(request.key.router, ())
        vocabulary = next((each for each in known if each.digest == grammar.vocabulary), None)
        if vocabulary is None:
            raise ValueError("the request has a grammar, but its router has sent no vocabulary")
        closing_ids = grammar.budget.closing_ids
        highest_id = max([request.sampling.vocab_size - 1, *closing_ids])
        if highest_id >= len(vocabulary.tokens) or (grammar.HasField("budget") and not closing_ids):
            raise ValueError("the request's grammar does not fit its router's vocabulary")
        entry = _Entry(request, grammar, vocabulary, grammar.ByteSize())
        self._entries[request.key] = self._pending[request.key] = entry
        self._may_have_room = True

    def retry(self, key: Key) -> bool:
        """Queue a request again if its matcher failed where one that took no shortcut may not. Say whether it did."""
        entry = self._entries[key]
        assert entry.future
        matcher = entry.future.result()
        if not matcher.failed_by_shortcut:
            return False
        scoring = None if matcher.output else entry.request.scoring  # The scores come before the first token.
        entry.request = replace(entry.request, output=tuple(matcher.output), scoring=scoring, speculate=False)
        steps = _replay(entry, self.memory, [1], "be followed any further")
        entry.future = self._threads.submit(entry.request.scheduling, steps)
        self._pending[key] = entry
        return True

    def release(self, key: Key) -> None:
        """Stop any work for a request, and free its grammar. An unknown key is ignored."""
        entry = self._entries.pop(key, None)
        if entry is None:
            return
        self._pending.pop(key, None)
        self._may_have_room = True
        if entry.future:
            self._threads.stop(entry.future)
            tenant = entry.request.scheduling.tenant
            self._bytes[tenant] -= entry.size
            if not self._bytes[tenant]:
                del self._bytes[tenant]

    def over_memory_limit(self) -> list[Key]:
        """Return the live requests that must end, because their matchers take too much memory."""
        return [key for key in self.memory.requests_to_end() if key in self._entries]

    def take_finished(self) -> list[tuple[Request, Future[Matcher]]]:
        """Start on the grammars that there is memory for, and return the requests whose matchers are done."""
        if self._may_have_room:
            self._may_have_room = False
            self._start_those_that_fit()
        finished = [
            (each.request, each.future) for each in self._pending.values() if each.future and each.future.done()
        ]
        for request, _ in finished:
            del self._pending[request.key]
        return finished

    def _start_those_that_fit(self) -> None:
        """A tenant's requests start in order, so that a large grammar is not passed over for ever."""
        full: set[str] = set()
        total = self._bytes.total()
        for entry in self._pending.values():
            owner = entry.request.scheduling
            if entry.future or owner.tenant in full:
                continue
            own = self._bytes[owner.tenant] + entry.size
            if own > MAX_TENANT_BYTES or (own > _SMALL_BYTES and total + entry.size > MAX_BYTES):
                full.add(owner.tenant)
                continue
            self._bytes[owner.tenant] = own
            total += entry.size
            purpose = "go on from resume_token_ids" if entry.request.output else "be enforced"
            entry.future = self._threads.submit(owner, _replay(entry, self.memory, _MASK_INTERVALS, purpose))


def _replay(entry: _Entry, memory: MemoryLimit, mask_intervals: Sequence[int], purpose: str) -> Steps[Matcher]:
    """Compile a request's grammar and follow its output so far, or raise ValueError that it cannot do `purpose`."""
    for interval in mask_intervals:
        matcher = _new_matcher(entry, memory)
        yield
        yield from matcher.replay(entry.request.output, interval)
        if not matcher.failed_by_shortcut:
            break
    if matcher.error:
        raise ValueError(f"the grammar cannot {purpose}: {matcher.error}")
    return matcher


def _new_matcher(entry: _Entry, memory: MemoryLimit) -> Matcher:
    source = entry.grammar.source
    tokenizer = entry.vocabulary.tokenizer() if source else None
    meter = memory.new_meter(entry.request.key, entry.request.scheduling.tenant)
    began = time.thread_time()
    grammar = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS) if tokenizer else None
    meter.add_step(time.thread_time() - began)
    budget = Budget(entry.grammar.budget) if entry.grammar.HasField("budget") else None
    return Matcher(grammar, budget, entry.vocabulary, entry.request.scheduling, meter)
