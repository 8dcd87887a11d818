"""What callers see while every worker is replaced by one with other weights."""

import asyncio
import itertools
import os
import shutil
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Awaitable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import torch
from safetensors.torch import load_file, save_file

from ropeway.loadtest.benchmarks.features.scenarios import Bench, Figures
from ropeway.loadtest.drivers.ropeway import DIRECT
from ropeway.loadtest.launch import started
from ropeway.loadtest.target import TargetError
from ropeway.protos import inference_pb2 as api
from ropeway.protos.inference_pb2_grpc import InferenceStub
from ropeway.worker.settings import WorkerSettings

_ROPEWAY = sys.executable, "-P", "-m", "ropeway.cli"
_WORKERS = 2
_LONG_STREAMS, _LONG_TOKENS = 4, 3000
_SHORT_PROMPTS, _SHORT_TOKENS, _PAUSE_SECONDS = 8, 8, 0.5
_PROMPT_TOKENS = 32


@dataclass
class _Answer:
    prompt: tuple[int, ...]
    fingerprint: str = ""
    bits: list[tuple[int, float]] = field(default_factory=list)  # Each token, with its log-probability.
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    migrations: int = 0
    failed: bool = False


async def upgrade(bench: Bench) -> Figures:
    """Four answers of 3,000 tokens on two workers, with short requests 0.5 s apart. Returns the worst round."""
    rounds = []
    with tempfile.TemporaryDirectory() as root:
        _save_with_other_weights(Path(bench.model), Path(root, "new"))
        for _ in range(bench.rounds):
            with ExitStack() as stack:
                rounds.append(await _Round(bench, Path(root), stack).run())
            print(f"Round {len(rounds)}: {rounds[-1]}", file=sys.stderr)
    return max(rounds, key=lambda each: (each["failed requests"], each["changed answers"], each["worst delay, s"]))


