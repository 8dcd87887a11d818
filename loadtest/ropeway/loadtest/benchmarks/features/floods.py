"""A quiet tenant's first token, alone and beside each flood of another's.

The model has two small layers with random weights, so that what is timed is the server and not the model. Only its
tokenizer is real.
"""

import asyncio
import json
import multiprocessing
import re
import shutil
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from statistics import median

import grpc
import psutil
from huggingface_hub import hf_hub_download

from ropeway.loadtest.benchmarks.features import flood_traffic
from ropeway.loadtest.benchmarks.features.scenarios import Bench, Figures
from ropeway.loadtest.drivers.ropeway import DIRECT
from ropeway.loadtest.launch import launched
from ropeway.protos import inference_pb2 as api
from ropeway.protos.inference_pb2_grpc import InferenceStub
from ropeway.router.auth.api_keys import add_api_key

_SECONDS_A_ROUND = 5.0
_PAUSE_SECONDS = 0.05
_FORMS = {"plain": None, "schema": api.StructuredOutput(json_schema='{"type": "boolean"}')}
_SHAPE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
_TEMPLATE = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{{ messages[0].content }}"


async def floods(bench: Bench, names: Collection[str] = tuple(flood_traffic.FLOODS)) -> Figures:
    """One server takes the floods in turn. The target is 5 times the first token alone, plus 500 ms."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keys = {tenant: add_api_key(folder / "keys.toml", tenant) for tenant in ("quiet", "flood", "limited")}
        (folder / "tenants.toml").write_text("[tenants.limited]\nmax-concurrency = 1\n")
        _save_small_model(bench.model, folder)
        flags = ["--random-weights", "--tool-format=hermes", "--kv-cache-tokens=400000", *bench.flags]
        flags += [f"--api-keys={folder / 'keys.toml'}", f"--tenants={folder / 'tenants.toml'}"]
        with launched(name, flags) as server:
            async with grpc.aio.insecure_channel(server.address, DIRECT) as channel:
                quiet = _Quiet(InferenceStub(channel), keys["quiet"], bench.rounds * bench.scale * _SECONDS_A_ROUND)
                await quiet.first_token(_FORMS["schema"])  # The first grammar also indexes the vocabulary.
                figures = {f"alone: {form}, median ms": median(ms) for form, ms in (await quiet.run()).items()}
                for flood in names:
                    measured = await _beside(flood, quiet, server.address, keys, psutil.Process(server.pid))
                    figures |= {f"{flood}: {figure}": value for figure, value in measured.items()}
    return figures


class _Quiet:
    def __init__(self, stub: InferenceStub, key: str, seconds: float) -> None:
        self._stub = stub
        self._headers = [("x-api-key", key)]
        self._seconds = seconds

    async def ids(self, text: str) -> list[int]:
        request = api.TokenizeRequest(prompt=text, add_special_tokens=False)
        return list((await self._stub.Tokenize(request, metadata=self._headers)).token_ids)

    async def first_token(self, form: api.StructuredOutput | None) -> float:
        request = api.GenerateRequest(prompt="Is it so?", structured_output=form, stopping=api.Stopping(max_tokens=1))
        began = time.perf_counter()
        async for _ in self._stub.Generate(request, metadata=self._headers):
            pass
        return 1000 * (time.perf_counter() - began)

    async def run(self) -> dict[str, list[float]]:
        """Send each form in turn, and return the milliseconds to each first token."""
        times: dict[str, list[float]] = {name: [] for name in _FORMS}
        end = time.monotonic() + self._seconds
        while time.monotonic() < end:
            for name, form in _FORMS.items():
                times[name].append(await self.first_token(form))
                await asyncio.sleep(_PAUSE_SECONDS)
        return times


async def _beside(flood: str, quiet: _Quiet, address: str, keys: dict[str, str], router: psutil.Process) -> Figures:
    tokens = flood_traffic.Tokens(await quiet.ids('"'), await quiet.ids(" the quick brown fox and a lazy dog"))
    servers = {"router": router, "worker": next(each for each in router.children() if "worker" in each.cmdline())}
    for process in servers.values():
        _reset_peak(process)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    sender = context.Process(target=flood_traffic.send, args=(flood, address, keys, tokens, theirs))
    sender.start()
    theirs.close()
    try:
        await asyncio.to_thread(ours.recv)
        times = await quiet.run()
        ours.send(None)
        statuses = await asyncio.to_thread(ours.recv)
    finally:
        sender.kill()
        sender.join()
    ended = time.monotonic()
    await _until_idle(servers.values())
    figures = {f"{form}, {of.__name__} ms": of(ms) for form, ms in times.items() for of in (median, max)}
    figures |= {f"{name}'s peak, MiB": _peak_mib(process) for name, process in servers.items()}
    figures["seconds until idle"] = time.monotonic() - ended
    return figures | {f"its calls that ended {status}": count for status, count in statuses.items()}


async def _until_idle(processes: Collection[psutil.Process]) -> None:
    used = -1.0
    while (now := sum(sum(process.cpu_times()[:2]) for process in processes)) > used + 0.025:
        used = now
        await asyncio.sleep(0.25)


def _reset_peak(process: psutil.Process) -> None:
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def _peak_mib(process: psutil.Process) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1024


def _save_small_model(model: str, folder: Path) -> None:
    def file(name: str) -> Path:
        return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))

    config = json.loads(file("config.json").read_bytes())
    (folder / "config.json").write_text(
        json.dumps(_SHAPE | {key: config[key] for key in ("vocab_size", "eos_token_id")})
    )
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    shutil.copy(file("tokenizer.json"), folder)
