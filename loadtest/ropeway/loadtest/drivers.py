"""Drivers: one request, sent in a server's own protocol. Timing and checking are left to the caller."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import aiohttp
import grpc

from ropeway.loadtest.prompts import Request
from ropeway.protos import inference_pb2 as pb
from ropeway.protos.inference_pb2_grpc import InferenceStub


class RequestFailed(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        # The detail may be a server's own text, and is bound for one line of a terminal.
        super().__init__("".join(c if c.isprintable() else " " for c in detail[:300]).strip())
        self.kind = kind


@dataclass(frozen=True, slots=True)
class Usage:
    """A request's token counts, as the server reports them."""

    prompt_tokens: int
    cached_prompt_tokens: int
    output_tokens: int


class Driver(Protocol):
    """Both methods raise RequestFailed for whatever the server or the network does wrong."""

    async def describe(self) -> dict[str, str]:
        """Return what the server says that it is running."""

    async def generate(self, request: Request, on_tokens: Callable[[int], None]) -> Usage:
        """Decode greedily to the full length, calling `on_tokens` with the number of new tokens in each message."""


class RopewayDriver:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._stub = InferenceStub(channel)

    async def describe(self) -> dict[str, str]:
        try:
            info = await self._stub.GetModelInfo(pb.GetModelInfoRequest())
        except grpc.aio.AioRpcError as error:
            raise _grpc_failure(error) from None
        return {"model": info.model, "fingerprint": info.fingerprint}

    async def generate(self, request: Request, on_tokens: Callable[[int], None]) -> Usage:
        message = pb.GenerateRequest(
            prompt_tokens=pb.TokenIds(ids=request.prompt),
            # Left unset, the penalty would come from the model's generation_config.json.
            sampling=pb.Sampling(temperature=0, repetition_penalty=1),
            stopping=pb.Stopping(max_tokens=request.output_tokens, ignore_eos=True),
        )
        last = pb.GenerateResponse()
        try:
            async for last in self._stub.Generate(message):
                on_tokens(len(last.token_ids))
        except grpc.aio.AioRpcError as error:
            raise _grpc_failure(error) from None
        if not last.HasField("finish"):
            raise RequestFailed("bad_response", "the stream ended with no usage figures")
        usage = last.finish.usage
        return Usage(usage.prompt_tokens, usage.cached_prompt_tokens, usage.output_tokens)


class LlamaCppDriver:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def describe(self) -> dict[str, str]:
        async with self._call("GET", "/props") as response:
            props = await response.json()
            return {"model": str(props["model_path"]), "build": str(props.get("build_info", ""))}

    async def generate(self, request: Request, on_tokens: Callable[[int], None]) -> Usage:
        body = {
            "prompt": request.prompt,
            "n_predict": request.output_tokens,
            "ignore_eos": True,
            "stream": True,
            "temperature": 0,
            "samplers": ["top_k"],  # The default chain would spend time on filters that greedy decoding ignores.
            "top_k": 1,
            "cache_prompt": False,
        }
        received = 0
        async with self._call("POST", "/completion", body) as response:
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                event = json.loads(line[5:].decode(errors="replace"))
                if "error" in event:
                    raise RequestFailed("stream_error", json.dumps(event["error"]))
                # No event is sent for a token that ends in mid-character, so only the running count is right.
                on_tokens(event["tokens_predicted"] - received)
                received = event["tokens_predicted"]
                if event["stop"]:
                    return Usage(event["tokens_evaluated"], event["timings"]["cache_n"], received)
        raise RequestFailed("bad_response", "the stream ended with no usage figures")

    @asynccontextmanager
    async def _call(self, method: str, path: str, body: Any = None) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, path, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise RequestFailed(f"http_{response.status}", await response.text(errors="replace"))
                yield response
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            raise RequestFailed("connection", str(error)) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError, LookupError, TypeError) as error:
            raise RequestFailed("bad_response", f"not an answer from llama.cpp's server: {error}") from None


@asynccontextmanager
async def connect_ropeway(address: str) -> AsyncIterator[Driver]:
    options = [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]  # Either would be measured as the server.
    async with grpc.aio.insecure_channel(address, options) as channel:
        yield RopewayDriver(channel)


@asynccontextmanager
async def connect_llama_cpp(url: str) -> AsyncIterator[Driver]:
    async with aiohttp.ClientSession(
        url,
        # The server polls each idle connection from a thread, which would take time from the next target's round.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=2**24,  # Bounds a line, and the last event repeats the whole prompt on one.
    ) as session:
        yield LlamaCppDriver(session)


def _grpc_failure(error: grpc.aio.AioRpcError) -> RequestFailed:
    return RequestFailed(f"grpc_{error.code().name.lower()}", error.details() or "")
