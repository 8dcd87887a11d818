"""Ropeway as a contender. One client sends the passages unsorted, and waits for each answer before it sends more."""

import base64
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import aiohttp
import numpy as np
import uvloop

from ropeway.loadtest.benchmarks.embeddings.passages import Result, Run
from ropeway.loadtest.launch import launched
from ropeway.loadtest.target import TargetError

TEXTS_PER_REQUEST = 32


@contextmanager
def ropeway(model: str, flags: Sequence[str]) -> Iterator[Run]:
    with launched(model, flags) as server:
        yield lambda texts: uvloop.run(_embed(f"http://{server.http_address}/v1/embeddings", texts))


async def _embed(url: str, texts: Sequence[str]) -> Result:
    """Ask for base64, as OpenAI's client does, and for long texts to be cut, as the libraries cut them."""
    vectors = []
    async with aiohttp.ClientSession() as session:
        began = time.perf_counter()
        for first in range(0, len(texts), TEXTS_PER_REQUEST):
            inputs = texts[first : first + TEXTS_PER_REQUEST]
            body = {"input": inputs, "encoding_format": "base64", "truncate_prompt_tokens": -1}
            async with session.post(url, json=body) as response:
                if not response.ok:
                    raise TargetError(f"ropeway answered {response.status}: {await response.text()}")
                answer = await response.json()
            vectors += [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in answer["data"]]
        return Result(time.perf_counter() - began, np.stack(vectors))
