"""The cells of the comparison, and the order in which they are measured."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from ropeway.loadtest.benchmarks.peers import contenders
from ropeway.loadtest.benchmarks.peers.contenders import Contender, Rows, Score

_FIXED = {"long": (1000, 32), "one-line": (24, 48), "two-line": (48, 40)}  # Tokens in and out.
# The workload, the clients, and how many rows. Few clients get few rows, since they take longer over each.
CELLS = {
    "short-1": ("short", 1, 12),
    "short-4": ("short", 4, 24),
    "short-16": ("short", 16, 64),
    "short-64": ("short", 64, 64),
    "long-1": ("long", 1, 3),
    "long-4": ("long", 4, 4),
    "long-16": ("long", 16, 16),
    "long-64": ("long", 64, 64),
    "batching": ("short", 16, 32),
    "int8-1": ("short", 1, 12),
    "int8-16": ("short", 16, 64),
    "int4-1": ("one-line", 1, 2),
    "int4-8": ("two-line", 8, 8),
}
HEADER = (
    "| Cell | Contender | Output tokens/s | The first ÷ this | Between tokens, p99, ms | Each round |\n"
    "|---|---|--:|--:|--:|---|"
)


@dataclass(frozen=True)
class Rig:
    model: str
    short: Rows
    threads: int
    llama_server: Path | None
    gguf: Path | None
    gguf_q8: Path | None
    gguf_q4: Path | None
    llama_flags: tuple[str, ...]
    openvino: bool


def measure(cell: str, rig: Rig, rounds: int) -> Iterator[str]:
    """The contenders take turns. Yields a line of Markdown for each."""
    workload, clients, count = CELLS[cell]
    rows = rig.short[:count] if workload == "short" else [_FIXED[workload]] * count
    with ExitStack() as stack:
        entered = {name: stack.enter_context(each) for name, each in _field(cell, rig, rows, clients)}
        scores: dict[str, list[Score]] = {name: [] for name in entered}
        for _ in range(rounds):
            for name, contender in entered.items():
                scores[name].append(contender(rows, clients))
    speeds = {name: median(score.tokens_per_second for score in own) for name, own in scores.items()}
    for name, own in scores.items():
        gaps = [1000 * score.gap_p99 for score in own if score.gap_p99 is not None]
        gap, each = f"{median(gaps):,.0f}" if gaps else "", ", ".join(f"{s.tokens_per_second:.1f}" for s in own)
        ratio = next(iter(speeds.values())) / speeds[name]
        yield f"| {cell} | {name} | {speeds[name]:.1f} | {ratio:.2f} | {gap} | {each} |"


def _field(cell: str, rig: Rig, rows: Rows, clients: int) -> Iterator[tuple[str, AbstractContextManager[Contender]]]:
    def ropeway(*flags: str) -> AbstractContextManager[Contender]:
        return contenders.ropeway(rig.model, ["--device=cpu", f"--threads={rig.threads}", "--speculation=off", *flags])

    if cell == "batching":
        for policy in ("continuous", "dynamic", "static"):
            yield f"ropeway, {policy}", ropeway(f"--batching={policy}", f"--max-num-seqs={clients}")
        yield "transformers `generate`", contenders.transformers(rig.model, rig.threads)
        return
    format = cell.partition("-")[0]
    peer, gguf = {"int8": (", q8_0", rig.gguf_q8), "int4": (", q4_0", rig.gguf_q4)}.get(format, ("", rig.gguf))
    yield (f"ropeway, {format}", ropeway(f"--quantize={format}")) if peer else ("ropeway", ropeway())
    if rig.llama_server and gguf:
        slot = 256 * (max(map(sum, rows)) // 256 + 1)
        flags = ["-t", str(rig.threads), "-np", str(clients), "-c", str(clients * slot), *rig.llama_flags]
        yield f"llama.cpp{peer}", contenders.llama_cpp(rig.llama_server, gguf, flags)
    if cell == "short-16" and rig.openvino and rig.gguf:
        yield "OpenVINO GenAI", contenders.openvino(rig.gguf, rig.threads)
