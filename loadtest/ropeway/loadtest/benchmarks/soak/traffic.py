"""Callers that finish, leave at any stage, run out of time or are refused, and that check every stream."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterable
from typing import TypeAlias

import grpc

from ropeway.loadtest.benchmarks.soak.connections import connect, cut_on_leaving
from ropeway.loadtest.benchmarks.soak.verdict import Observations
from ropeway.protos import inference_pb2 as pb
from ropeway.protos.inference_pb2_grpc import InferenceStub

Call: TypeAlias = "grpc.aio.UnaryStreamCall[pb.GenerateRequest, pb.GenerateResponse]"

TENANTS_FILE = """
[defaults]
tokens-per-second = 20000

[tenants.heavy]
weight = 3

[tenants.limited]
max-concurrency = 1
"""
_PLANS = {"finish": 10, "cancel soon": 3, "cancel mid-stream": 3, "disconnect": 1, "deadline": 2, "invalid": 1}
_EXPECTED_CODES = {"deadline": grpc.StatusCode.DEADLINE_EXCEEDED, "invalid": grpc.StatusCode.INVALID_ARGUMENT}
_STUCK_SECONDS, _BACKOFF_SECONDS = 120, 0.05
_SHARED_PREFIX = list(range(96))


class BrokenStream(Exception):
    pass


async def read(stream: AsyncIterable[pb.GenerateResponse], leave_after: int | None = None) -> pb.Finish | None:
    """Returns None if it left after that many tokens. Raises BrokenStream for what no caller should ever see."""
    tokens, finish = 0, None
    async for response in stream:
        if finish is not None:
            raise BrokenStream("a stream went on after its finish")
        if response.index != tokens:
            raise BrokenStream("a stream skipped or repeated tokens")
        tokens += len(response.token_ids)
        if response.HasField("finish"):
            finish = response.finish
        elif leave_after is not None and tokens >= leave_after:
            return None
    if finish is None:
        raise BrokenStream("a stream ended OK with no finish")
    if finish.usage.output_tokens != tokens:
        raise BrokenStream("a stream's usage differs from the tokens that it carried")
    return finish


class Caller:
    def __init__(self, address: str, seed: int, seen: Observations) -> None:
        self._address, self._random, self._seen = address, random.Random(seed), seen
        self._first_token_seconds = 0.1  # The last that it saw.

    async def run(self) -> None:
        """One request after another, until it is cancelled."""
        async with connect(self._address) as lasting:
            while True:
                [plan] = self._random.choices(list(_PLANS), list(_PLANS.values()))
                if plan == "disconnect":
                    async with cut_on_leaving(self._address) as channel:
                        call = await self._call(channel, plan)
                else:
                    call = await self._call(lasting, plan)
                call.cancel()

    async def _call(self, channel: grpc.aio.Channel, plan: str) -> Call:
        """Returns the call, which may still be open."""
        # In transit, queued, in prefill or decoding, whatever the speed of the model.
        request, moment = self._request(plan), self._random.uniform(0, 1.5 * self._first_token_seconds)
        timeout = moment if plan == "deadline" else _STUCK_SECONDS
        call: Call = InferenceStub(channel).Generate(request, timeout=timeout, metadata=[("x-tenant", self._tenant())])
        try:
            outcome = await self._follow(call, plan, moment, request.stopping.max_tokens)
            self._seen.events[outcome] += 1
        except BrokenStream as error:
            self._seen.faults[str(error)] += 1
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.RESOURCE_EXHAUSTED, _EXPECTED_CODES.get(plan)):
                self._seen.events[error.code().name] += 1
            else:  # One worker is always up, so not even UNAVAILABLE has an excuse.
                self._seen.faults[f"a call ended with {error.code().name}"] += 1
            await asyncio.sleep(_BACKOFF_SECONDS)
        except asyncio.CancelledError:
            call.cancel()
            raise
        return call

    async def _follow(self, call: Call, plan: str, moment: float, most: int) -> str:
        if plan == "cancel soon":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(moment):
                    await anext(aiter(call))
                return "cancelled at the first token"
            return "cancelled before a token"
        if plan == "finish":
            began = time.monotonic()
            await call.initial_metadata()  # It comes with the first token.
            self._first_token_seconds = time.monotonic() - began
        leaves = plan in ("cancel mid-stream", "disconnect")
        finish = await read(call, self._random.randint(1, most) if leaves else None)
        if finish is None:
            return "disconnected" if plan == "disconnect" else "cancelled mid-stream"
        self._seen.events["output tokens of finished streams"] += finish.usage.output_tokens
        return "finished"

    def _tenant(self) -> str:
        """Half of all requests come from a tenant that is never seen again."""
        if self._random.random() < 0.5:
            return f"once-{self._random.getrandbits(64):x}"
        return self._random.choice(["heavy", "limited", "a", "b", "c"])

    def _request(self, plan: str) -> pb.GenerateRequest:
        draw = self._random
        request = pb.GenerateRequest(
            sampling=draw.choice([pb.Sampling(temperature=0), pb.Sampling(top_p=0.9, repetition_penalty=1.1)]),
            stopping=pb.Stopping(max_tokens=draw.randint(1, 128), ignore_eos=True, stop=draw.choice([[], [], ["a"]])),
            priority=draw.choices([pb.PRIORITY_LOW, pb.PRIORITY_NORMAL, pb.PRIORITY_HIGH], [1, 18, 1])[0],
            top_logprobs=draw.choice([None, None, None, 2]),
        )
        if plan == "invalid":
            request.prompt = "word " * 600  # Long enough to be tokenized on a thread.
            request.stopping.max_tokens = 1 << 30
        elif draw.random() < 0.25:
            request.prompt = draw.randbytes(draw.randint(1, 100)).hex()
        else:
            request.prompt_tokens.ids.extend(
                [*draw.choice([[], _SHARED_PREFIX]), *draw.randbytes(draw.randint(1, 200))]
            )
        return request
