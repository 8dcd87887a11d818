"""llama.cpp's own API, in which its sampler and its cache can be set for a fair comparison."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ropeway.loadtest.drivers.contract import Driver, Embedded, Inputs, OnOutput, Request, RequestFailed, Usage
from ropeway.loadtest.drivers.credentials import Credentials
from ropeway.loadtest.drivers.http import Http, connect_http
from ropeway.loadtest.drivers.openai import OpenAiDriver


class LlamaCppDriver:
    def __init__(self, http: Http) -> None:
        self._http = http
        self._openai = OpenAiDriver(http, root="/v1")  # Its own API takes no chat.

    async def describe(self) -> dict[str, str]:
        async with self._http.call("/props") as response:
            props = await response.json()
            return {"model": str(props["model_path"]), "build": str(props.get("build_info", ""))}

    async def generate(self, request: Request, on_output: OnOutput) -> Usage:
        if request.stop:
            raise RequestFailed("unsupported", "llama.cpp has no min_tokens, which --stop-share needs")
        if request.adapter:
            raise RequestFailed("unsupported", "llama.cpp does not choose an adapter by its name")
        if request.messages or request.json_schema:
            return await self._openai.generate(request, on_output)
        body = {
            "prompt": request.prompt,
            "n_predict": request.max_tokens,
            "ignore_eos": True,
            "stream": True,
            "temperature": 0,
            "samplers": ["top_k"],  # The default chain would spend time on filters that greedy decoding ignores.
            "top_k": 1,
            "cache_prompt": request.shares_prefix,
        }
        received = 0
        async with self._http.call("/completion", body, request.tenant) as response:
            async for line in response.content:
                if (event := self._http.event(line)) is None:
                    continue
                # No event is sent for a token that ends in mid-character, so only the running count is right.
                count = int(event["tokens_predicted"]) - received
                received += count
                on_output(count, [int(token) for token in event.get("tokens", ())], str(event.get("content", "")))
                if event["stop"]:
                    return Usage(int(event["tokens_evaluated"]), int(event["timings"]["cache_n"]), received)
        raise RequestFailed("bad_response", "the stream ended with no usage figures")

    async def embed(self, inputs: Inputs, tenant: str | None) -> Embedded:
        return await self._openai.embed(inputs, tenant)

    async def status(self, at: float) -> None:
        return None


@asynccontextmanager
async def connect_llama_cpp(url: str, credentials: Credentials) -> AsyncIterator[Driver]:
    async with connect_http(url, "llama.cpp's server", credentials) as http:
        yield LlamaCppDriver(http)
