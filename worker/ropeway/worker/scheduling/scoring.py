"""Plans which prompt tokens an iteration scores. A token's score is its log-probability, given those before it."""

import math
from collections.abc import Iterable

from ropeway.worker.scheduling.outputs import Result, Scores
from ropeway.worker.scheduling.plan import ScoredTokens, Span
from ropeway.worker.scheduling.sequence import Sequence


def scored_tokens(sequences: Iterable[Sequence], chunks: list[Span], first_row: int) -> tuple[ScoredTokens, ...]:
    """Return the tokens that each sequence's chunk scores. The chunks lie end to end from `first_row` of the batch."""
    spans = []
    for sequence, chunk in zip(sequences, chunks, strict=True):
        request = sequence.request
        if request.scoring is not None:
            # A token is scored from the row of the one before it, so a chunk reaches one token past its own end.
            start = max(request.scoring.start, chunk.start + 1)
            token_ids = request.prompt[start : chunk.start + len(chunk.token_ids) + 1]
            row = first_row + start - 1 - chunk.start
            vocab_size = request.sampling.vocab_size
            top_logprobs = min(request.scoring.top_logprobs, vocab_size)
            if token_ids:
                spans.append(ScoredTokens(sequence.id, row, start, token_ids, top_logprobs, vocab_size))
        first_row += len(chunk.token_ids)
    return tuple(spans)


def commit_span(sequence: Sequence, span: ScoredTokens, result: Result, number: int) -> Scores | None:
    """Record that the plan's span of this number is scored. Return None if the model gave no usable logits."""
    values = result.scores(number)
    if any(map(math.isnan, values.logprobs)):
        return None
    sequence.scored_until = span.start + len(span.token_ids)
    return Scores(sequence.request.key, span.start, values)
