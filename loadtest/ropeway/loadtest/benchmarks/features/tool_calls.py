"""How many tool-calling tasks a Hermes-format model gets right, greedily, through ropeway and through transformers.

A task is a line of JSON with `messages`, `tools` in OpenAI's form, and `accepted`. That has
`{tool: {parameter: values}}` for each expected call, in any order. An empty string among the values means that the
parameter may be left out.
"""

import asyncio
import itertools
import json
import re
from contextlib import suppress
from typing import Any

from ropeway.loadtest.benchmarks.features.scenarios import Bench, Figures
from ropeway.protos import inference_pb2 as api
from ropeway.protos.inference_pb2_grpc import InferenceStub

Task = dict[str, Any]
Calls = list[tuple[str, Any]] | None  # None stands for an answer with a broken call.

_MAX_TOKENS = 400


async def tool_calls(bench: Bench, lines: bytes) -> Figures:
    tasks = [json.loads(line) for line in lines.splitlines()]
    async with bench.servers([]) as [stub]:
        ours = await asyncio.gather(*(through_ropeway(stub, task) for task in tasks))
    theirs = through_transformers(bench.model, tasks)
    return {
        "tasks": len(tasks),
        "right through ropeway": sum(map(is_right, tasks, ours)),
        "right through transformers": sum(map(is_right, tasks, theirs)),
        "answers that are the same": sum(our == their for our, their in zip(ours, theirs, strict=True)),
    }


async def through_ropeway(stub: InferenceStub, task: Task) -> Calls:
    tools = [tool["function"] | {"parameters": json.dumps(tool["function"]["parameters"])} for tool in task["tools"]]
    request = api.GenerateRequest(
        chat=api.Chat(messages=task["messages"], tools=tools),
        sampling=api.Sampling(temperature=0),
        stopping=api.Stopping(max_tokens=_MAX_TOKENS),
    )
    deltas = [delta async for response in stub.Generate(request) for delta in response.tool_calls]
    calls = [list(parts) for _, parts in itertools.groupby(deltas, lambda delta: delta.index)]
    with suppress(ValueError):
        return [(parts[0].name, json.loads("".join(part.arguments for part in parts))) for parts in calls]
    return None


def through_transformers(name: str, tasks: list[Task]) -> list[Calls]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    answers = []
    for task in tasks:
        inputs = tokenizer.apply_chat_template(
            task["messages"], tools=task["tools"], add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        output = model.generate(**inputs, do_sample=False, max_new_tokens=_MAX_TOKENS)
        answers.append(_hermes_calls(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])))
    return answers


def _hermes_calls(text: str) -> Calls:
    with suppress(ValueError, KeyError, TypeError):
        calls = [json.loads(each) for each in re.findall("<tool_call>(.*?)</tool_call>", text, re.DOTALL)]
        return [(call["name"], call["arguments"]) for call in calls]
    return None


def is_right(task: Task, calls: Calls) -> bool:
    expected = [call for each in task["accepted"] for call in each.items()]
    if calls is None or len(calls) != len(expected):
        return False
    return any(
        all(
            name == tool and _fits(given, options)
            for (name, given), (tool, options) in zip(order, expected, strict=True)
        )
        for order in itertools.permutations(calls)
    )


def _fits(given: Any, accepted: Any) -> bool:
    """Strings are compared without case, spaces or punctuation. An accepted object lists the values for each name."""
    if isinstance(accepted, dict):
        return (
            isinstance(given, dict)
            and given.keys() <= accepted.keys()
            and all(
                any(_fits(given[name], value) for value in values) if name in given else "" in values
                for name, values in accepted.items()
            )
        )
    if isinstance(accepted, list):
        return isinstance(given, list) and len(given) == len(accepted) and all(map(_fits, given, accepted))
    if isinstance(accepted, str) and isinstance(given, str):
        return re.sub(r"[ ,./_*^-]", "", given.lower()) == re.sub(r"[ ,./_*^-]", "", accepted.lower())
    return bool(given == accepted)