class _Round:
    """Runs the same load before an upgrade and during one. The first run gives the answers and times to compare."""

    def __init__(self, bench: Bench, root: Path, stack: ExitStack) -> None:
        self._bench = bench
        self._root = root
        self._stack = stack
        self._addresses = [f"ipc://{root}/{index}" for index in range(2 * _WORKERS)]
        self._long = [tuple(bench.prompt(_PROMPT_TOKENS)) for _ in range(_LONG_STREAMS)]
        self._short = [tuple(bench.prompt(_PROMPT_TOKENS)) for _ in range(_SHORT_PROMPTS)]
        self._last_drain_seconds = 0.0
        self._stub: InferenceStub

    async def run(self) -> Figures:
        old = {address: self._start_worker(self._bench.model, address) for address in self._addresses[:_WORKERS]}
        command = [*_ROPEWAY, "router", self._bench.model, *(f"--worker-address={each}" for each in self._addresses)]
        command += ["--port=0", "--http-port=0", "--drain-timeout=0", "--log-level=info"]
        _, ready = self._stack.enter_context(started(command, ready=r"Ready on ([\d.]+:\d+)"))
        async with grpc.aio.insecure_channel(ready[1], DIRECT) as channel:
            self._stub = InferenceStub(channel)
            for address in old:
                await self._until_listed(address, True)
            await self._ask_all_short()  # This warms the workers up.
            long_before, short_before = await self._load(asyncio.sleep(0))
            references = [*long_before, *await self._ask_all_short()]
            long, short = await self._load(self._replace(old))
            references += await self._ask_all_short()

        expected = {(each.fingerprint, each.prompt): each.bits for each in references}
        answered = [each for each in long + short if not each.failed]
        worst_before = max(each.first_token_seconds for each in short_before)
        worst = max(each.first_token_seconds for each in short)
        return {
            "requests": len(long + short),
            "fingerprints that answered": len({each.fingerprint for each in answered}),
            "shortest long answer, s": min(each.seconds for each in long),
            "streams handed over": sum(each.migrations for each in long),
            "last worker's drain, s": self._last_drain_seconds,
            "failed requests": len(long + short) - len(answered),
            "changed answers": sum(each.bits != expected.get((each.fingerprint, each.prompt)) for each in answered),
            "worst first token before, s": worst_before,
            "worst first token during, s": worst,
            "worst delay, s": worst - worst_before,
        }

    async def _load(self, meanwhile: Awaitable[None]) -> tuple[list[_Answer], list[_Answer]]:
        """Send short requests until the long ones and `meanwhile` have ended."""
        tokens = round(_LONG_TOKENS * self._bench.scale)
        long = asyncio.gather(*(self._ask(prompt, tokens) for prompt in self._long))
        everything = asyncio.gather(long, meanwhile)
        short: list[_Answer] = []
        prompts = itertools.cycle(self._short)
        while not (short and everything.done()):
            await asyncio.sleep(_PAUSE_SECONDS * self._bench.scale)
            short.append(await self._ask(next(prompts), _SHORT_TOKENS))
        await everything
        return long.result(), short

    async def _replace(self, old: dict[str, int]) -> None:
        """Replace the workers in turn, as a rollout with a surge of one does."""
        for (address, pid), successor in zip(old.items(), self._addresses[_WORKERS:], strict=True):
            await asyncio.to_thread(self._start_worker, str(self._root / "new"), successor)
            await self._until_listed(successor, True)
            os.kill(pid, signal.SIGTERM)
            began = time.perf_counter()
            await self._until_listed(address, False)
            self._last_drain_seconds = time.perf_counter() - began

    def _start_worker(self, model: str, address: str) -> int:
        command = [*_ROPEWAY, "worker", model, f"--drain-timeout={WorkerSettings.drain_timeout * self._bench.scale}"]
        command += [*self._bench.flags, f"--listen={address}", "--log-level=info"]
        pid, _ = self._stack.enter_context(started(command, ready="Listening for routers"))
        return pid

    async def _until_listed(self, address: str, is_listed: bool) -> None:
        while True:
            status = await self._stub.GetStatus(api.GetStatusRequest())
            if refusal := status.refused_workers.get(address):
                raise TargetError(f"a worker is refused: {refusal}")
            if any(each.address == address for each in status.workers) == is_listed:
                return
            await asyncio.sleep(0.1)

    async def _ask_all_short(self) -> list[_Answer]:
        return await asyncio.gather(*(self._ask(prompt, _SHORT_TOKENS) for prompt in self._short))

    async def _ask(self, prompt: tuple[int, ...], tokens: int) -> _Answer:
        request = api.GenerateRequest(
            prompt_tokens=api.TokenIds(ids=prompt),
            sampling=api.Sampling(temperature=1, seed=0),
            stopping=api.Stopping(max_tokens=tokens, ignore_eos=True),
            top_logprobs=0,
            speculate=False,
            cache_salt=uuid.uuid4().hex,  # The prompts repeat, but each must be computed.
        )
        answer = _Answer(prompt)
        sent = time.perf_counter()
        try:
            async for response in self._stub.Generate(request):
                answer.seconds = time.perf_counter() - sent
                answer.first_token_seconds = answer.first_token_seconds or answer.seconds
                answer.fingerprint += response.fingerprint
                answer.bits += zip(response.token_ids, (each.logprob for each in response.logprobs), strict=True)
                answer.migrations += response.finish.timings.migrations
        except grpc.aio.AioRpcError as error:
            print(f"A request failed: {error.details()}", file=sys.stderr)
            answer.failed = True
        return answer


def _save_with_other_weights(model: Path, folder: Path) -> None:
    """Copy the model, with about 1% of noise in each matrix of floats."""
    if not model.is_dir():
        raise TargetError("upgrade needs a folder for --model")
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    generator = torch.Generator().manual_seed(0)
    for path in model.glob("*.safetensors"):
        tensors = load_file(path)
        for name, tensor in tensors.items():
            if tensor.ndim == 2 and tensor.is_floating_point():
                noise = 1 + 0.01 * torch.randn(tensor.shape, generator=generator)
                tensors[name] = (tensor.float() * noise).to(tensor.dtype)
        save_file(tensors, folder / path.name, metadata={"format": "pt"})
