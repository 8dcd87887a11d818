"""Puts a chat's history into the one form in which a template sees it, whichever API it came from.

The APIs allow histories that templates refuse, or render with parts left out. Every history gets a few changes, and
the rest are made only for a template that needs them, so that any other gives the prompt that transformers would.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import count, groupby
from operator import attrgetter
from typing import Any, Self

from ropeway.protos import inference_pb2 as api
from ropeway.router.text.json_text import read_json
from ropeway.router.text.markup import HARMONY_TAGS

_ROLES = {"developer": "system", "function": "tool"}

Mixed = tuple[str | int, ...]  # The texts of a message that has images, and the index of each among the chat's.


class Need(Enum):
    """A change that a template needs in a chat, or it would refuse the chat or leave a part out."""

    CONTENT_AS_PARTS = auto()  # Even a text is a list of parts, which the renderer makes of it.
    CALLS_AS_TEXT = auto()
    RESULTS_AS_USERS = auto()
    PAIRED_RESULTS = auto()  # Each result has the id of just one call before it. Any other becomes the user's.
    ALTERNATING_ROLES = auto()  # The user and the assistant take turns. Calls and results do not count as turns.
    LATER_SYSTEM_AS_USERS = auto()
    FIRST_SYSTEM_AS_USERS = auto()
    A_USER = auto()
    USER_FIRST = auto()
    SYSTEM_IN_LAST_USERS = auto()  # The template puts it there itself, but only if that message ends the history.
    ONE_CALL_A_TURN = auto()
    TEXT_BEFORE_MARKER = auto()  # The template drops or moves the text beside calls, so the renderer places it.
    TEXT_APART_FROM_CALLS = auto()
    WHOLE_TOOLS = auto()  # Every tool has a description and parameters, so the renderer fills them in.
    RESULT_IMAGES_AS_USERS = auto()
    DEFAULTS_AS_TEXT = auto()  # The default of a parameter with an enum is a string, so the renderer spells it as one.
    NO_EMPTY_ANSWERS = auto()
    REASONING_AS_THINKING = auto()  # The renderer gives it under the key "thinking".
    REASONING_AS_PART = auto()  # The renderer gives it as a part of the content, of the type "thinking".
    TEXT_IN_REASONING = auto()  # The template takes the text beside calls for reasoning, and refuses to have both.
    NO_CHANNELS_IN_TEXT = auto()  # An answer that has kept Harmony's analysis in its text gives that up as reasoning.


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(slots=True)
class Turn:
    """One message of the normal form. Its texts stay in lists until the end, so that joining many takes linear time."""

    role: str
    texts: list[str | Mixed] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""  # Of the call whose result this is.

    @classmethod
    def of(cls, message: api.ChatMessage, image_indexes: Iterator[int]) -> Self:
        content = _with_parts(message, image_indexes) if message.parts else message.content
        return cls(
            _ROLES.get(message.role, message.role),
            [content] if content else [],
            [message.reasoning] if message.reasoning else [],
            [Call(call.id, call.name, _arguments(call.arguments)) for call in message.tool_calls],
            message.tool_call_id,
        )

    @property
    def images(self) -> list[int]:
        return [part for text in self.texts if isinstance(text, tuple) for part in text if isinstance(part, int)]

    @property
    def content(self) -> str | list[dict[str, str]]:
        """A text, or the parts that templates take if there are images."""
        plain = [text for text in self.texts if isinstance(text, str)]
        if len(plain) == len(self.texts):
            return "\n\n".join(plain)
        parts: list[list[str] | None] = []  # None stands for an image.
        for text in self.texts:
            for index, part in enumerate(text if isinstance(text, tuple) else [text]):
                if isinstance(part, int):
                    parts.append(None)
                elif not index and parts and parts[-1]:
                    parts[-1].append(part)
                else:
                    parts.append([part])
        return [{"type": "text", "text": "\n\n".join(part)} if part else {"type": "image"} for part in parts]

    @property
    def reasoning(self) -> str:
        return "\n\n".join(self.thoughts)

    def absorb(self, later: "Turn") -> None:
        self.texts += later.texts
        self.thoughts += later.thoughts
        self.calls += later.calls


def normal_form(messages: Iterable[api.ChatMessage], needs: frozenset[Need]) -> list[Turn]:
    """Return the turns of a history of one message or more."""
    image_indexes = count()
    turns = [Turn.of(message, image_indexes) for message in messages]
    if Need.NO_CHANNELS_IN_TEXT in needs:
        for turn in turns:
            _take_analysis_from_text(turn)
    turns = list(_whole_turns(turns))
    turns = _joined(_with_results_in_order(turns), _is_note_on_result)
    if Need.PAIRED_RESULTS in needs:
        _pair_by_id(turns)
    if Need.ONE_CALL_A_TURN in needs:
        turns = list(_with_one_call_a_turn(turns))
    if Need.RESULT_IMAGES_AS_USERS in needs:
        turns = list(_with_images_after_results(turns))
    if Need.TEXT_APART_FROM_CALLS in needs:
        turns = list(_with_text_apart_from_calls(turns))
    for index, turn in enumerate(turns):
        _restate(turn, needs, is_first=index == 0)
    _add_opening_user(turns, needs)
    if Need.ALTERNATING_ROLES in needs:
        turns = list(_alternating(_joined(turns, _have_one_speaker)))
    if Need.SYSTEM_IN_LAST_USERS in needs:
        _move_system_to_last_user(turns)
    if Need.NO_EMPTY_ANSWERS in needs:
        for turn in turns:
            if turn.role == "assistant" and not (turn.texts or turn.calls):
                turn.texts.append(" ")
    return turns


def _with_parts(message: api.ChatMessage, image_indexes: Iterator[int]) -> str | Mixed:
    if not any(part.HasField("image") for part in message.parts):
        return message.content + "".join(part.text for part in message.parts)
    parts = [next(image_indexes) if part.HasField("image") else part.text for part in message.parts]
    return tuple(part for part in (message.content, *parts) if part != "")


def _arguments(text: str) -> dict[str, Any]:
    """Templates need an object. A call that max_tokens cut short has none, and must not fail the next turn."""
    try:
        arguments = read_json(text)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _take_analysis_from_text(turn: Turn) -> None:
    content = turn.content
    if turn.role == "assistant" and isinstance(content, str) and content.startswith(HARMONY_TAGS.opening):
        *thoughts, last = content.split(HARMONY_TAGS.opening)[1:]
        last, _, text = last.partition(HARMONY_TAGS.closing)
        turn.thoughts += [each.removesuffix(HARMONY_TAGS.closing) for each in (*thoughts, last)]
        turn.texts = [text] if text else []


def _joined(turns: Iterable[Turn], belong_together: Callable[[Turn, Turn], bool]) -> list[Turn]:
    kept: list[Turn] = []
    for turn in turns:
        if kept and belong_together(kept[-1], turn):
            kept[-1].absorb(turn)
        else:
            kept.append(turn)
    return kept


def _whole_turns(messages: Iterable[Turn]) -> Iterator[Turn]:
    """Clients send a system prompt in pieces, and an answer's reasoning, text and calls as messages of their own."""
    for role, group in groupby(messages, attrgetter("role")):
        run = list(group)
        if role == "system" or any(turn.calls for turn in run):
            yield from _joined(run, lambda earlier, later: True)
        elif role == "assistant":
            yield from _joined(run, lambda earlier, later: not earlier.texts)
        else:
            yield from run


