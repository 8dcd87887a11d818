"""What a schema costs. A free answer is given the same length as the one under the schema, so the work is equal."""

import asyncio
import json
import time

import numpy as np

from ropeway.loadtest.benchmarks.features.scenarios import Bench, Figures
from ropeway.protos import inference_pb2 as api
from ropeway.protos.inference_pb2_grpc import InferenceStub

_CLIENTS, _OUTPUT_TOKENS = 16, 128
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "nurse", "farmer"]},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
        "biography": {"type": "string", "maxLength": 200},
    },
    "required": ["name", "age", "role", "hobbies", "biography"],
    "additionalProperties": False,
}
_SCHEMA = json.dumps({"type": "array", "items": _PERSON, "minItems": _OUTPUT_TOKENS})  # No answer ends early.


async def grammars(bench: Bench) -> Figures:
    """One server runs the same prompts with and without a schema, in turns. No prompt is cached."""
    seconds = np.zeros((2, bench.rounds))
    async with bench.servers(["--no-prefix-cache"]) as [stub]:
        for turn in range(-1, bench.rounds):  # The first warms up, and the last overwrites it.
            for free in (0, 1) if turn % 2 else (1, 0):
                began = time.perf_counter()
                await asyncio.gather(*(_answer(stub, (turn + 1) * _CLIENTS + n, bool(free)) for n in range(_CLIENTS)))
                seconds[free, turn] = time.perf_counter() - began
    shares = 100 * seconds[1] / seconds[0]
    speeds = _CLIENTS * _OUTPUT_TOKENS / seconds.mean(axis=1)
    return {
        "under a schema, tokens/s": speeds[0],
        "free, tokens/s": speeds[1],
        "share, %": float(shares.mean()),
        "its standard error": float(shares.std() / np.sqrt(max(1, bench.rounds - 1))),
    }


async def _answer(stub: InferenceStub, seed: int, free: bool) -> None:
    request = api.GenerateRequest(
        prompt="A JSON list of people, each with a name, an age, a role, hobbies and a biography:\n",
        sampling=api.Sampling(temperature=1, seed=seed),
        stopping=api.Stopping(max_tokens=_OUTPUT_TOKENS, ignore_eos=free),
        structured_output=None if free else api.StructuredOutput(json_schema=_SCHEMA),
    )
    tokens = sum([len(response.token_ids) async for response in stub.Generate(request)])
    if tokens != _OUTPUT_TOKENS:
        raise RuntimeError(f"an answer had {tokens} tokens, and not {_OUTPUT_TOKENS}")
