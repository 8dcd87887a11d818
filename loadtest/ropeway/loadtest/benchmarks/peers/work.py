"""What a contender is given in a round, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Rows = Sequence[tuple[int, int]]  # Prompt and output tokens.


@dataclass(frozen=True)
class Lengths:
    """Random prompts, which share nothing."""

    rows: Rows
    clients: int

    @property
    def output_tokens(self) -> int:
        return sum(output for _, output in self.rows)

    @property
    def longest_context(self) -> int:
        return max(map(sum, self.rows))


@dataclass(frozen=True)
class Score:
    output_tokens: int
    seconds: float
    gap_p99: float | None
    cached_share: float = 0.0  # Of the prompts' tokens, by the server's own account.

    @property
    def tokens_per_second(self) -> float:
        return self.output_tokens / self.seconds


Run = Callable[[Any], Score]  # Every contender takes Lengths, and a server also takes an agent's Script.
