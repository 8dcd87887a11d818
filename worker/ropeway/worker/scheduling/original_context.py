"""Keeps LongRoPE's two sets of factors apart."""

from dataclasses import dataclass

from ropeway.worker.scheduling.sequence import Request, Sequence


@dataclass(frozen=True)
class OriginalContext:
    """A sequence of up to `tokens` tokens rotates by the short factors, and a longer one by the long factors.

    The choice holds for all of a sequence's positions. So one that passes this length is computed again from its start,
    and each token still depends only on those before it.
    """

    tokens: int

    def holds(self, request: Request) -> bool:
        """Return whether the sequence that this request begins has the short factors."""
        return request.prefill_tokens <= self.tokens

    def confine(self, sequence: Sequence) -> None:
        """Let no token or draft of a sequence with the short factors be planned past the original context."""
        if self.holds(sequence.request):
            sequence.last_position = min(sequence.last_position, self.tokens)
