"""Translates the parameters that embeddings, rerank and score share."""

from typing import Annotated, Any, Literal

import msgspec

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.failures import Refusal
from ropeway.router.api.http.fields import Fields
from ropeway.router.api.http.settings import priority
from ropeway.router.requests.pooling_validation import MAX_INPUTS

OPTIONS = "model", "user", "prompt_name", "truncate_prompt_tokens", "truncation_side", "service_tier"
OPTION_NAMES = {"truncation.max_tokens": "truncate_prompt_tokens"}
# These are vLLM's. Each has the values that ask for nothing.
UNSUPPORTED: dict[str, list[Any]] = {"add_special_tokens": [True], "priority": [0], "request_id": []}
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**32 - 1)]


def add_options(request: api.EmbedRequest | api.RerankRequest, fields: Fields) -> None:
    request.priority = priority(fields) or api.PRIORITY_UNSPECIFIED
    if "prompt_name" in fields.raw:
        request.prompt_name = fields.get("prompt_name", str)
    side = fields.get("truncation_side", Literal["left", "right"])
    tokens = fields.get("truncate_prompt_tokens", Annotated[int, msgspec.Meta(ge=-1, le=2**32 - 1)])
    if tokens == 0:
        message = "truncate_prompt_tokens is 0; it takes 1 or more, or -1 for all that fit"
        raise Refusal(message, "truncate_prompt_tokens", "invalid_value")
    if tokens is not None:
        request.truncation.SetInParent()
        request.truncation.max_tokens = max(tokens, 0)
        if side:
            request.truncation.keep_end = side == "left"


def one_or_many(fields: Fields, name: str, kind: Any = str) -> list[Any]:
    """Read a parameter that is a string, or a list of `kind`."""
    fields.input(name)
    value = fields.get(name, str | Annotated[list[kind], msgspec.Meta(max_length=MAX_INPUTS)], bulk=True)
    return [value] if isinstance(value, str) else value
