"""Translates vLLM's parameters that shape a prompt or its answer's text. Every dialect takes them."""

from typing import Annotated

import msgspec

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.fields import Fields, json_text

REQUEST_OPTIONS = "truncate_prompt_tokens", "add_special_tokens", "skip_special_tokens", "cache_salt"
CHAT_OPTIONS = "add_generation_prompt", "continue_final_message", "chat_template_kwargs"
CHAT_OPTION_NAMES = {"chat.template_arguments": "chat_template_kwargs"}
_Length = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]


def add_request_options(request: api.GenerateRequest, fields: Fields) -> None:
    if fields.raw.keys().isdisjoint(REQUEST_OPTIONS):
        return
    options = api.GenerateRequest(
        truncate_prompt_tokens=fields.get("truncate_prompt_tokens", _Length),
        add_special_tokens=fields.get("add_special_tokens", bool),
        skip_special_tokens=fields.get("skip_special_tokens", bool),
        cache_salt=fields.get("cache_salt", str),
    )
    request.MergeFrom(options)


def add_chat_options(chat: api.Chat, fields: Fields) -> None:
    """Call this last, since `enable_thinking` among the template's variables overrides a dialect's own switch."""
    if "add_generation_prompt" in fields.raw:
        chat.add_generation_prompt = fields.get("add_generation_prompt", bool)
    if "continue_final_message" in fields.raw:
        chat.continue_final_message = fields.get("continue_final_message", bool)
    variables = fields.get("chat_template_kwargs", dict[str, msgspec.Raw], {})
    if "enable_thinking" in variables:
        raw = variables.pop("enable_thinking")
        enable_thinking = fields.decode("chat_template_kwargs.enable_thinking", raw, bool | None)
        if enable_thinking is not None:
            chat.enable_thinking = enable_thinking
    if variables:
        chat.template_arguments = json_text("chat_template_kwargs", msgspec.json.encode(variables))
