"""Measurements on real servers, which differ in one flag and take turns."""

import asyncio
import itertools
import random
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

import grpc
import numpy as np

from ropeway.loadtest.drivers.ropeway import DIRECT
from ropeway.loadtest.launch import served
from ropeway.protos import inference_pb2 as api
from ropeway.protos.inference_pb2_grpc import InferenceStub

Figures = dict[str, float]


@dataclass(frozen=True)
class Bench:
    model: str
    flags: tuple[str, ...]
    rounds: int
    scale: float  # Of every prompt's length.
    chance: random.Random = field(default_factory=lambda: random.Random(0))

    def prompt(self, tokens: int) -> list[int]:
        return [self.chance.randrange(100, 250) for _ in range(max(1, round(tokens * self.scale)))]

    @asynccontextmanager
    async def servers(self, *variants: Sequence[str]) -> AsyncIterator[list[InferenceStub]]:
        async with AsyncExitStack() as stack:
            stubs = []
            for flags in variants:
                address = stack.enter_context(served(self.model, [*self.flags, *flags]))
                channel = await stack.enter_async_context(grpc.aio.insecure_channel(address, DIRECT))
                stubs.append(InferenceStub(channel))
                await Call().run(stubs[-1], self.prompt(32), 8)
            yield stubs


@dataclass
class Call:
    scored: bool = False  # Whether it asks for its tokens' log-probabilities.
    sent: float = 0.0
    times: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    preemptions: int = 0
    migrations: int = 0
    cached_tokens: int = 0

    async def run(self, stub: InferenceStub, prompt: list[int], tokens: int, adapter: str = "") -> "Call":
        self.sent = time.perf_counter()
        request = api.GenerateRequest(
            prompt_tokens=api.TokenIds(ids=prompt),
            sampling=api.Sampling(temperature=0, repetition_penalty=1),
            stopping=api.Stopping(max_tokens=tokens, ignore_eos=True),
            speculate=False,  # The prompts are random.
            adapter=adapter,
            top_logprobs=0 if self.scored else None,
        )
        async for response in stub.Generate(request):
            self.times.append(time.perf_counter())
            self.tokens += response.token_ids
            self.logprobs += [each.logprob for each in response.logprobs]
            self.preemptions += response.finish.timings.preemptions
            self.migrations += response.finish.timings.migrations
            self.cached_tokens += response.finish.usage.cached_prompt_tokens
        return self

    @property
    def first_token(self) -> float:
        return self.times[0] - self.sent


async def together(
    stub: InferenceStub, prompts: list[list[int]], tokens: int, scored: bool = False
) -> tuple[float, list[Call]]:
    began = time.perf_counter()
    calls = await asyncio.gather(*(Call(scored).run(stub, prompt, tokens) for prompt in prompts))
    return time.perf_counter() - began, calls


async def prefix(bench: Bench) -> Figures:
    """A 1,000-token prompt sent twice, and 8 prompts at once that share 1,000 tokens."""
    again, shared = np.zeros((2, 2, bench.rounds))
    async with bench.servers([], ["--no-prefix-cache"]) as stubs:
        for turn in range(bench.rounds):
            once, common = bench.prompt(1000), bench.prompt(1000)
            alike = [common + bench.prompt(16) for _ in range(8)]
            for side in (0, 1) if turn % 2 else (1, 0):
                await Call().run(stubs[side], once, 1)
                again[side, turn] = (await Call().run(stubs[side], once, 1)).first_token
                shared[side, turn], _ = await together(stubs[side], alike, 1)
    figures: Figures = {}
    for name, (on, off) in {"repeated prompt": again, "one prefix": shared}.items():
        figures |= {f"{name}, on, ms": 1000 * median(on), f"{name}, off, ms": 1000 * median(off)}
        figures[f"{name}, off / on"] = median(off / on)
    return figures


