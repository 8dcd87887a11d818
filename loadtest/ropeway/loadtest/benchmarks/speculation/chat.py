"""One chat over OpenAI's API, which every contender has. The model ends its answer when it chooses to."""

import secrets
import time
from dataclasses import dataclass

from ropeway.loadtest.drivers.http import Http


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    seconds: float
    decode_seconds: float  # From its first text to its end.


def new_tenant() -> str:
    """A new tenant has no earlier answers, from which a server would guess those to a repeated prompt perfectly."""
    return secrets.token_hex(8)


async def ask(http: Http, tenant: str, prompt: str, max_tokens: int, temperature: float = 0, seed: int = 0) -> Answer:
    body = {
        "model": "any",
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": seed,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    pieces, times, tokens = [], [], 0
    began = time.perf_counter()
    async with http.call("/v1/chat/completions", body, tenant) as response:
        async for line in response.content:
            if (event := http.event(line)) is None:
                continue
            if event.get("usage"):
                tokens = int(event["usage"]["completion_tokens"])
            for choice in event["choices"]:
                text = choice["delta"].get("content")
                if text or choice.get("finish_reason"):
                    pieces.append(text or "")
                    times.append(time.perf_counter())
    return Answer("".join(pieces), tokens, times[-1] - began, times[-1] - times[0])
