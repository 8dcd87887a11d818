"""Checks a router's request before it is queued. Kernels check no bounds, so nothing that indexes memory is trusted."""

from collections.abc import Iterable
from itertools import chain
from operator import le

from ropeway.fairness.queue import PRIORITIES
from ropeway.kernels.sampling import MAX_TOP_LOGPROBS
from ropeway.protos import inference_pb2, link_pb2
from ropeway.worker.scheduling.sequence import Pooling, Request, Sampling, Scoring


def validate(request: Request, waited_seconds: float, worker: link_pb2.Welcome) -> None:
    """Raise ValueError for a request that this worker can never run."""
    if worker.task == inference_pb2.TASK_GENERATE:
        _validate_generation(request, worker.max_context_tokens)
    else:
        _validate_pooling(request, worker.max_context_tokens)

    scheduling = request.scheduling
    if not (scheduling.priority in PRIORITIES and 1e-6 <= scheduling.weight <= 1e6 and 0 <= waited_seconds < 1e9):
        raise ValueError("the request's priority, weight or wait is out of range")


def _validate_generation(request: Request, max_context_tokens: int) -> None:
    if request.pooling:
        raise ValueError("the worker's model generates text, and cannot embed or score")
    if not request.prompt or len(request.output) >= request.max_tokens:
        raise ValueError("the request has no prompt, or no token left to generate")
    if len(request.prompt) + request.max_tokens > max_context_tokens:
        raise ValueError(
            f"a prompt of {len(request.prompt)} tokens and stopping.max_tokens of {request.max_tokens} "
            f"exceed the worker's context of {max_context_tokens}"
        )

    sampling = request.sampling
    _validate_ids(chain(request.prompt, request.output, request.stop_token_ids, sampling.logit_bias), sampling)
    if not _in_range(sampling):
        raise ValueError("a sampling setting is out of range")
    if request.scoring is not None:
        _validate_scoring(request.scoring, len(request.prompt))


def _validate_pooling(request: Request, max_context_tokens: int) -> None:
    pooling = request.pooling
    if not pooling or request.output or request.scoring or request.sampling.masked:
        raise ValueError("the worker's model embeds or scores, and cannot generate text")
    if not _divides(pooling, len(request.prompt)):
        raise ValueError("the inputs' lengths, segments and unpooled tokens do not fit the request's tokens")
    if (longest := max(pooling.lengths)) > max_context_tokens:
        raise ValueError(f"an input of {longest} tokens exceeds the worker's context of {max_context_tokens}")
    _validate_ids(request.prompt, request.sampling)


def _divides(pooling: Pooling, tokens: int) -> bool:
    """Return whether the inputs cover so many tokens, and each has at least one to pool."""
    lengths = pooling.lengths
    first_segments = pooling.first_segments or lengths
    return (
        sum(lengths) == tokens
        and pooling.unpooled_tokens < min(lengths, default=0)
        and len(first_segments) == len(lengths)
        and all(map(le, first_segments, lengths))
    )


def _validate_ids(token_ids: Iterable[int], sampling: Sampling) -> None:
    highest_id = max(token_ids)
    if highest_id >= sampling.vocab_size:
        raise ValueError(f"the token id {highest_id} is outside the model's vocabulary of {sampling.vocab_size}")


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
