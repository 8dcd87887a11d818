"""Translates OpenAI's /v1/embeddings into an Embed, and its vectors into the answer."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from msgspec.json import encode

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.held_bytes import Holding
from ropeway.router.api.http.completions.inputs import check_token_count
from ropeway.router.api.http.failures import Refusal, renaming
from ropeway.router.api.http.fields import BodyParser, Count, Fields
from ropeway.router.api.http.pooling.options import (
    OPTION_NAMES,
    OPTIONS,
    UNSUPPORTED,
    Positive,
    add_options,
    one_or_many,
)
from ropeway.router.api.inference import Inference
from ropeway.router.api.pooler import Pooled, in_turns
from ropeway.router.requests.call import Call
from ropeway.router.requests.pooled_results import Vector
from ropeway.router.requests.pooling_validation import MAX_INPUTS

_PARSER = BodyParser(
    ("input", "encoding_format", "dimensions", *OPTIONS),
    UNSUPPORTED | {"messages": [], "embed_dtype": ["float32"], "endianness": ["native", "little"]},
)
_NAMES = {"texts": "input", "token_ids": "input", **OPTION_NAMES}
_IDS = re.compile(rb"\[\s*(?:(\[)|[-\d])")


@dataclass(frozen=True)
class Embeddings:
    request: api.EmbedRequest
    base64: bool

    @classmethod
    def read(cls, body: bytearray) -> "Embeddings":
        fields = _PARSER.parse(body)
        request = api.EmbedRequest(model=fields.model(), dimensions=fields.get("dimensions", Positive))
        add_options(request, fields)
        _add_input(request, fields)
        return cls(request, fields.get("encoding_format", Literal["float", "base64"]) == "base64")

    async def answer(self, model: Inference, call: Call, holding: Holding, answer_id: str) -> AsyncIterator[bytes]:
        with renaming(_NAMES):
            pooled = await model.pooler_for(api.TASK_EMBED).embed(self.request, call, holding)
        return self._json(pooled, model.name)

    async def _json(self, pooled: Pooled[Vector], model: str) -> AsyncIterator[bytes]:
        """Yield the answer in pieces, since as text it may be many times the size of its vectors."""
        usage = {"prompt_tokens": pooled.prompt_tokens, "total_tokens": pooled.prompt_tokens}
        head = encode({"object": "list", "model": model, "system_fingerprint": pooled.fingerprint, "usage": usage})
        async for start, rows in in_turns(pooled.values):
            entries = [
                # msgspec writes bytes in base64.
                {"object": "embedding", "index": index, "embedding": row.tobytes() if self.base64 else row.tolist()}
                for index, row in enumerate(rows, start)
            ]
            before = b"," if start else head.removesuffix(b"}") + b',"data":['
            after = b"]}" if start + len(rows) == len(pooled.values) else b""
            yield before + encode(entries)[1:-1] + after


def _add_input(request: api.EmbedRequest, fields: Fields) -> None:
    raw = fields.input("input")
    match = _IDS.match(raw)
    if match is None:
        request.texts.extend(one_or_many(fields, "input"))
        return
    check_token_count("input", raw)
    if not match[1]:
        request.token_ids.add(ids=fields.get("input", list[Count], bulk=True))
        return
    if (count := raw.count(b"[") - 1) > MAX_INPUTS:
        raise Refusal(f"input has {count} entries; it takes 1 to {MAX_INPUTS}", "input", "invalid_value")
    for ids in fields.get("input", list[list[Count]], bulk=True):
        request.token_ids.add(ids=ids)
