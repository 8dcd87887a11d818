"""The floods with which one tenant might stall another. Each runs in a process of its own, until it is killed."""

import asyncio
import itertools
import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import grpc
import uvloop

from ropeway.loadtest.drivers.ropeway import DIRECT
from ropeway.protos import inference_pb2 as api

_WORDS = json.dumps({"type": "string", "maxLength": 30_000, "pattern": r"^[\w ]+$"})
_AMBIGUOUS = "start: s\ns: s s | /[a-z ]/"
_BACKOFF_SECONDS = 0.05


@dataclass(frozen=True)
class Tokens:
    quote: list[int]
    words: list[int]  # They are lower-case, and each starts with a space.


@dataclass(frozen=True)
class Flood:
    request: Callable[[int, Tokens], api.GenerateRequest]  # It is given a number that no other call has.
    clients: int
    tenant: str | None = "flood"  # None sends no key.
    deadline: float | None = None
    is_always_new: bool = False  # Otherwise one request is sent again and again.


def _request(**fields: Any) -> api.GenerateRequest:
    if "chat" not in fields and "prompt_tokens" not in fields:
        fields.setdefault("prompt", "Go on: ")
    tokens = len(fields.get("resume_token_ids", ())) + 4
    return api.GenerateRequest(stopping=api.Stopping(max_tokens=tokens), **fields)


def _words(tokens: Tokens, count: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(tokens.words), count))


def _long_replay(number: int, tokens: Tokens) -> api.GenerateRequest:
    return _request(structured_output={"json_schema": _WORDS}, resume_token_ids=tokens.quote + _words(tokens, 3000))


def _endless_replay(number: int, tokens: Tokens) -> api.GenerateRequest:
    return _request(structured_output={"grammar": _AMBIGUOUS}, resume_token_ids=_words(tokens, 400))


def _with_tools(schemas: list[dict[str, Any]]) -> api.GenerateRequest:
    tools = [{"name": f"tool_{number}", "parameters": json.dumps(schema)} for number, schema in enumerate(schemas)]
    return _request(chat={"messages": [{"role": "user", "content": "hi"}], "tools": tools})


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _many_tools(number: int, tokens: Tokens) -> api.GenerateRequest:
    return _with_tools([_object({f"{name}_{n}": {"type": "string"} for name in "abcd"}) for n in range(1024)])


def _references(number: int, tokens: Tokens) -> api.GenerateRequest:
    definitions = {f"type_{n}": _object({f"field_{n}": {"type": "integer"}}) for n in range(800)}
    parts = {
        f"part_{part}": _object({f"item_{n}": {"$ref": f"#/$defs/type_{n}"} for n in range(part, 800, 20)})
        for part in range(20)
    }
    return _with_tools([_object(parts) | {"$defs": definitions}])


def _large_message(number: int, tokens: Tokens) -> api.GenerateRequest:
    return _request(prompt="x" * 30_000_000)


def _new_schema(number: int, tokens: Tokens) -> api.GenerateRequest:
    properties = {f"property_{number}_{n}": {"type": "string", "maxLength": 50 + n} for n in range(3200)}
    return _request(structured_output={"json_schema": json.dumps(_object(properties))})


def _long_prompt(number: int, tokens: Tokens) -> api.GenerateRequest:
    return _request(prompt_tokens={"ids": _words(tokens, 100_000)}, cache_salt=str(number))


FLOODS = {
    "long replays": Flood(_long_replay, clients=4),
    "abandoned replays": Flood(_endless_replay, clients=1, tenant="limited", deadline=0.4),
    "1,024 tools": Flood(_many_tools, clients=32),
    "references": Flood(_references, clients=32),
    "30 MB messages, no key": Flood(_large_message, clients=40, tenant=None),
    "30 MB messages": Flood(_large_message, clients=40),
    "new schemas": Flood(_new_schema, clients=8, is_always_new=True),
    "100,000-token prompt": Flood(_long_prompt, clients=1, is_always_new=True),
    "cancelled calls": Flood(lambda number, tokens: _request(), clients=16, deadline=0.01),
}


def send(flood_name: str, address: str, keys: dict[str, str], tokens: Tokens, pipe: Connection) -> None:
    """Say on `pipe` when the flood begins. When anything comes back on it, reply with the count of each status."""
    flood = FLOODS[flood_name]
    numbers = itertools.count()
    first = flood.request(next(numbers), tokens).SerializeToString()
    headers = [("x-api-key", keys[flood.tenant])] if flood.tenant else []
    statuses: Counter[str] = Counter()

    async def client(channel: grpc.aio.Channel) -> None:
        generate: Any = channel.unary_stream("/ropeway.v1.Inference/Generate")
        while True:
            message = flood.request(next(numbers), tokens).SerializeToString() if flood.is_always_new else first
            call = generate(message, metadata=headers, timeout=flood.deadline)
            with suppress(grpc.aio.AioRpcError):
                async for _ in call:
                    pass
            statuses[(await call.code()).name] += 1
            await asyncio.sleep(_BACKOFF_SECONDS)

    async def run() -> None:
        async with grpc.aio.insecure_channel(address, DIRECT) as channel:
            clients = asyncio.gather(*(client(channel) for _ in range(flood.clients)))
            pipe.send(None)
            await asyncio.to_thread(pipe.recv)
            pipe.send(statuses)
            await clients

    uvloop.run(run())
