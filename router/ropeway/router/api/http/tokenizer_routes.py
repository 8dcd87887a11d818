"""Answers the routes that only use the tokenizer: vLLM's /tokenize and /detokenize, and Anthropic's count of tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.json import encode

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.catalog import Catalog, Target
from ropeway.router.api.http.body import Body
from ropeway.router.api.http.completions.inputs import chat_input, check_token_count
from ropeway.router.api.http.completions.structure import add_tools
from ropeway.router.api.http.failures import Refusal, renaming
from ropeway.router.api.http.fields import BodyParser, Count, Fields
from ropeway.router.api.http.messages.parameters import read_count_request
from ropeway.router.api.http.prompt_options import CHAT_OPTION_NAMES, CHAT_OPTIONS
from ropeway.router.requests.model_text import ModelText

_TOKENIZE_PARSER = BodyParser(
    ("model", "prompt", "messages", "tools", "add_special_tokens", "return_token_strs", *CHAT_OPTIONS),
    unsupported={"chat_template": []},
)
_DETOKENIZE_PARSER = BodyParser(("model", "tokens"), unsupported={})


@dataclass(frozen=True)
class _Asked:
    model: str
    request: api.TokenizeRequest
    names: Mapping[str, str]  # The HTTP parameter for each gRPC field that goes by another name.
    wants_spellings: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)


class TokenizerRoutes:
    """Each public method reads a body, and returns the JSON of its answer. It may add to the response's `headers`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def count_tokens(self, body: Body, tenant: str, headers: dict[str, str]) -> bytes:
        asked = await body.read(_read_count, "messages", tenant)
        headers.update(asked.headers)
        ids, _ = await _token_ids(asked, self._catalog.route(asked.model, body), tenant)
        return encode({"input_tokens": len(ids)})

    async def tokenize(self, body: Body, tenant: str, headers: dict[str, str]) -> bytes:
        asked = await body.read(_read_tokenize, "prompt", tenant)
        target = self._catalog.route(asked.model, body)
        ids, text = await _token_ids(asked, target, tenant)
        spell = partial(_spellings, ids, text)
        spellings = await target.inference.intake.prepare(spell, len(ids), tenant) if asked.wants_spellings else None
        answer: dict[str, Any] = {
            "count": len(ids),
            "max_model_len": target.inference.info().max_context_tokens,
            "tokens": ids,
            "token_strs": spellings,
        }
        return encode(answer)

    async def detokenize(self, body: Body, tenant: str, headers: dict[str, str]) -> bytes:
        model, request = await body.read(_read_detokenize, "tokens", tenant)
        inference, request.adapter = self._catalog.route(model, body)
        with renaming({"token_ids": "tokens"}):
            response = await inference.detokenize(request, tenant)
        return encode({"prompt": response.text})


async def _token_ids(asked: _Asked, target: Target, tenant: str) -> tuple[list[int], ModelText]:
    text = await target.inference.text_of(target.adapter, tenant)
    with renaming(asked.names):
        return await target.inference.tokenize(asked.request, text, tenant), text


def _spellings(token_ids: list[int], text: ModelText) -> list[str]:
    """Return each token as the vocabulary spells it."""
    return [text.model.tokenizer.id_to_token(token) or "" for token in token_ids]


def _read_count(body: bytearray) -> _Asked:
    fields, conversation = read_count_request(body)
    request = _request(fields, chat=conversation.chat)
    return _Asked(fields.model(), request, conversation.names, headers=fields.unknown.headers)


def _read_tokenize(body: bytearray) -> _Asked:
    fields = _TOKENIZE_PARSER.parse(body)
    if ("prompt" in fields.raw) == ("messages" in fields.raw):
        raise Refusal("give either prompt or messages", "prompt", "invalid_value")
    names = {"chat": "messages", **CHAT_OPTION_NAMES}
    if "prompt" in fields.raw:
        request = _request(fields, prompt=fields.get("prompt", str, bulk=True))
    else:
        request = _request(fields, chat=chat_input(fields).chat)
        add_tools(request.chat, fields, names)
    return _Asked(fields.model(), request, names, fields.get("return_token_strs", bool, False))


def _read_detokenize(body: bytearray) -> tuple[str, api.DetokenizeRequest]:
    fields = _DETOKENIZE_PARSER.parse(body)
    check_token_count("tokens", fields.input("tokens"))
    return fields.model(), api.DetokenizeRequest(token_ids=fields.get("tokens", list[Count], bulk=True))


def _request(fields: Fields, prompt: str | None = None, chat: api.Chat | None = None) -> api.TokenizeRequest:
    return api.TokenizeRequest(prompt=prompt, chat=chat, add_special_tokens=fields.get("add_special_tokens", bool))
