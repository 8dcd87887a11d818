"""Random prompts for a workload's rows, which share exactly the prefixes that the rows say they do."""

from collections.abc import Sequence

from numpy.random import RandomState
from xxhash import xxh3_64_intdigest

from ropeway.loadtest.workload import Row

POOL_TOKENS = 2**18


class Prompts:
    """The prompts of one round. Rounds share nothing if each has a `first` past the rows of those before it."""

    def __init__(self, token_ids: range, seed: int, first: int = 0) -> None:
        random = RandomState(seed)
        # Chance would repeat an opening token within a few hundred prompts, so they are dealt from a shuffled deck.
        self._openings = random.permutation(len(token_ids)) + token_ids.start
        # Slices of one list share its int objects, which makes a prompt many times cheaper than drawing it.
        self._pool: list[int] = random.randint(token_ids.start, token_ids.stop, POOL_TOKENS).tolist()
        self._seed, self._first = seed, first
        self.stop_token = token_ids[-1]  # Ends an answer early.

    def tokens(self, index: int, row: Row, history: Sequence[int] = ()) -> list[int]:
        """`history` is the turn before's prompt, and as much of its output as is known. The rest is made up."""
        prompt = list(history[: row.prompt_tokens])
        for segment in () if history else row.prefix:
            key = self._key(f"segment {segment.id}")
            self._extend(prompt, segment.tokens, key, opening=key >> 32)
        self._extend(prompt, row.prompt_tokens - len(prompt), self._key(f"row {index}"), opening=self._first + index)
        return prompt

    def text(self, index: int, row: Row) -> str:
        """A conversation opens with a tag, or a second round would find it in the server's prefix cache."""
        return f"{row.text}" if row.turn else f"[{self._key(f'row {index}') % 2**24:06x}] {row.text}"

    def inputs(self, index: int, row: Row, count: int) -> list[str] | list[list[int]]:
        """Return different inputs to embed, each like the row's prompt."""
        numbers = range(index * count, (index + 1) * count)
        if row.text is None:
            return [self.tokens(number, row) for number in numbers]
        return [self.text(number, row) for number in numbers]

    def _key(self, name: str) -> int:
        return xxh3_64_intdigest(f"{self._first} {name}".encode(), self._seed)

    def _extend(self, prompt: list[int], count: int, key: int, opening: int) -> None:
        end, start = len(prompt) + count, key % POOL_TOKENS
        if count > 0:
            prompt.append(int(self._openings[opening % len(self._openings)]))
        while (missing := end - len(prompt)) > 0:
            prompt += self._pool[start : start + missing]
            start = 0
