"""Learns what a chat template takes by rendering small chats, since its source is a program that could do anything."""

from collections.abc import Callable, Sequence

from ropeway.protos import inference_pb2 as api
from ropeway.router.text.history import Need
from ropeway.router.text.markup import HARMONY_TAGS

Render = Callable[[api.Chat, frozenset[Need]], str | None]  # It gives None if the template refuses the chat.

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
HARMONY_EFFORTS = ("low", "medium", "high")  # Its template prints any word, but the model knows only these.
_MARK = "probe_7f3a"  # No template holds this.
_TOOL = api.Tool(name=_MARK, description="?", parameters='{"type": "object", "properties": {}}')
# The tools that show each need.
_ODD_TOOLS = {
    Need.WHOLE_TOOLS: api.Tool(name=_MARK),
    Need.DEFAULTS_AS_TEXT: api.Tool(
        name=_MARK, description="?", parameters='{"type": "object", "properties": {"n": {"enum": [1], "default": 1}}}'
    ),
}
# The histories that show each need. A need's histories depend only on the needs above it.
_HISTORIES = {
    Need.CONTENT_AS_PARTS: ["user"],
    Need.CALLS_AS_TEXT: ["user call"],
    Need.RESULTS_AS_USERS: ["user call tool"],
    Need.PAIRED_RESULTS: ["user tool"],
    Need.ALTERNATING_ROLES: ["user user", "user assistant assistant user", "user call tool user"],
    Need.LATER_SYSTEM_AS_USERS: [
        "user system",
        "user system assistant user",
        "user assistant system user",
        "system user assistant system user",
    ],
    Need.FIRST_SYSTEM_AS_USERS: ["system user"],
    Need.A_USER: ["system", "system assistant"],
    Need.USER_FIRST: ["assistant user", "call tool user"],
    Need.SYSTEM_IN_LAST_USERS: ["system user call tool"],
    Need.ONE_CALL_A_TURN: ["user call call tool tool"],
    Need.TEXT_BEFORE_MARKER: ["user assistant call tool"],
    Need.TEXT_APART_FROM_CALLS: ["user assistant call tool"],
    Need.NO_EMPTY_ANSWERS: ["user empty user"],
    Need.REASONING_AS_THINKING: ["user thought call tool"],
    Need.REASONING_AS_PART: ["user thought call tool"],
    Need.TEXT_IN_REASONING: ["user thought assistant call tool"],
    Need.NO_CHANNELS_IN_TEXT: ["user channels user"],
}


def shows_tools(render: Render) -> bool:
    chat = api.Chat(messages=[api.ChatMessage(role="user", content="?")], tools=[_TOOL])
    return _MARK in (render(chat, frozenset()) or "")


def needs_of(render: Render, with_tools: bool, image_marker: str = "") -> frozenset[Need]:
    """Return each change with which the template shows the whole of a history that it otherwise does not."""
    needs: frozenset[Need] = frozenset()
    for need, histories in _HISTORIES.items():
        failing = [each for each in histories if not _shows_all(render, each, needs, with_tools)]
        if any(_shows_all(render, each, needs | {need}, with_tools) for each in failing):
            needs |= {need}
    for need, tool in _ODD_TOOLS.items() if with_tools else ():
        if render(api.Chat(messages=[api.ChatMessage(role="user", content="?")], tools=[tool]), needs) is None:
            needs |= {need}
    if image_marker and image_marker not in (render(_result_with_image(with_tools), needs) or ""):
        needs |= {Need.RESULT_IMAGES_AS_USERS}
    return needs


def efforts_of(render: Render, known: Sequence[str]) -> dict[str, str]:
    """Return the nearest effort that the template accepts for each effort, and the higher of two that are as near."""
    question = api.ChatMessage(role="user", content="?")
    accepted = [
        effort
        for effort in reversed(known)
        if render(api.Chat(messages=[question], enable_thinking=True, reasoning_effort=effort), frozenset()) is not None
    ]
    nearest = {}
    for rank, effort in enumerate(EFFORTS):
        # An effort that asks for some reasoning must not turn it off.
        distances = {each: abs(EFFORTS.index(each) - rank) for each in accepted if each != "none" or effort == "none"}
        if distances:
            nearest[effort] = min(distances, key=distances.__getitem__)
    return nearest


def _result_with_image(with_tools: bool) -> api.Chat:
    chat = api.Chat(messages=[api.ChatMessage(role="user", content="?")], tools=[_TOOL] if with_tools else [])
    chat.messages.add(role="assistant").tool_calls.add(id="1", name=_MARK, arguments="{}")
    chat.messages.add(role="tool", tool_call_id="1", content="?").parts.add(image=api.Image())
    return chat


def _shows_all(render: Render, history: str, needs: frozenset[Need], with_tools: bool) -> bool:
    chat = api.Chat(tools=[_TOOL] if with_tools else [])
    marks = {f"{_MARK}_{index}": kind for index, kind in enumerate(history.split())}
    for index, (mark, kind) in enumerate(marks.items()):
        if kind == "call":
            chat.messages.add(role="assistant").tool_calls.add(id=str(index), name=mark, arguments="{}")
        elif kind == "thought":
            chat.messages.add(role="assistant", reasoning=mark)
        elif kind == "channels":
            chat.messages.add(role="assistant", content=f"{HARMONY_TAGS.opening}?{HARMONY_TAGS.closing}{mark}")
        elif kind == "empty":
            chat.messages.add(role="assistant")
        else:
            chat.messages.add(role=kind, content=mark)
    text = render(chat, needs) or ""
    if any(f"{quote}type{quote}: {quote}thinking" in text for quote in "'\""):
        return False  # The template has printed a list of parts that it does not know.
    answered = [text.find(mark) for mark, kind in marks.items() if kind in ("assistant", "call")]
    return all(mark in text for mark, kind in marks.items() if kind != "empty") and answered == sorted(answered)