def _is_note_on_result(earlier: Turn, later: Turn) -> bool:
    """As a user's turn, the note would start a new question, and templates drop the reasoning before one."""
    return earlier.role == "tool" and later.role == "system"


def _have_one_speaker(earlier: Turn, later: Turn) -> bool:
    return earlier.role == later.role != "tool" and not (earlier.calls or later.calls)


def _with_results_in_order(turns: list[Turn]) -> Iterator[Turn]:
    """Put results straight after their calls, in the calls' order, since few templates show the ids that pair them."""
    rounds: list[list[Turn]] = [[]]
    for turn in turns:
        if turn.role == "assistant":
            rounds.append([])
        rounds[-1].append(turn)
    for first, *rest in filter(None, rounds):
        yield first
        if first.calls:
            yield from _paired(first.calls, [turn for turn in rest if turn.role == "tool"])
        yield from (turn for turn in rest if turn.role != "tool" or not first.calls)


def _paired(calls: list[Call], results: list[Turn]) -> Iterator[Turn]:
    """A result with no call's id takes the first free place. An empty one holds a place that later results skip."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call.id].append(place)
    placed: dict[int, Turn] = {}
    others: deque[Turn] = deque()
    for result in results:
        if places[result.call_id]:
            placed[places[result.call_id].popleft()] = result
        else:
            others.append(result)
    for place, call in enumerate(calls):
        if not placed and not others:
            break
        if place not in placed:
            placed[place] = others.popleft() if others else Turn("tool")
        result = placed.pop(place)
        result.call_id = result.call_id or call.id
        yield result
    yield from others


def _pair_by_id(turns: list[Turn]) -> None:
    """The results are already in their calls' order."""
    unanswered: deque[Call] = deque()
    for turn in turns:
        if turn.role != "tool":
            if len({call.id for call in turn.calls} - {""}) < len(turn.calls):
                turn.calls = [replace(call, id=str(place)) for place, call in enumerate(turn.calls)]
            unanswered = deque(turn.calls)
        elif unanswered:
            turn.call_id = unanswered.popleft().id
        else:
            turn.role = "user"
            turn.call_id = ""


