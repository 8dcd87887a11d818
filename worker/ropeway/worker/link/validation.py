"""Checks a router's request before it is queued. Kernels check no bounds, so nothing that indexes memory is trusted."""

from itertools import chain

from ropeway.fairness.queue import PRIORITIES
from ropeway.kernels.sampling import MAX_TOP_LOGPROBS
from ropeway.worker.scheduling.sequence import Request, Sampling, Scoring


def validate(request: Request, waited_seconds: float, max_context_tokens: int) -> None:
    """Raise ValueError for a request that this worker can never run."""
    if not request.prompt or len(request.output) >= request.max_tokens:
        raise ValueError("the request has no prompt, or no token left to generate")
    if len(request.prompt) + request.max_tokens > max_context_tokens:
        raise ValueError(
            f"a prompt of {len(request.prompt)} tokens and stopping.max_tokens of {request.max_tokens} "
            f"exceed the worker's context of {max_context_tokens}"
        )

    sampling = request.sampling
    highest_id = max(chain(request.prompt, request.output, request.stop_token_ids, sampling.logit_bias))
    if highest_id >= sampling.vocab_size:
        raise ValueError(f"the token id {highest_id} is outside the model's vocabulary of {sampling.vocab_size}")
    if not _in_range(sampling):
        raise ValueError("a sampling setting is out of range")
    if request.scoring is not None:
        _validate_scoring(request.scoring, len(request.prompt))

    scheduling = request.scheduling
    if not (scheduling.priority in PRIORITIES and 1e-6 <= scheduling.weight <= 1e6 and 0 <= waited_seconds < 1e9):
        raise ValueError("the request's priority, weight or wait is out of range")


def _validate_scoring(scoring: Scoring, prompt_tokens: int) -> None:
    if not 1 <= scoring.start < prompt_tokens:
        raise ValueError(
            f"scoring.start is {scoring.start}, but must be at least 1 and below the prompt's length of {prompt_tokens}"
        )
    if scoring.top_logprobs > MAX_TOP_LOGPROBS:
        raise ValueError(f"scoring.top_logprobs is {scoring.top_logprobs}, but the most is {MAX_TOP_LOGPROBS}")


def _in_range(sampling: Sampling) -> bool:
    """Return whether the settings keep the sampler's weights between 0 and 1. NaN fails every comparison.

    These bounds are looser than the router's, which are the ones that callers see.
    """
    offsets = (sampling.presence_penalty, sampling.frequency_penalty, *sampling.logit_bias.values())
    return (
        0 <= sampling.temperature <= 1e6
        and 0 <= sampling.top_p <= 1
        and 0 <= sampling.min_p <= 1
        and 1e-6 <= sampling.repetition_penalty <= 1e6
        and all(abs(offset) <= 1e6 for offset in offsets)
        and (sampling.top_logprobs or 0) <= MAX_TOP_LOGPROBS
    )
