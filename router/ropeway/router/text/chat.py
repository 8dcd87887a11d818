"""Turns a chat, with its tools and its earlier calls, into the text of a prompt."""

import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from ropeway.protos import inference_pb2 as api
from ropeway.router.errors import InvalidRequest
from ropeway.router.text.chat_template import compile_template
from ropeway.router.text.history import Need, Turn, normal_form
from ropeway.router.text.json_text import read_json
from ropeway.router.text.markup import HARMONY, HARMONY_TAGS, HERMES, reasoning_tags_of, tool_format_of
from ropeway.router.text.model_folder import ModelFolder
from ropeway.router.text.prompt_choices import PromptChoices
from ropeway.router.text.template_probes import EFFORTS, HARMONY_EFFORTS, efforts_of, needs_of, shows_tools
from ropeway.router.text.template_steps import TooManySteps
from ropeway.router.text.tool_list import tool_list

MAX_ARGUMENTS_CHARACTERS = 1 << 16
_CUT = "ROPEWAY7F3ACUT"  # It follows a message that is to be continued, to show where the template puts that one's end.
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "strftime_now")


@dataclass(frozen=True)
class ChatInputs:
    """A chat as its template takes it."""

    messages: list[dict[str, Any]]
    variables: dict[str, Any]
    continued: bool
    needs: frozenset[Need]
    images: list[int]  # The index among the chat's of each image in `messages`, which may be in another order.


