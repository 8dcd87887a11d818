"""The contenders that are servers. Each is started on loopback, and then does a round whenever its turn comes."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import uvloop

from ropeway.loadtest.benchmarks.peers.agent import Script, fill_slots, play
from ropeway.loadtest.benchmarks.peers.work import Lengths, Run, Score
from ropeway.loadtest.drivers import Request, RequestFailed
from ropeway.loadtest.launch import llama_cpp_served, served, vllm_served
from ropeway.loadtest.records import Round
from ropeway.loadtest.statistics import summarize
from ropeway.loadtest.target import Target, TargetError


@contextmanager
def ropeway(model: str, flags: Sequence[str]) -> Iterator[Run]:
    with served(model, flags) as address:
        yield partial(_run, address)


@contextmanager
def llama_cpp(program: Path, gguf: Path, flags: Sequence[str]) -> Iterator[Run]:
    with (
        tempfile.TemporaryDirectory() as slots,
        llama_cpp_served(program, gguf, ["--slot-save-path", slots, *flags]) as address,
    ):
        yield partial(_run, f"http://{address}")


@contextmanager
def vllm(program: Path, model: str, threads: int, flags: Sequence[str]) -> Iterator[Run]:
    with vllm_served(program, model, threads, flags) as address:
        yield partial(_run, f"http://{address}/v1")


def _run(target: str, work: Lengths | Script) -> Score:
    if isinstance(work, Lengths):
        return _load_test(target, work)
    try:
        return uvloop.run(_converse(Target.parse(target), work))
    except RequestFailed as error:
        raise TargetError(f"{target} failed ({error.kind}: {error})") from None


async def _converse(target: Target, script: Script) -> Score:
    async with target.connect() as driver:
        await driver.describe()
        greeting = Request(messages=[{"role": "user", "content": "Hello."}], max_tokens=8)
        await driver.generate(greeting, lambda *_: None)  # A server's first request may compile or load something.
        began = time.perf_counter()
        computed_first = await fill_slots(target.address, script) if target.protocol == "llama.cpp" else 0
        records = await play(driver, script)
        figures = summarize([Round(time.perf_counter() - began, records)])
    cached_share = (figures.cached_tokens - computed_first) / figures.prompt_tokens
    return Score(figures.output_tokens, figures.seconds, figures.inter_token_seconds.p99, cached_share)


def _load_test(target: str, work: Lengths) -> Score:
    with tempfile.TemporaryDirectory() as folder:
        lengths, results = Path(folder, "lengths.csv"), Path(folder, "results.json")
        lengths.write_text("prompt_tokens,output_tokens\n" + "".join(f"{p},{o}\n" for p, o in work.rows))
        command = [sys.executable, "-P", "-m", "ropeway.cli", "loadtest", f"--target={target}", "--repeats=1"]
        command += [f"--workload={lengths}", f"--clients={work.clients}", f"--json={results}", "--timeout=3600"]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise TargetError(f"the load test of {target} failed:\n{done.stdout}{done.stderr}")
        summary = json.loads(results.read_text())["targets"][0]["summary"]
    cached_share = summary["cached_tokens"] / summary["prompt_tokens"]
    return Score(summary["output_tokens"], summary["seconds"], summary["inter_token_seconds"]["p99"], cached_share)