async def preemption(bench: Bench) -> Figures:
    """16 requests of 128 tokens in and 256 out, in a pool that holds a quarter of that."""
    tokens = round(256 * bench.scale)
    small = f"--kv-cache-tokens={4 * (round(128 * bench.scale) + tokens)}"
    variants = {"ample pool": [], "recompute": [small], "swap": [small, "--preemption=swap"]}
    seconds, preempted, changed = np.zeros((3, len(variants), bench.rounds))
    async with bench.servers(*variants.values()) as stubs:
        for turn in range(bench.rounds):
            prompts, answers = [bench.prompt(128) for _ in range(16)], []
            for side, stub in enumerate(stubs):
                seconds[side, turn], calls = await together(stub, prompts, tokens)
                answers.append([call.tokens for call in calls])
                preempted[side, turn] = sum(call.preemptions for call in calls)
                changed[side, turn] = sum(a != b for a, b in zip(answers[0], answers[-1], strict=True))
    figures: Figures = {}
    for side, name in enumerate(variants):
        figures[f"{name}, tokens/s"] = 16 * tokens / median(seconds[side])
        figures |= {f"{name}, preemptions": median(preempted[side]), f"{name}, changed answers": changed[side].sum()}
    return figures


async def ranks(bench: Bench) -> Figures:
    """One request of 32 tokens in and 32 out, with the model split among 1, 2 and 4 ranks."""
    sizes, tokens = (1, 2, 4), 32
    seconds, changed = np.zeros((2, len(sizes), bench.rounds))
    async with bench.servers(*([f"--tensor-parallel-size={size}"] for size in sizes)) as stubs:
        for turn in range(bench.rounds):
            prompt, answers = bench.prompt(tokens), []
            for side, stub in enumerate(stubs):
                seconds[side, turn], (call,) = await together(stub, [prompt], tokens)
                answers.append(call.tokens)
                changed[side, turn] = answers[-1] != answers[0]
    figures: Figures = {"1 rank, tokens/s": tokens / median(seconds[0]), "changed answers": changed.sum()}
    return figures | {f"{size} ranks / 1": median(seconds[0] / seconds[sizes.index(size)]) for size in sizes[1:]}


async def target(bench: Bench) -> Figures:
    """A 4,000-token prompt arrives while 8 streams decode. The target is twice their undisturbed gap."""
    rounds = []
    async with bench.servers(["--max-num-batched-tokens=4096"]) as (whole,):
        for turn in range(bench.rounds):
            unchunked = await _disturb(bench, whole)
            goal = 2 * unchunked.usual_gap  # Afresh in each round, since the machine drifts.
            async with bench.servers([f"--target-itl-ms={1000 * goal}"]) as (stub,):
                paced = await _disturb(bench, stub)
            rounds.append(
                {
                    "target, ms": 1000 * goal,
                    "undisturbed, p99 gap / median gap": unchunked.usual_p99 / unchunked.usual_gap,
                    "unchunked, p99 gap, ms": 1000 * unchunked.p99,
                    "unchunked, first token, ms": 1000 * unchunked.first_token,
                    "with the target, p99 gap, ms": 1000 * paced.p99,
                    "with the target, first token, ms": 1000 * paced.first_token,
                    "p99 gap / target": paced.p99 / goal,
                    "first token / unchunked": paced.first_token / unchunked.first_token,
                }
            )
            print(f"Round {turn + 1}:", *(f"{value:.2f}" for value in rounds[-1].values()), file=sys.stderr)
    return {name: median(each[name] for each in rounds) for name in rounds[0]}


class _Disturbance(NamedTuple):
    usual_gap: float
    usual_p99: float
    p99: float  # Of the gaps that overlap the prefill.
    first_token: float


async def _disturb(bench: Bench, stub: InferenceStub) -> _Disturbance:
    streams, prompt = [Call() for _ in range(8)], bench.prompt(4000)
    room = (await stub.GetModelInfo(api.GetModelInfoRequest())).max_context_tokens - 64
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(stream.run(stub, bench.prompt(64), room)) for stream in streams]

        async def until(count: int, since: float) -> None:
            while any(len(each.times) < count or each.times[-count] < since for each in streams):  # noqa: ASYNC110
                await asyncio.sleep(0.05)

        await until(120, since=0.0)
        long = await Call().run(stub, prompt, 1)
        await until(1, since=long.times[0])
        for task in tasks:
            task.cancel()
    gaps = [pair for stream in streams for pair in itertools.pairwise(stream.times)]
    all_decoding = max(stream.times[0] for stream in streams)
    before = [end - start for start, end in gaps if all_decoding < start and end < long.sent]
    during = [end - start for start, end in gaps if long.sent < end and start < long.times[0]]
    usual_p99, p99 = (float(np.percentile(each, 99, method="inverted_cdf")) for each in (before, during))
    return _Disturbance(median(before), usual_p99, p99, long.first_token)
