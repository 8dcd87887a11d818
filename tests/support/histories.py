"""Random histories that every API allows, and each API's spelling of one."""

import itertools
import json
from dataclasses import dataclass, field

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.completions.parameters import read_completion_request
from ropeway.router.api.http.messages.parameters import read_messages_request
from ropeway.router.api.http.responses.parameters import read_responses_request

SCHEMA = {"type": "object", "properties": {"place": {"type": "string"}}}


@dataclass
class Said:
    """A message. A call's id is also its one argument."""

    role: str
    texts: list = field(default_factory=list)
    reasoning: str = ""
    calls: list = field(default_factory=list)
    answers: str = ""  # The id of the call whose result this is.


def random_history(dice):
    """Every text is a word of its own. Results come in their calls' order, and the assistant is next to speak."""
    numbers = itertools.count()

    def words(kind, counts):
        return [f"{kind}_{next(numbers)}_" for _ in range(dice.choice(counts))]

    history = [Said(dice.choice(["system", "developer"]), words("rules", [1, 2])) for _ in range(dice.randrange(3))]
    for _ in range(dice.randrange(0 if history else 1, 7)):
        kind = dice.choice(["user", "user", "assistant", "calls", "calls", "system"])
        if kind == "system":
            is_first = all(each.role in ("system", "developer") for each in history)
            history.append(Said("system", words("rules" if is_first else "note", [1, 2])))
        elif kind == "user":
            history.append(Said("user", words("question", [1, 2])))
        else:
            calls = words("call", [1, 2, 3]) if kind == "calls" else []
            texts = words("answer", [0, 1] if calls else [1, 2])
            history.append(Said("assistant", texts, "".join(words("thought", [0, 1])), calls))
            history += [Said("tool", [f"result_{call[5:]}", *words("more", [0, 1])], answers=call) for call in calls]
    if history[-1].role == "assistant":
        history.append(Said("user", words("question", [1])))
    return history


def with_results_shuffled(history, dice):
    groups = [list(group) for _, group in itertools.groupby(history, lambda each: each.role == "tool")]
    return [each for group in groups for each in (dice.sample(group, len(group)) if group[0].answers else group)]


def _parts(texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


def _arguments(call):
    return json.dumps({"place": call})


def _encoded(body):
    return bytearray(json.dumps(body).encode())


def over_grpc(history, tools):
    chat = api.Chat(tools=[{"name": "find", "parameters": json.dumps(SCHEMA)}] * tools, enable_thinking=True)
    for each in history:
        calls = [{"id": call, "name": "find", "arguments": _arguments(call)} for call in each.calls]
        content = "\n".join(each.texts)
        chat.messages.add(
            role=each.role, content=content, reasoning=each.reasoning, tool_calls=calls, tool_call_id=each.answers
        )
    return chat


def as_chat(history, tools):
    messages = []
    for each in history:
        calls = [{"id": call, "function": {"name": "find", "arguments": _arguments(call)}} for call in each.calls]
        optional = {"reasoning": each.reasoning, "tool_calls": calls, "tool_call_id": each.answers}
        messages.append({"role": each.role, "content": _parts(each.texts)} | {k: v for k, v in optional.items() if v})
    functions = [{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}] * tools
    body = {"messages": messages, "tools": functions, "chat_template_kwargs": {"enable_thinking": True}}
    return read_completion_request(_encoded(body), chat=True).prompts[0].chat


def as_responses(history, tools):
    items = []
    for each in history:
        if each.reasoning:
            items.append({"type": "reasoning", "summary": [], "content": _parts([each.reasoning], "reasoning_text")})
        parts = _parts(each.texts, "output_text" if each.role == "assistant" else "input_text")
        if each.answers:
            items.append({"type": "function_call_output", "call_id": each.answers, "output": parts})
        elif parts:
            items.append({"role": each.role, "content": parts})
        for call in each.calls:
            items.append({"type": "function_call", "call_id": call, "name": "find", "arguments": _arguments(call)})
    functions = [{"type": "function", "name": "find", "parameters": SCHEMA}] * tools
    body = {"input": items, "tools": functions, "chat_template_kwargs": {"enable_thinking": True}}
    return read_responses_request(_encoded(body)).prompts[0].chat


def as_messages(history, tools):
    messages = []
    previous = None
    for each in history:
        blocks = [{"type": "thinking", "thinking": each.reasoning, "signature": "s"}] if each.reasoning else []
        blocks += _parts(each.texts)
        blocks += [{"type": "tool_use", "id": call, "name": "find", "input": {"place": call}} for call in each.calls]
        if each.answers:
            blocks = [{"type": "tool_result", "tool_use_id": each.answers, "content": blocks}]
        role = {"developer": "system", "tool": "user"}.get(each.role, each.role)
        if previous == "tool" and role == "user":  # Results, and the user's words after them, are one message.
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
        previous = each.role
    body = {"tools": [{"name": "find", "input_schema": SCHEMA}] * tools, "thinking": {"type": "adaptive"}}
    if messages[0]["role"] == "system" and len(messages) > 1:
        body["system"] = messages.pop(0)["content"]
    return read_messages_request(_encoded(body | {"messages": messages, "max_tokens": 1})).prompts[0].chat


SPELLINGS = {"grpc": over_grpc, "chat": as_chat, "responses": as_responses, "messages": as_messages}
