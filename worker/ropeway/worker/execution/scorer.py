"""Scores prompt tokens with the arithmetic that gives a sampled token its log-probability."""

from dataclasses import replace
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from ropeway.kernels.sampling import SAMPLED_WIDTH, IntParam, Sampled, SamplingTable
from ropeway.worker.execution.adapter_pool import AdapterPool
from ropeway.worker.execution.transfer import staging, upload
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.outputs import SpanLogprobs
from ropeway.worker.scheduling.plan import ScoredTokens

SLICE_ROWS = 128  # The most rows whose logits exist at once.


class ScoredRows:
    """An iteration's scores, which are whole once the device has passed the point at which they were launched."""

    def __init__(self, host: Sampled, spans: tuple[ScoredTokens, ...]) -> None:
        self._host = host
        self._spans = spans
        self._first_rows = [0, *accumulate(len(span.token_ids) for span in spans)]

    def of_span(self, number: int) -> SpanLogprobs:
        rows = slice(self._first_rows[number], self._first_rows[number + 1])
        top = self._spans[number].top_logprobs
        return SpanLogprobs(
            logprobs=self._host.logprobs[rows].tolist(),
            top_ids=self._host.top_ids[rows, :top].flatten().tolist(),
            top_logprobs=self._host.top_logprobs[rows, :top].flatten().tolist(),
        )


class Scorer:
    """Runs the head over slices of the hidden states, so that memory does not grow with a prompt's length."""

    def __init__(self, model: Decoder, table: SamplingTable, adapters: AdapterPool | None, added_tokens: int) -> None:
        self._model = model
        self._table = table
        self._adapters = adapters
        self._added_tokens = added_tokens

    def launch(self, spans: tuple[ScoredTokens, ...], hidden_states: Tensor) -> ScoredRows:
        """Start scoring the spans, whose rows lie end to end from the start of `hidden_states`."""
        kernels = self._model.kernels
        # Each span stands in for a slot, because a request may want other alternatives for its prompt than its output.
        table = replace(self._table, int_params=upload(_int_params(spans), torch.int64, kernels.device))
        lengths = [len(span.token_ids) for span in spans]
        slots = upload(np.repeat(np.arange(len(spans)), lengths), torch.int32, kernels.device)
        tokens = upload(list(chain.from_iterable(span.token_ids for span in spans)), torch.int32, kernels.device)

        host = staging((len(tokens), SAMPLED_WIDTH), torch.int32, kernels.device)
        for first in range(0, len(tokens), SLICE_ROWS):
            rows = slice(first, min(first + SLICE_ROWS, len(tokens)))
            lora = self._adapters.for_scoring(rows) if self._adapters else None
            logits = self._model.logits(hidden_states[rows], lora, self._added_tokens)
            scored = kernels.score(logits, table, slots[rows], tokens[rows])
            host[rows].copy_(scored.packed, non_blocking=True)
        return ScoredRows(Sampled(host), spans)


def _int_params(spans: tuple[ScoredTokens, ...]) -> Tensor:
    int_params = np.zeros((len(spans), len(IntParam)), dtype=np.int64)
    int_params[:, IntParam.VOCAB_SIZE] = [span.vocab_size for span in spans]
    int_params[:, IntParam.TOP_LOGPROBS] = [span.top_logprobs for span in spans]
    return torch.from_numpy(int_params)