class ChatRenderer:
    def __init__(
        self, model: ModelFolder, template: str, tool_format: str | None = None, image_marker: str = ""
    ) -> None:
        self._special_tokens = model.special_tokens
        self._template = compile_template(template)
        self._tool_template = compile_template(model.tool_template) if model.tool_template else self._template
        self._format = tool_format_of(model.tool_template or template, tool_format)
        self.reasoning_tags = HARMONY_TAGS if self._format is HARMONY else reasoning_tags_of(template)
        # Some templates, such as SmolLM3's, list the tools but expect earlier calls within the content.
        self._calls_in_content = self._format is HERMES and "tool_calls" not in (model.tool_template or template)
        self._call_mark = secrets.token_hex(16)  # It shows where in a rendered chat a message's calls are.

        self._efforts = efforts_of(self._probe, HARMONY_EFFORTS if self._format is HARMONY else EFFORTS)
        self._shows_tools = shows_tools(self._probe)
        self._needs = needs_of(self._probe, with_tools=False, image_marker=image_marker)
        self._needs_with_tools = needs_of(self._probe, with_tools=True, image_marker=image_marker)
        self.tool_format = self._format if self._shows_tools else None

    def inputs(self, chat: api.Chat) -> ChatInputs:
        """Check a chat, and read the JSON in it."""
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequest("cannot be used with add_generation_prompt", field="chat.continue_final_message")
        if chat.tools and not self._shows_tools:
            raise InvalidRequest("is set, but this model's chat template ignores tools", field="chat.tools")
        if chat.tools and self._format is None:
            problem = "is set, but the chat template shows no known format for calls: name one with --tool-format"
            raise InvalidRequest(problem, field="chat.tools")
        for index, message in enumerate(chat.messages):
            if not message.role:
                raise InvalidRequest('is empty; it takes a role such as "user"', field=f"chat.messages[{index}].role")
            is_answer = message.parts and (message.role == "assistant" or message.tool_calls)
            if is_answer and any(part.HasField("image") for part in message.parts):
                raise InvalidRequest("has an image in an assistant's message; move it to a user's", field="chat")
        if chat.reasoning_effort and chat.reasoning_effort not in EFFORTS:
            problem = f'is "{chat.reasoning_effort[:60]}"; it takes {", ".join(EFFORTS)}'
            raise InvalidRequest(problem, field="chat.reasoning_effort")
        needs = self._needs_with_tools if chat.tools else self._needs
        return self._inputs(chat, needs, self._efforts.get(chat.reasoning_effort))

    def masked(self, inputs: ChatInputs, hide: Callable[[Any], Any]) -> ChatInputs:
        """Pass all that the caller wrote through `hide`."""
        messages = [self._masked_message(message, hide) for message in inputs.messages]
        variables = {name: hide(value) for name, value in inputs.variables.items()}
        return replace(inputs, messages=messages, variables=variables)

    def render(self, inputs: ChatInputs, choices: PromptChoices) -> str:
        messages = list(map(_with_calls_in_content, inputs.messages) if self._calls_in_content else inputs.messages)
        if inputs.continued:
            messages[-1] = messages[-1] | {"content": _followed_by(messages[-1]["content"], f"{_CUT} ")}
        beside_calls = []
        if Need.TEXT_BEFORE_MARKER in inputs.needs:
            beside_calls = [message["content"] for message in messages if _has_calls_and_no_image(message)]
            messages = self._with_calls_marked(messages)
        if Need.REASONING_AS_THINKING in inputs.needs or Need.REASONING_AS_PART in inputs.needs:
            messages = [_with_reasoning_moved(message, inputs.needs) for message in messages]
        if Need.CONTENT_AS_PARTS in inputs.needs:
            messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        template = self._tool_template if inputs.variables["tools"] else self._template
        own = {"messages": messages, "strftime_now": choices.format_time}
        try:
            text = template.render(self._special_tokens | inputs.variables | own)
        except TooManySteps:
            raise
        except Exception as error:  # A template is a program, and a chat that it does not expect can raise anything.
            raise InvalidRequest(f"does not fit the model's template: {str(error)[:300]}", field="chat") from error
        if beside_calls:
            text = self._with_texts_before_calls(text, beside_calls)
        return _up_to_the_cut(text) if inputs.continued else text

    def _with_calls_marked(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Take the text from each message with calls, and number that message in the name of its first call."""
        marked = list(messages)
        places = [place for place, message in enumerate(messages) if _has_calls_and_no_image(message)]
        for number, place in enumerate(places):
            first, *others = messages[place]["tool_calls"]
            function = first["function"] | {"name": f"{self._call_mark}{number}_{first['function']['name']}"}
            marked[place] = messages[place] | {"content": "", "tool_calls": [first | {"function": function}, *others]}
        return marked

    def _with_texts_before_calls(self, rendered: str, texts: list[str]) -> str:
        """Put each text where the model wrote it, which is just before the marker that opens its message's calls."""
        parts = re.split(f"{self._call_mark}([0-9]+)_", rendered)
        pieces = parts[::2]
        unplaced = dict(enumerate(texts))  # A template may name a call again beside its result.
        for index, number in enumerate(parts[1::2]):
            text = unplaced.pop(int(number), "")
            if text and self._format and self._format.markers:
                before, marker, after = pieces[index].rpartition(self._format.markers[0])
                if marker:
                    pieces[index] = before + text + marker + after
        return "".join(pieces)

    def _probe(self, chat: api.Chat, needs: frozenset[Need]) -> str | None:
        try:
            return self.render(self._inputs(chat, needs, chat.reasoning_effort), PromptChoices())
        except (InvalidRequest, TooManySteps):
            return None

    def _inputs(self, chat: api.Chat, needs: frozenset[Need], effort: str | None) -> ChatInputs:
        continued = chat.continue_final_message
        opens_turn = chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not continued
        tools = tool_list(chat, needs) if chat.tools else None
        variables: dict[str, Any] = {"tools": tools, "documents": None}
        if effort:
            variables["reasoning_effort"] = effort
        variables |= self._template_arguments(chat.template_arguments) | {"add_generation_prompt": opens_turn}
        if chat.HasField("enable_thinking"):
            variables["enable_thinking"] = chat.enable_thinking
        elif chat.reasoning_effort:
            variables.setdefault("enable_thinking", thinking_switch(chat))
        turns = normal_form(chat.messages, needs)
        messages = [self._message(turn) for turn in turns]
        with_images = (turn for turn, each in zip(turns, messages, strict=True) if isinstance(each["content"], list))
        return ChatInputs(
            messages, variables, continued, needs, [index for turn in with_images for index in turn.images]
        )

    def _template_arguments(self, text: str) -> dict[str, Any]:
        field = "chat.template_arguments"
        if len(text) > MAX_ARGUMENTS_CHARACTERS:
            raise InvalidRequest(f"has {len(text)} characters; the limit is {MAX_ARGUMENTS_CHARACTERS}", field=field)
        try:
            arguments = read_json(text) if text else {}
        except ValueError as error:
            raise InvalidRequest(str(error), field=field) from None
        if not isinstance(arguments, dict):
            raise InvalidRequest("is not a JSON object", field=field)
        for name in arguments:
            if name in _OWN_VARIABLES or name in self._special_tokens or name in self._template.globals:
                raise InvalidRequest(f'sets "{name}", which the server gives the template', field=field)
        return arguments

    def _masked_message(self, message: dict[str, Any], hide: Callable[[Any], Any]) -> dict[str, Any]:
        """An assistant's earlier answer keeps the tags of the reasoning that it starts with."""
        if isinstance(message["content"], list):
            parts = [part | {"text": hide(part["text"])} if "text" in part else part for part in message["content"]]
            return dict(hide(message | {"content": ""}), content=parts)
        tags = self.reasoning_tags
        if tags is None or tags is HARMONY_TAGS or message["role"] != "assistant" or message.get("reasoning_content"):
            return dict(hide(message))
        content = message["content"]
        start = content.index(tags.opening) + len(tags.opening) if content.lstrip().startswith(tags.opening) else 0
        reasoning, closing, answer = content[start:].partition(tags.closing)
        hidden = content[:start] + hide(reasoning) + closing + hide(answer)
        return dict(hide(message | {"content": ""}), content=hidden)

    def _message(self, turn: Turn) -> dict[str, Any]:
        """Templates test whether a key is there, so a field that is not set has none."""
        entry: dict[str, Any] = {"role": turn.role, "content": turn.content}
        if turn.thoughts:
            entry["reasoning_content"] = turn.reasoning
        if turn.role == "tool" and (call_id := self._call_id(turn.call_id)):
            entry["tool_call_id"] = call_id
        if turn.calls:
            functions = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
            entry["tool_calls"] = [
                {"id": self._call_id(call.id), "type": "function", "function": function}
                for call, function in zip(turn.calls, functions, strict=True)
            ]
        return entry

    def _call_id(self, given: str) -> str:
        """Mistral's templates take only ids of nine letters and digits."""
        if self._format and self._format.name == "mistral" and not re.fullmatch("[A-Za-z0-9]{9}", given):
            return xxhash.xxh3_64_hexdigest(given.encode())[:9]
        return given


def thinking_switch(chat: api.Chat) -> bool | None:
    """Return whether a chat asks the model to reason, or None if it leaves that to the template."""
    if chat.HasField("enable_thinking"):
        return chat.enable_thinking
    return chat.reasoning_effort != "none" if chat.reasoning_effort else None


def characters_in(chat: api.Chat) -> int:
    """Count the text that is sure to reach the prompt. A template may leave reasoning out."""
    count = sum(len(tool.description) + len(tool.parameters) for tool in chat.tools)
    for message in chat.messages:
        count += len(message.role) + len(message.content)
        if message.parts:
            count += sum(len(part.text) for part in message.parts)
        if message.tool_calls:
            count += sum(1 + len(call.name) + len(call.arguments) for call in message.tool_calls)
    return count


def _as_parts(content: str | list[dict[str, str]]) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _followed_by(content: str | list[dict[str, str]], text: str) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content + text
    if "text" in content[-1]:
        return content[:-1] + _as_parts(content[-1]["text"] + text)
    return content + _as_parts(text)


def _has_calls_and_no_image(message: dict[str, Any]) -> bool:
    return "tool_calls" in message and isinstance(message["content"], str)


def _with_calls_in_content(message: dict[str, Any]) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    functions = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
    parts = [message["content"], *(f"<tool_call>\n{function}\n</tool_call>" for function in functions)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, parts))}


def _with_reasoning_moved(message: dict[str, Any], needs: frozenset[Need]) -> dict[str, Any]:
    if "reasoning_content" not in message:
        return message
    rest = dict(message)
    thinking = {"thinking": rest.pop("reasoning_content")}
    if Need.REASONING_AS_THINKING in needs:
        return rest | thinking
    return rest | {"content": [{"type": "thinking"} | thinking, *_as_parts(message["content"])]}


def _up_to_the_cut(text: str) -> str:
    before, cut, after = text.rpartition(_CUT)
    if not cut:
        problem = "is set, but the chat template leaves out the last message's content"
        raise InvalidRequest(problem, field="chat.continue_final_message")
    # A template that dropped the space after the cut would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()
