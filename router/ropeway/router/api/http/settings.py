"""Translates the parameters that several dialects share. Only types are checked here: ranges are left to validation."""

from typing import Annotated, Literal

import msgspec

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.failures import Refusal
from ropeway.router.api.http.fields import Count, Fields

_FLOATS = "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
SAMPLING_NAMES = (*_FLOATS, "top_k", "seed", "logit_bias")
OPENAI_LABELS = (  # These cannot change an answer.
    *("model", "user", "safety_identifier", "metadata", "store"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
TOOL_MODES = {
    "auto": api.ToolChoice.MODE_AUTO,
    "none": api.ToolChoice.MODE_NONE,
    "required": api.ToolChoice.MODE_REQUIRED,
}
ToolMode = Literal["auto", "none", "required"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_PRIORITIES = {"flex": api.PRIORITY_LOW, "priority": api.PRIORITY_HIGH, "fast": api.PRIORITY_HIGH}
_Tier = Literal["auto", "default", "scale", "flex", "priority", "fast"]


def sampling(fields: Fields) -> api.Sampling:
    top_k = fields.get("top_k", Annotated[int, msgspec.Meta(ge=-1, le=2**32 - 1)])
    seed = fields.get("seed", int)
    if seed is not None and seed >= 2**64:
        raise Refusal(f"seed is too high; the limit is {2**64 - 1}", "seed", "invalid_value")
    return api.Sampling(
        top_k=None if top_k is None else max(top_k, 0),  # vLLM's clients spell "no limit" as -1.
        seed=None if seed is None else seed % 2**64,
        logit_bias=fields.get("logit_bias", dict[Count, float]),
        **{name: fields.get(name, float) for name in _FLOATS},
    )


def priority(fields: Fields) -> api.Priority | None:
    """Return the priority of OpenAI's `service_tier`."""
    return _PRIORITIES.get(fields.get("service_tier", _Tier))
