"""What the host tier and the folder gain and cost, each against the same server without them.

Every measure counts the answers in which a token or a log-probability differs from that of the other server.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median, stdev

from ropeway.loadtest.benchmarks.features.scenarios import Bench, Call, Figures, together
from ropeway.loadtest.benchmarks.features.tier_processes import (
    Fleet,
    drop_from_page_cache,
    killed_afterwards,
    read_into_page_cache,
    until_written,
)

_HOST_TIER = "--kv-host-gib=1"
_NO_HOST_TIER = "--kv-host-gib=0"
_PROMPT_TOKENS = 1500
_CHECKED_TOKENS = 8
_SPARE_TOKENS = 16
_CLIENTS = 16


async def from_host(bench: Bench) -> Figures:
    """The first token of a 1,500-token prompt that another has evicted."""
    pool = _pool(bench, _PROMPT_TOKENS, _CHECKED_TOKENS)
    calls: tuple[list[Call], list[Call]] = [], []
    async with bench.servers([pool, _HOST_TIER], [pool, _NO_HOST_TIER]) as stubs:
        for turn in range(bench.rounds):
            prompt = bench.prompt(_PROMPT_TOKENS)
            evictor = bench.prompt(_PROMPT_TOKENS)
            for side in _order(2, turn):
                await Call().run(stubs[side], prompt, 1)
                await Call().run(stubs[side], evictor, _CHECKED_TOKENS + _SPARE_TOKENS)
                calls[side].append(await Call(scored=True).run(stubs[side], prompt, _CHECKED_TOKENS))
    return _first_tokens("from the host", *calls)


async def from_disk(bench: Bench) -> Figures:
    """The same after its server was killed, with the files in the page cache and out of it."""
    plain = [_pool(bench, _PROMPT_TOKENS, _CHECKED_TOKENS), _NO_HOST_TIER]
    states = {"warm": read_into_page_cache, "cold": drop_from_page_cache}
    prompts = {(turn, state): bench.prompt(_PROMPT_TOKENS) for turn in range(bench.rounds) for state in states}
    calls: dict[str, tuple[list[Call], list[Call]]] = {state: ([], []) for state in states}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiered = [*plain, f"--kv-disk={folder}"]
        async with killed_afterwards(bench, tiered) as stub:
            for prompt in [*prompts.values(), bench.prompt(_PROMPT_TOKENS)]:  # Each evicts the one before.
                await Call().run(stub, prompt, 1)
            await until_written(folder)
        async with bench.servers(tiered, plain) as stubs:
            for (_, state), prompt in prompts.items():
                await until_written(folder)
                states[state](folder)
                for side, stub in enumerate(stubs):
                    calls[state][side].append(await Call(scored=True).run(stub, prompt, _CHECKED_TOKENS))
    return _first_tokens("from a warm disk", *calls["warm"]) | _first_tokens("from a cold disk", *calls["cold"])


async def unshared(bench: Bench) -> Figures:
    """Batches of 16 requests that share nothing. Each fills the pool, and so evicts the batch before it."""
    prompt_tokens = 96
    tokens = 32
    pool = _pool(bench, prompt_tokens, tokens, _CLIENTS)
    with tempfile.TemporaryDirectory() as folder:
        variants = {"off": [_NO_HOST_TIER], "host": [_HOST_TIER], "both": [_HOST_TIER, f"--kv-disk={folder}"]}
        seconds: list[list[float]] = [[] for _ in variants]
        calls: list[list[Call]] = [[] for _ in variants]
        async with bench.servers(*([pool, *flags] for flags in variants.values())) as stubs:
            for turn in range(1 + 4 * bench.rounds):  # Short turns follow the machine's drift best.
                prompts = [bench.prompt(prompt_tokens) for _ in range(_CLIENTS)]
                for side in _order(len(stubs), turn):
                    taken, batch = await together(stubs[side], prompts, tokens, scored=True)
                    calls[side] += batch
                    if turn:  # The first only fills the pool.
                        seconds[side].append(taken)
                    await until_written(Path(folder), quiet_seconds=0.1)
    figures = {"nothing shared, off, tokens/s": _CLIENTS * tokens / median(seconds[0])}
    for side, name in list(enumerate(variants))[1:]:
        kept = [100 * off / on for off, on in zip(seconds[0], seconds[side], strict=True)]
        figures[f"nothing shared, {name}, throughput kept, %"] = median(kept)
        figures[f"nothing shared, {name}, its standard error"] = stdev(kept) / len(kept) ** 0.5
        figures[f"nothing shared, {name}, changed answers"] = _changed(calls[side], calls[0])
    return figures


async def conversations(bench: Bench) -> Figures:
    """Sixteen conversations of six turns, which end at four times the pool.

    Each opens with 512 tokens, and every answer and later message has 32. The opening, which nothing can spare, counts.
    """
    message_tokens = [512] + [32] * 5
    tokens = 32
    total = _CLIENTS * sum(round(length * bench.scale) + tokens for length in message_tokens)
    pool = f"--kv-cache-tokens={total // 4}"
    histories: list[list[int]] = [[] for _ in range(_CLIENTS)]
    seconds: tuple[list[float], list[float]] = [], []
    calls: tuple[list[Call], list[Call]] = [], []
    async with bench.servers([pool, _HOST_TIER], [pool, _NO_HOST_TIER]) as stubs:
        for turn, length in enumerate(message_tokens):
            prompts = [history + bench.prompt(length) for history in histories]
            for side in _order(2, turn):
                taken, batch = await together(stubs[side], prompts, tokens, scored=True)
                seconds[side].append(taken)
                calls[side].extend(batch)
            histories = [prompt + call.tokens for prompt, call in zip(prompts, batch, strict=True)]
    on, off = seconds
    return {
        "conversations, on, tokens/s": len(calls[0]) * tokens / sum(on),
        "conversations, off, tokens/s": len(calls[1]) * tokens / sum(off),
        "conversations, on / off": sum(off) / sum(on),
        "conversations after their opening, on / off": sum(off[1:]) / sum(on[1:]),
        "conversations, changed answers": _changed(*calls),
    }


async def failover(bench: Bench) -> Figures:
    """The pause of a stream whose worker is killed at its 4,000th token, while another worker stands idle."""
    before = 64
    pauses: tuple[list[float], list[float]] = [], []
    calls: tuple[list[Call], list[Call]] = [], []
    with tempfile.TemporaryDirectory() as folder:
        async with (
            Fleet.started(bench, [_NO_HOST_TIER, f"--kv-disk={folder}"]) as sharing,
            Fleet.started(bench, [_NO_HOST_TIER]) as plain,
        ):
            for turn in range(bench.rounds):
                prompt = bench.prompt(4000 - before)
                for side in _order(2, turn):
                    call, pause = await (sharing, plain)[side].kill_under_stream(prompt, before, after=128)
                    calls[side].append(call)
                    pauses[side].append(pause)
    return _times("pause of a moved stream", *pauses) | {"moved streams, changed answers": _changed(*calls)}


PARTS = {
    "tiers-host": from_host,
    "tiers-disk": from_disk,
    "tiers-unshared": unshared,
    "tiers-conversations": conversations,
    "tiers-failover": failover,
}


async def tiers(bench: Bench) -> Figures:
    figures: Figures = {}
    for part in PARTS.values():
        figures |= await part(bench)
    return figures


def _pool(bench: Bench, prompt_tokens: int, output_tokens: int, sequences: int = 1) -> str:
    """Return the flag for a pool that just holds so many sequences, each with a block to spare."""
    return f"--kv-cache-tokens={sequences * (round(prompt_tokens * bench.scale) + output_tokens + _SPARE_TOKENS)}"


def _order(sides: int, turn: int) -> list[int]:
    return [(side + turn) % sides for side in range(sides)]


def _changed(calls: Sequence[Call], others: Sequence[Call]) -> int:
    return sum((a.tokens, a.logprobs) != (b.tokens, b.logprobs) for a, b in zip(calls, others, strict=True))


def _times(name: str, on: Sequence[float], off: Sequence[float]) -> Figures:
    return {
        f"{name}, on, ms": 1000 * median(on),
        f"{name}, off, ms": 1000 * median(off),
        f"{name}, off / on": median(slow / fast for fast, slow in zip(on, off, strict=True)),
    }


def _first_tokens(name: str, on: Sequence[Call], off: Sequence[Call]) -> Figures:
    figures = _times(f"first token {name}", [call.first_token for call in on], [call.first_token for call in off])
    for side, calls in {"on": on, "off": off}.items():
        figures[f"{name}, {side}, cached tokens"] = median(call.cached_tokens for call in calls)
    return figures | {f"{name}, changed answers": _changed(on, off)}