def _with_one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Each call is followed by its own result."""
    waiting: deque[Turn] = deque()
    for turn in turns:
        while waiting and turn.role != "tool":
            yield waiting.popleft()
        yield turn
        if turn.role == "tool" and waiting:
            yield waiting.popleft()
        waiting.extend(Turn("assistant", calls=[call]) for call in turn.calls[1:])
        del turn.calls[1:]
    yield from waiting


def _with_images_after_results(turns: list[Turn]) -> Iterator[Turn]:
    """The images of a round's results follow them all, in a user's turn."""
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        images: list[int] = []
        for turn in group:
            if are_results and turn.images:
                images += turn.images
                parts = [part for text in turn.texts for part in (text if isinstance(text, tuple) else [text])]
                turn.texts = [part for part in parts if isinstance(part, str)]
            yield turn
        if images:
            yield Turn("user", [tuple(images)])


def _with_text_apart_from_calls(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        if turn.texts and turn.calls:
            yield Turn(turn.role, turn.texts, turn.thoughts)
            yield Turn(turn.role, calls=turn.calls)
        else:
            yield turn


def _restate(turn: Turn, needs: frozenset[Need], is_first: bool) -> None:
    """Turn what the template has no words for into plain text. It stays in its place, for the prefix cache's sake."""
    if turn.calls and Need.CALLS_AS_TEXT in needs:
        calls = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
        turn.texts += [json.dumps(call, ensure_ascii=False) for call in calls]
        turn.calls = []
    if turn.calls and turn.thoughts and Need.TEXT_IN_REASONING in needs and not turn.images:
        turn.thoughts += map(str, turn.texts)
        turn.texts = []
    if turn.role == "tool" and Need.RESULTS_AS_USERS in needs:
        turn.role = "user"
        turn.call_id = ""
    if turn.role == "system" and (Need.FIRST_SYSTEM_AS_USERS if is_first else Need.LATER_SYSTEM_AS_USERS) in needs:
        turn.role = "user"


def _add_opening_user(turns: list[Turn], needs: frozenset[Need]) -> None:
    start = 1 if turns[0].role == "system" else 0
    lacks_user = Need.A_USER in needs and all(turn.role != "user" for turn in turns)
    opens_wrongly = Need.USER_FIRST in needs and start < len(turns) and turns[start].role in ("assistant", "tool")
    if lacks_user or opens_wrongly:
        turns.insert(start, Turn("user"))


def _alternating(turns: list[Turn]) -> Iterator[Turn]:
    """Where only calls and results come between two turns of one speaker, the other gets an empty turn."""
    speaker = ""
    for turn in turns:
        if turn.role in ("user", "assistant") and not turn.calls:
            if turn.role == speaker:
                yield Turn("assistant" if speaker == "user" else "user")
            speaker = turn.role
        yield turn


def _move_system_to_last_user(turns: list[Turn]) -> None:
    users = [turn for turn in turns if turn.role == "user"]
    if turns[0].role == "system" and users and turns[-1].role != "user":
        users[-1].texts[:0] = turns.pop(0).texts
