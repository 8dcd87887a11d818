"""Ropeway and transformers. Each is timed from an image's file to its greedy answer."""

import base64
import io
import json
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import aiohttp
import uvloop
from PIL import Image

from ropeway.loadtest.launch import launched
from ropeway.loadtest.target import TargetError


@dataclass(frozen=True)
class Question:
    text: str
    png: bytes | None
    max_tokens: int


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    output_tokens: int
    first_token_seconds: float
    seconds: float


Ask = Callable[[Question], Answer]


@contextmanager
def ropeway(model: str, flags: Sequence[str]) -> Iterator[Ask]:
    with launched(model, flags) as server:
        yield lambda question: uvloop.run(_ask_server(f"http://{server.http_address}/v1/chat/completions", question))


@contextmanager
def transformers(model: str, dtype: str, threads: int) -> Iterator[Ask]:
    """Runs in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda question: process.submit(_ask_library, model, dtype, threads, question).result()


async def _ask_server(url: str, question: Question) -> Answer:
    began = time.perf_counter()
    content: list[dict[str, Any]] = [{"type": "text", "text": question.text}]
    if question.png:
        address = f"data:image/png;base64,{base64.b64encode(question.png).decode()}"
        content.insert(0, {"type": "image_url", "image_url": {"url": address}})
    body = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": question.max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    pieces, times = [], []
    usage: dict[str, Any] = {}
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session, session.post(url, json=body) as reply:
        if not reply.ok:
            raise TargetError(f"ropeway answered {reply.status}: {await reply.text()}")
        async for line in reply.content:
            event = json.loads(line.removeprefix(b"data:")) if line.startswith(b"data: {") else {}
            if "error" in event:
                raise TargetError(f"ropeway failed: {event['error']}")
            usage = event.get("usage") or usage
            for choice in event.get("choices", ()):
                if choice["delta"].get("content") or choice.get("finish_reason"):
                    pieces.append(choice["delta"].get("content") or "")
                    times.append(time.perf_counter() - began)
    return Answer("".join(pieces), usage["prompt_tokens"], usage["completion_tokens"], times[0], times[-1])


@cache
def _loaded(model: str, dtype: str, threads: int) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(threads)
    return AutoProcessor.from_pretrained(model), AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)


def _ask_library(model: str, dtype: str, threads: int, question: Question) -> Answer:
    processor, network = _loaded(model, dtype, threads)
    began, times = time.perf_counter(), []

    def note_the_time(_: Any, scores: Any) -> Any:
        times.append(time.perf_counter() - began)
        return scores

    images = [Image.open(io.BytesIO(question.png))] if question.png else []
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question.text}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        chat_template=processor.chat_template or processor.tokenizer.chat_template,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    prompt_tokens = inputs["input_ids"].shape[1]
    ids = network.generate(
        **inputs, max_new_tokens=question.max_tokens, do_sample=False, logits_processor=[note_the_time]
    )
    output = ids[0, prompt_tokens:]
    text = processor.decode(output, skip_special_tokens=True)
    return Answer(text, prompt_tokens, len(output), times[0], time.perf_counter() - began)
