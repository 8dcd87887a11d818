"""Tracks what the draft model's KV cache holds, and makes the plans that its runner takes.

That cache has the block numbers of the target's, so it needs no allocator. It is filled only for sequences that are
drafted for, and is never swapped: whatever it lacks is computed when it is next wanted.
"""

from dataclasses import dataclass, field, replace

from ropeway.worker.scheduling.plan import Admission, Chunk, NewBlock, Plan
from ropeway.worker.scheduling.sequence import Request, Sequence


@dataclass(slots=True)
class _State:
    computed_tokens: int = 0  # It counts committed tokens only.
    guesses: list[int] = field(default_factory=list)  # They were computed after those, and may since have come true.
    table_entries: int = 0  # How many of the first entries of the slot's block table are final.
    hashed_blocks: int = 0  # How many of its first blocks have had their hashes recorded.


class DraftCache:
    """Each sequence that it is given has a decode in the plan that is being made."""

    def __init__(self, block_tokens: int, vocab_size: int) -> None:
        self._block_tokens = block_tokens
        self._vocab_size = vocab_size
        self._states: dict[int, _State] = {}  # By sequence id.
        self._hashes: dict[int, bytes] = {}  # By block, for those that are whole. It serves the prefix cache's hits.

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence.id, None)

    def missing_tokens(self, sequence: Sequence) -> int:
        """Count the tokens to run for the first guess. The last always runs, since its logits are needed."""
        state = self._states.setdefault(sequence.id, _State())
        last = sequence.computed_tokens - 1
        if state.guesses:
            self._keep_true_guesses(sequence, state, last)
        hashes = sequence.block_hashes
        for index in range(state.hashed_blocks, min(len(hashes), last // self._block_tokens)):
            end = (index + 1) * self._block_tokens
            if end <= state.computed_tokens:
                self._hashes[sequence.blocks[index]] = hashes[index]
            elif self._hashes.get(sequence.blocks[index]) == hashes[index]:
                state.computed_tokens = end
            else:
                break
            state.hashed_blocks = index + 1
        return sequence.computed_tokens - state.computed_tokens

    def plan_chunks(self, sizes: dict[Sequence, int]) -> Plan:
        """Plan so many of each sequence's missing tokens. One that then lacks none samples its first guess."""
        admitted, new_blocks, chunks, sampling = [], [], [], []
        for sequence, size in sizes.items():
            state = self._states[sequence.id]
            if not state.table_entries:
                admitted.append(Admission(sequence.slot, self._for_drafting(sequence.request)))
            start = state.computed_tokens
            state.computed_tokens += size
            new_blocks += self._prepare_blocks(sequence, start, state.computed_tokens)
            samples = state.computed_tokens == sequence.computed_tokens
            tokens = self._known(sequence.tokens_between(start, start + size))
            chunks.append(Chunk(sequence.slot, start, tokens, samples))
            if samples:
                sampling.append(sequence.id)
        return Plan(tuple(admitted), tuple(new_blocks), chunks=tuple(chunks), sampling=tuple(sampling))

    def plan_decodes(self, last_guesses: dict[Sequence, int]) -> Plan:
        """Plan each sequence's next guess, from the one that it has just sampled."""
        new_blocks, positions = [], []
        for sequence, token in last_guesses.items():
            state = self._states[sequence.id]
            position = state.computed_tokens + len(state.guesses)
            state.guesses.append(token)
            new_blocks += self._prepare_blocks(sequence, position, position + 1)
            positions.append(position)
        return Plan(
            new_blocks=tuple(new_blocks),
            decode_slots=tuple(sequence.slot for sequence in last_guesses),
            decode_positions=tuple(positions),
            sampling=tuple(sequence.id for sequence in last_guesses),
        )

    def _keep_true_guesses(self, sequence: Sequence, state: _State, last: int) -> None:
        """A block that held only guesses may have been given back, so those in it are computed again."""
        end = min(last, state.computed_tokens + -state.computed_tokens % self._block_tokens)
        for guess, token in zip(state.guesses, sequence.tokens_from(state.computed_tokens), strict=False):
            if guess != token or state.computed_tokens == end:
                break
            state.computed_tokens += 1
        state.guesses.clear()

    def _prepare_blocks(self, sequence: Sequence, start: int, end: int) -> list[NewBlock]:
        """Note that these positions are being written, and return the entries that the block table lacks for them."""
        state = self._states[sequence.id]
        blocks = -(-end // self._block_tokens)
        for block in sequence.blocks[start // self._block_tokens : blocks]:
            self._hashes.pop(block, None)
        missing = range(state.table_entries, blocks)
        state.table_entries = -(-state.computed_tokens // self._block_tokens)
        return [NewBlock(sequence.slot, index, sequence.blocks[index]) for index in missing]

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
