"""The cells of the comparison: the work of each, who contends in it, and with what settings."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from ropeway.loadtest.benchmarks.peers import libraries, servers
from ropeway.loadtest.benchmarks.peers.agent import Agent
from ropeway.loadtest.benchmarks.peers.work import Lengths, Rows, Run

_FIXED = {"long": (1000, 32), "longest": (7000, 64), "one-line": (24, 48), "two-line": (48, 40)}  # Tokens in and out.
# The workload, the clients, and how many rows. Few clients get few rows, since they take longer over each.
_RANDOM_CELLS = {
    "short-1": ("short", 1, 12),
    "short-4": ("short", 4, 24),
    "short-16": ("short", 16, 64),
    "short-64": ("short", 64, 64),
    "long-1": ("long", 1, 3),
    "long-4": ("long", 4, 4),
    "long-16": ("long", 16, 16),
    "long-64": ("long", 64, 64),
    "longest-1": ("longest", 1, 1),
    "batching": ("short", 16, 32),
    "int8-1": ("short", 1, 12),
    "int8-16": ("short", 16, 64),
    "int4-1": ("one-line", 1, 2),
    "int4-8": ("two-line", 8, 8),
}
CELLS = [*_RANDOM_CELLS, "agent"]

_LLAMA_CPP_ON_TEXT = ("--samplers", "top_k", "--top-k", "1")
# Only whole blocks are cached, and the default block has 128 tokens.
_VLLM_ON_TEXT = ("--block-size", "32")


@dataclass(frozen=True, kw_only=True)
class Rig:
    model: str
    short: Rows
    threads: int
    scale: float = 1.0  # Of every length.
    text: Path | None = None
    llama_server: Path | None = None
    gguf: Path | None = None
    gguf_q8: Path | None = None
    gguf_q4: Path | None = None
    llama_flags: tuple[str, ...] = ()
    vllm: Path | None = None
    vllm_flags: tuple[str, ...] = ()
    openvino: bool = False


@dataclass(frozen=True)
class Contender:
    """Equal contenders in adjacent cells are started only once."""

    name: str
    start: Callable[..., AbstractContextManager[Run]]
    arguments: tuple[Hashable, ...]
    speculates: bool = False


def load_of(cell: str, rig: Rig) -> Lengths | Agent:
    def scaled(tokens: int) -> int:
        return max(1, round(tokens * rig.scale))

    if cell == "agent":
        return Agent(clients=8, turns=5, system_tokens=scaled(3000), turn_tokens=scaled(200), output_tokens=scaled(64))
    workload, clients, count = _RANDOM_CELLS[cell]
    rows = rig.short[:count] if workload == "short" else [_FIXED[workload]] * count
    return Lengths([(scaled(prompt), scaled(output)) for prompt, output in rows], clients)


def contenders_of(cell: str, rig: Rig) -> Iterator[Contender]:
    """Ropeway comes first. Only on real text may anyone speculate, since random prompts make a model loop."""
    load, on_text = load_of(cell, rig), cell == "agent"

    def ropeway(name: str, *flags: str) -> Contender:
        common = "--device=cpu", f"--threads={rig.threads}", *(() if on_text else ("--speculation=off",))
        return Contender(name, servers.ropeway, (rig.model, (*common, *flags)), speculates=on_text)

    if cell == "batching":
        for policy in ("continuous", "dynamic", "static"):
            yield ropeway(f"ropeway, {policy}", f"--batching={policy}", f"--max-num-seqs={load.clients}")
        yield Contender("transformers `generate`", libraries.transformers, (rig.model, rig.threads))
        return
    format = cell.partition("-")[0]
    peer, gguf = {"int8": (", q8_0", rig.gguf_q8), "int4": (", q4_0", rig.gguf_q4)}.get(format, ("", rig.gguf))
    yield ropeway(f"ropeway, {format}", f"--quantize={format}") if peer else ropeway("ropeway")
    if rig.llama_server and gguf:
        slot = 256 * (load.longest_context // 256 + 1)
        sizes = "-t", str(rig.threads), "-np", str(load.clients), "-c", str(load.clients * slot)
        flags = *sizes, *(_LLAMA_CPP_ON_TEXT if on_text else ()), *rig.llama_flags
        yield Contender(f"llama.cpp{peer}", servers.llama_cpp, (rig.llama_server, gguf, flags), _asks_for_drafts(flags))
    if rig.vllm and not peer:  # Its quantised formats need other checkpoints.
        flags = "--dtype", _vllm_dtype(), *(_VLLM_ON_TEXT if on_text else ()), *rig.vllm_flags
        yield Contender("vLLM", servers.vllm, (rig.vllm, rig.model, rig.threads, flags), _asks_for_drafts(flags))
    if cell == "short-16" and rig.openvino and rig.gguf:
        yield Contender("OpenVINO GenAI", libraries.openvino, (rig.gguf, rig.threads))


def _asks_for_drafts(flags: tuple[str, ...]) -> bool:
    return any(flag.startswith(("--spec", "--model-draft", "-md")) for flag in flags)


def _vllm_dtype() -> str:
    """On a processor that cannot multiply in bfloat16, vLLM is several times as fast in float32."""
    features = Path("/proc/cpuinfo")
    return "bfloat16" if features.exists() and "bf16" in features.read_text() else "float32"
