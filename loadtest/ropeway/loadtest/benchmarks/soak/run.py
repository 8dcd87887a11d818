"""Loads a server of two workers, kills one of them again and again, and watches the router and the other."""

import asyncio
import json
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from ropeway.loadtest.benchmarks.soak.connections import connect
from ropeway.loadtest.benchmarks.soak.traffic import TENANTS_FILE, Caller
from ropeway.loadtest.benchmarks.soak.verdict import IDLE_GAUGES, Observations
from ropeway.loadtest.launch import Server, launched
from ropeway.protos import inference_pb2 as pb
from ropeway.protos.inference_pb2_grpc import InferenceStub

# The faster the model, the more requests pass, and the sooner a leak shows.
_TINY_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
# A CPU worker touches its pool gradually, so a large one would look like a leak. This one also forces preemptions.
_FLAGS = ("--kv-cache-tokens=1536", "--max-num-seqs=8", "--max-queued-requests=12")
_CALLERS = 32  # More than the slots and the queue hold.
_SAMPLE_SECONDS, _VICTIM_SECONDS, _SETTLE_SECONDS = 0.5, 5, 10


def soak(model: str | None, flags: Sequence[str], seconds: float) -> Observations:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_TINY_LLAMA))
        Path(folder, "tenants.toml").write_text(TENANTS_FILE)
        ours = [*_FLAGS, f"--tenants={folder}/tenants.toml", *([] if model else ["--random-weights"])]
        with launched(model or folder, [*ours, *flags, "--workers=2"]) as server:
            return uvloop.run(_observe(server, seconds))


async def _observe(server: Server, seconds: float) -> Observations:
    seen, router = Observations(), psutil.Process(server.pid)
    survivor = _workers(router)[0]
    try:
        async with asyncio.TaskGroup() as group:
            endless = [group.create_task(Caller(server.address, seed, seen).run()) for seed in range(_CALLERS)]
            endless.append(group.create_task(_keep_killing(server, router, survivor, seen)))
            await _sample({"router": router, "worker": survivor}, seconds, seen)
            for task in endless:
                task.cancel()
        await _settle(server, seen)
    except* Exception as errors:
        seen.faults.update(f"the run was cut short: {str(error).partition(chr(10))[0]}" for error in errors.exceptions)
    return seen


def _workers(router: psutil.Process) -> list[psutil.Process]:
    workers = []
    for child in router.children():
        with suppress(psutil.NoSuchProcess):  # A child may end between being listed and being read.
            if "worker" in child.cmdline():
                workers.append(child)
    return workers


async def _keep_killing(server: Server, router: psutil.Process, survivor: psutil.Process, seen: Observations) -> None:
    async with connect(server.address) as channel:
        while True:
            ready = (await InferenceStub(channel).GetModelInfo(pb.GetModelInfoRequest())).ready_workers
            if ready == 2:
                await asyncio.sleep(_VICTIM_SECONDS)
                for victim in set(_workers(router)) - {survivor}:
                    victim.kill()
                    seen.events["workers killed"] += 1
            await asyncio.sleep(1)


async def _sample(processes: dict[str, psutil.Process], seconds: float, seen: Observations) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for name, process in processes.items():
            if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
                raise ChildProcessError(f"the {name} that should have lived has died")
            seen.series.setdefault((name, "MiB"), []).append(process.memory_info().rss / 2**20)
            seen.series.setdefault((name, "descriptors"), []).append(process.num_fds())
        await asyncio.sleep(_SAMPLE_SECONDS)


async def _settle(server: Server, seen: Observations) -> None:
    """Only scrapes: a new request could be what refreshes a stale gauge."""
    end = time.monotonic() + _SETTLE_SECONDS
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        while True:
            async with session.get(f"http://{server.http_address}/metrics") as response:
                families = text_string_to_metric_families(await response.text())
            sums: dict[str, float] = {}
            for sample in (sample for family in families for sample in family.samples):
                sums[sample.name] = sums.get(sample.name, 0) + sample.value
            seen.gauges = {name: sums[name] for name in IDLE_GAUGES if name in sums}
            if not any(seen.gauges.values()) or time.monotonic() > end:
                break
            await asyncio.sleep(_SAMPLE_SECONDS)
    seen.events["migrations"] = int(sums["ropeway_migrations_total"])
    # Only the server knows which callers left while they were queued, and not while still on their way.
    started = sums["ropeway_request_duration_seconds_count"]
    seen.events["left the queue"] = int(sums["ropeway_requests_finished_total"] - started)
