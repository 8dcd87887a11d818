"""The host's side of sampling: a request's settings go into its slot, and results come back."""

from collections.abc import Sequence

import numpy as np
import torch

from ropeway.kernels.sampling import IN_PROMPT, ONCE_IN_OUTPUT, STOPS, FloatParam, IntParam, Sampled, SamplingTable
from ropeway.worker.execution.scorer import ScoredRows
from ropeway.worker.execution.transfer import download, upload_into, upload_together
from ropeway.worker.scheduling.outputs import Logprobs, SpanLogprobs
from ropeway.worker.scheduling.sequence import Key, Request, Sampling


def load_sampling_settings(table: SamplingTable, admitted: Sequence[tuple[int, Request]]) -> None:
    """A slot is rebuilt from the request: penalties survive preemption, and nothing of the last holder remains."""
    settings = [
        torch.tensor([slot for slot, _ in admitted], dtype=torch.int64),
        torch.tensor([_int_params(request) for _, request in admitted], dtype=torch.int64),
        torch.tensor([_float_params(request) for _, request in admitted], dtype=torch.float32),
    ]
    slots, int_params, float_params = upload_together(settings, table.float_params.device)
    table.int_params[slots] = int_params
    table.float_params[slots] = float_params
    for slot, request in admitted:
        if is_adjusted(request):
            vocab = table.token_stats.shape[1]
            token_stats = np.bincount(np.array(request.output, dtype=np.int64), minlength=vocab) * ONCE_IN_OUTPUT
            token_stats[list(request.prompt)] |= IN_PROMPT
            token_stats[list(request.stop_token_ids)] |= STOPS
            bias = np.zeros(vocab, dtype=np.float32)
            bias[list(request.sampling.logit_bias)] = list(request.sampling.logit_bias.values())
            upload_into(table.token_stats[slot], token_stats)
            upload_into(table.bias[slot], bias)


def make_greedy(table: SamplingTable, slots: int, vocab_size: int) -> None:
    """Let the first slots sample greedily, which is all that padding and the warm-up need."""
    greedy = Request(key=Key(b"", 0), prompt=(0,), max_tokens=1, sampling=Sampling(vocab_size))
    load_sampling_settings(table, [(slot, greedy) for slot in range(slots)])


def is_adjusted(request: Request) -> bool:
    """Return whether the request's slot needs its `token_stats` and `bias`."""
    s = request.sampling
    penalised = s.repetition_penalty != 1 or s.presence_penalty or s.frequency_penalty
    return bool(penalised or s.logit_bias or (request.stop_token_ids and request.min_tokens > len(request.output)))


def _float_params(request: Request) -> list[float]:
    return [getattr(request.sampling, column.name.lower()) for column in FloatParam]


def _int_params(request: Request) -> list[int]:
    s = request.sampling
    values = {
        IntParam.SEED: s.seed - 2**64 if s.seed >= 2**63 else s.seed,
        IntParam.TOP_K: s.top_k,
        IntParam.VOCAB_SIZE: s.vocab_size,
        IntParam.PROMPT_TOKENS: len(request.prompt),
        IntParam.MIN_TOKENS: request.min_tokens,
        IntParam.TOP_LOGPROBS: -1 if s.top_logprobs is None else s.top_logprobs,
        IntParam.ADJUSTED: is_adjusted(request),
    }
    return [values[column] for column in IntParam]


class Result:
    """An iteration's samples and scores, on their way to the host."""

    def __init__(self, sampled: Sampled, rows: int, scored: ScoredRows | None = None) -> None:
        self._scored = scored
        self._host = Sampled(download(sampled.packed[:rows]))
        self._arrived = torch.cuda.current_stream().record_event() if sampled.packed.is_cuda else None

    def has_arrived(self) -> bool:
        """Return whether the iteration has ended, without waiting for it."""
        return self._arrived is None or self._arrived.query()

    def tokens(self) -> list[int]:
        """Waits for the iteration to end."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.tokens.tolist()

    def logprobs(self, row: int, top: int) -> Logprobs:
        host = self._host
        return Logprobs(
            float(host.logprobs[row]), host.top_ids[row, :top].tolist(), host.top_logprobs[row, :top].tolist()
        )

    def scores(self, span: int) -> SpanLogprobs:
        assert self._scored is not None
        return self._scored.of_span(span)
