"""Random prompts for a workload's lengths, made so that no prefix cache can help."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ropeway.loadtest.workload import Lengths


@dataclass(frozen=True, slots=True)
class Request:
    prompt: list[int]
    output_tokens: int


def random_requests(rows: Sequence[Lengths], token_ids: range, seed: int, first: int = 0) -> Iterator[Request]:
    """Yield a request for each row, numbered from `first`. A prompt depends only on its length, seed and number."""
    # Chance would repeat an opening token within a few hundred prompts, so they are dealt from a shuffled deck.
    openings = np.random.default_rng(seed).permutation(len(token_ids)) + token_ids.start

    def request(number: int, row: Lengths) -> Request:
        prompt = np.random.default_rng([number, seed]).integers(token_ids.start, token_ids.stop, row.prompt_tokens)
        prompt[0] = openings[number % len(openings)]
        return Request(prompt.tolist(), row.output_tokens)

    return (request(number, row) for number, row in enumerate(rows, start=first))
