"""Tracks what the draft model's cache holds, and makes the plans that its runner takes.

That cache has pools of its own. It is filled only for sequences that are drafted for, and is never swapped: whatever
it lacks is computed when it is next wanted. A sequence for which it has no room gets no guesses.
"""

from dataclasses import dataclass, field, replace

from ropeway.worker.cache_specs import RecurrentSpec
from ropeway.worker.scheduling.cache.coordinator import KVCacheCoordinator, WaitingKVState
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Admission, Copy, Plan, Span
from ropeway.worker.scheduling.sequence import Request, Sequence


@dataclass(slots=True)
class _State:
    sequence: Sequence  # The draft model's own, which shares its id, slot and output with the target's.
    guesses: list[int] = field(default_factory=list)  # They are its last computed tokens, and may have come true.


class DraftCache:
    """Guesses run one at a time, so they enter a recurrent state. That is saved before them, and restored after."""

    def __init__(self, limits: Limits, vocab_size: int, prefix_cache: bool = True) -> None:
        self._vocab_size = vocab_size
        self._state_pools = [group.pool for group in limits.groups if isinstance(group.spec, RecurrentSpec)]
        # Each slot's state is saved in one of the snapshots' rows, so none is left for the prefix cache.
        self._saved_rows = limits.snapshot_rows
        self._prefix_cache = prefix_cache and not self._state_pools
        self._cache = KVCacheCoordinator(limits, self._prefix_cache)
        self._states: dict[int, _State] = {}  # By sequence id.
        # The next plan that has any tokens carries these.
        self._copies: list[Copy] = []
        self._admitted: dict[int, Admission] = {}  # By slot.

    def forget(self, sequence: Sequence) -> None:
        if state := self._states.pop(sequence.id, None):
            self._cache.free(state.sequence)

    def missing_tokens(self, sequence: Sequence) -> int | None:
        """Count the tokens to run for the first guess, or return None if there is no room for the sequence.

        The last token always runs, since its logits are needed.
        """
        state = self._states.get(sequence.id) or self._admit(sequence)
        if state is None:
            return None
        own = state.sequence
        if state.guesses:
            self._take_back_guesses(state)
        self._cache.begin_plan([own])
        self._cache.reuse_cached_blocks(own)
        return own.committed_tokens - own.computed_tokens

    def plan_chunks(self, sizes: dict[Sequence, int]) -> Plan:
        """Plan so many of each sequence's missing tokens. One that then lacks none samples its first guess."""
        spans = []
        for sequence, wanted in sizes.items():
            own = self._states[sequence.id].sequence
            start = own.computed_tokens
            size = min(wanted, self._cache.longest_span(own, start))
            if not self._cache.allocate(own, start + size):
                continue
            own.computed_tokens += size
            self._cache.cache_full_blocks(own, own.computed_tokens)
            tokens = self._known(own.tokens_between(start, start + size))
            spans.append(Span(own.slot, start, tokens, int(own.computed_tokens == own.committed_tokens), own.id))
        return self._plan(spans)

    def plan_decodes(self, last_guesses: dict[Sequence, int]) -> Plan:
        """Plan each sequence's next guess, from the one that it has just sampled."""
        spans = []
        for sequence, token in last_guesses.items():
            state = self._states[sequence.id]
            own = state.sequence
            if not self._cache.allocate(own, own.computed_tokens + 1):
                continue
            if not state.guesses:
                self._copies += [Copy(pool, own.slot, self._saved_rows[own.slot]) for pool in self._state_pools]
            state.guesses.append(token)
            spans.append(Span(own.slot, own.computed_tokens, sequence=own.id))
            own.computed_tokens += 1
        return self._plan(spans)

    def _plan(self, spans: list[Span]) -> Plan:
        if not spans:
            return Plan()
        new_blocks, _ = self._cache.take_changes()  # With no swap and no snapshot, it makes no copies.
        copies = tuple(self._copies)
        admitted = tuple(self._admitted.values())
        self._copies.clear()
        self._admitted.clear()
        return Plan.of(spans, copies=copies, admitted=admitted, new_blocks=new_blocks)

    def _admit(self, sequence: Sequence) -> _State | None:
        kv_state = WaitingKVState(list(sequence.block_hashes) if self._prefix_cache else [])
        if not self._cache.can_allocate(sequence.request, kv_state, staying=[], victims=[]):
            return None
        own = Sequence(sequence.id, sequence.request, sequence.account, sequence.slot, protected=False)
        own.output = sequence.output
        self._cache.admit(own, kv_state)
        self._admitted[own.slot] = Admission(own.slot, self._for_drafting(own.request))
        self._states[sequence.id] = _State(own)
        return self._states[sequence.id]

    def _take_back_guesses(self, state: _State) -> None:
        """Keep the keys of the guesses that came true. A recurrent state goes back to before them all."""
        own = state.sequence
        kept = own.computed_tokens - len(state.guesses)
        if self._state_pools:
            self._copies += [Copy(pool, self._saved_rows[own.slot], own.slot) for pool in self._state_pools]
        else:
            for guess, token in zip(state.guesses, own.tokens_from(kept)[:-1], strict=False):
                if guess != token:
                    break
                kept += 1
        self._cache.rewind(own, kept)
        state.guesses.clear()

    def _known(self, tokens: tuple[int, ...]) -> tuple[int, ...]:
        """Put token 0 in place of each that the draft model lacks."""
        if max(tokens, default=0) < self._vocab_size:
            return tokens
        return tuple(token if token < self._vocab_size else 0 for token in tokens)

    def _for_drafting(self, request: Request) -> Request:
        """Penalties are left out, because they would count wrong guesses. Each guess's probability is asked for."""
        vocab_size = min(request.sampling.vocab_size, self._vocab_size)
        sampling = replace(
            request.sampling,
            vocab_size=vocab_size,
            logit_bias={token: bias for token, bias in request.sampling.logit_bias.items() if token < vocab_size},
            repetition_penalty=1,
            presence_penalty=0,
            frequency_penalty=0,
            top_logprobs=0,
        )
        stops = frozenset(token for token in request.stop_token_ids if token < vocab_size)
        prompt, output = self._known(request.prompt), self._known(request.output)
        return replace(request, prompt=prompt, output=output, sampling=sampling, stop_token_ids=stops)
