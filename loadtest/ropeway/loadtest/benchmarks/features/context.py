"""How the gap between tokens grows with the context, for one stream and for streams that share a prefix."""

import sys
from itertools import pairwise
from statistics import median

from ropeway.loadtest.benchmarks.features.scenarios import Bench, Call, Figures, together
from ropeway.protos.inference_pb2_grpc import InferenceStub

_CASES = {"1 stream at 7,000 tokens": (1, 7000), "16 streams that share 4,000 tokens": (16, 4000)}
_OWN_TOKENS, _OUTPUT_TOKENS = 16, 64


async def context(bench: Bench) -> Figures:
    """Each long prefix is computed once. The same streams then run with it and without it, in turns."""
    figures: Figures = {}
    async with bench.servers(["--speculation=off"]) as (stub,):
        for name, (streams, tokens) in _CASES.items():
            prefixes = {"short": [], "long": bench.prompt(tokens)}
            await Call().run(stub, prefixes["long"], 1)
            gaps: dict[str, list[float]] = {side: [] for side in prefixes}
            for turn in range(bench.rounds):
                for side in sorted(prefixes, reverse=turn % 2 == 1):
                    prompts = [prefixes[side] + bench.prompt(_OWN_TOKENS) for _ in range(streams)]
                    gaps[side].append(1000 * await _gap(stub, prompts))
                latest = ", ".join(f"{side} {own[-1]:.1f} ms" for side, own in gaps.items())
                print(f"{name}, round {turn + 1}: {latest}", file=sys.stderr)
            figures |= {f"{name}, {side}, ms": median(own) for side, own in gaps.items()}
            ratios = [long / short for long, short in zip(gaps["long"], gaps["short"], strict=True)]
            figures[f"{name}, long / short"] = median(ratios)
    return figures


async def _gap(stub: InferenceStub, prompts: list[list[int]]) -> float:
    """Return the median gap. Nearly all are from iterations in which every stream decodes."""
    _, calls = await together(stub, prompts, _OUTPUT_TOKENS)
    return median(later - earlier for call in calls for earlier, later in pairwise(call.times))
