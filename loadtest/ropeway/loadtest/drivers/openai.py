"""Any server with OpenAI's streaming completions and chat API, or its embeddings."""

import base64
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np

from ropeway.loadtest.drivers.contract import (
    STOP_BIAS,
    Driver,
    Embedded,
    Inputs,
    OnOutput,
    Request,
    RequestFailed,
    Usage,
)
from ropeway.loadtest.drivers.credentials import Credentials
from ropeway.loadtest.drivers.http import Http, connect_http


class OpenAiDriver:
    def __init__(self, http: Http, model: str = "", root: str = "") -> None:
        self._http, self._model, self._root = http, model, root

    async def describe(self) -> dict[str, str]:
        if not self._model:
            async with self._http.call(f"{self._root}/models") as response:
                self._model = str((await response.json(content_type=None))["data"][0]["id"])
        return {"model": self._model}

    async def generate(self, request: Request, on_output: OnOutput) -> Usage:
        path = f"{self._root}/chat/completions" if request.messages else f"{self._root}/completions"
        usage, received, counted_messages = None, 0, False
        async with self._http.call(path, self._body(request), request.tenant, request.speculate) as response:
            async for line in response.content:
                if (event := self._http.event(line)) is None:
                    continue
                choice = (event.get("choices") or [{}])[0]
                text, ids = _text(choice), [int(token) for token in choice.get("token_ids") or ()]
                usage = event.get("usage") or usage
                if event.get("usage") and not counted_messages:
                    count = int(event["usage"]["completion_tokens"]) - received
                else:
                    count = len(ids) or int(bool(text))
                    counted_messages |= bool(text and not ids)
                received += count
                on_output(count, ids, text)
            if usage is None:
                raise RequestFailed("bad_response", "the stream ended with no usage figures")
            cached = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
            prompt, output = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
            return Usage(prompt, cached, output, counted_messages=counted_messages)

    async def embed(self, inputs: Inputs, tenant: str | None) -> Embedded:
        body = {"model": self._model, "input": inputs, "encoding_format": "base64"}
        async with self._http.call(f"{self._root}/embeddings", body, tenant) as response:
            answer = await response.json(content_type=None)
            entries = sorted(answer["data"], key=lambda entry: entry["index"])
            return Embedded([_vector(entry["embedding"]) for entry in entries], int(answer["usage"]["prompt_tokens"]))

    async def status(self, at: float) -> None:
        return None

    def _body(self, request: Request) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": request.adapter or self._model,
            **({"messages": request.messages} if request.messages else {"prompt": request.prompt}),
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "repetition_penalty": 1,
            "ignore_eos": not request.json_schema,
            "stream": True,
            # The second asks for a running count in every message, from servers that know it.
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        if request.shares_prefix and request.prompt:
            body["return_token_ids"] = True  # For the next turn's prompt.
        if request.json_schema:
            form = {"name": "answer", "schema": json.loads(request.json_schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        if request.cache_salt:
            body["cache_salt"] = request.cache_salt
        if request.stop:
            length, token = request.stop
            body |= {"min_tokens": length - 1, "stop_token_ids": [token], "logit_bias": {token: STOP_BIAS}}
        return body


def _vector(embedding: str | list[float]) -> bytes:
    """Some servers send numbers whatever they are asked for."""
    return base64.b64decode(embedding) if isinstance(embedding, str) else np.asarray(embedding, "<f4").tobytes()


def _text(choice: dict[str, Any]) -> str:
    delta = choice.get("delta") or {}
    return str(
        choice.get("text") or delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning") or ""
    )


@asynccontextmanager
async def connect_openai(address: str, credentials: Credentials) -> AsyncIterator[Driver]:
    url, _, model = address.partition("#")
    async with connect_http(url, "an OpenAI-compatible server", credentials) as http:
        yield OpenAiDriver(http, model)
