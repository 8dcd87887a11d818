"""How a model marks its reasoning and its tool calls, as found from its chat template.

A format is a few regular expressions. The grammar that holds a model to it and the parser that reads it are both built
from them, so the two cannot disagree. They keep to the syntax that Rust and Python share.
"""

import re
from dataclasses import dataclass

_GAP = r"[ \n]{0,2}"
# Between two JSON tokens may come a space, or up to two line breaks and an indent. So a model cannot pad for ever.
SPACE = r"(?:\x20|\n{1,2}[\x20\t]{0,32})?"
FREE_TEXT_ONLY = "\0"  # No call holds this character as itself, so a mask that allows it is not within one.
LEAD = r"\n{0,2}"  # Line breaks just before the first call belong to the call, and not to the text.
TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,128}"


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `before_name NAME after_name ARGUMENTS`, then `between NAME ...` for each further call, then `end`."""

    name: str
    opener: str  # The shortest start of `before_name` that commits the model to a call.
    before_name: str
    after_name: str
    between: str | None  # None: an answer has one call at most.
    end: str
    anchored: bool = False  # A call is recognized only at the start of the answer.
    xml_arguments: bool = False  # Each argument is an element. Otherwise they are one JSON object.
    markers: tuple[str, ...] = ()  # These may be special tokens, which otherwise have no text.


@dataclass(frozen=True)
class ReasoningTags:
    opening: str
    closing: str
    separator: str  # What the template puts between the closing tag and the answer.

    @property
    def end_after_calls(self) -> str:
        """A regular expression for what may lie between calls within the reasoning and the end of the turn."""
        return rf"(?:\n?{re.escape(self.closing)}\n{{0,{len(self.separator)}}})?"


_COLON = f"{SPACE}:{SPACE}"
_COMMA = f"{SPACE},{SPACE}"
_TYPE = f'"type"{_COLON}"function"{_COMMA}'  # Models copy it from the list of tools.
_JSON_NAME = rf'\{{{SPACE}(?:{_TYPE})?"name"{_COLON}"'
_JSON_ARGUMENTS = f'"{_COMMA}"arguments"{_COLON}'
_JSON_END = rf"{SPACE}\}}"

_HERMES_START = rf"<tool_call>{_GAP}{_JSON_NAME}"
_HERMES_END = f"{_JSON_END}{_GAP}</tool_call>{_GAP}"
HERMES = ToolFormat(
    name="hermes",
    opener="<tool_call>",
    before_name=_HERMES_START,
    after_name=_JSON_ARGUMENTS,
    between=_HERMES_END + _HERMES_START,
    end=_HERMES_END,
    markers=("<tool_call>", "</tool_call>"),
)

# With no tag, an object that only starts with a name is an answer in JSON. It is a call once it has parameters too.
_LLAMA3_ARGUMENTS = f'"{_COMMA}"(?:parameters|arguments)"{SPACE}:'
_LLAMA3 = ToolFormat(
    name="llama3",
    opener=rf'<\|python_tag\|>|\{{{SPACE}{_TYPE}"name"|{_JSON_NAME}{TOOL_NAME}{_LLAMA3_ARGUMENTS}',
    before_name=rf"(?:<\|python_tag\|>{_GAP})?{_JSON_NAME}",
    after_name=_LLAMA3_ARGUMENTS + SPACE,
    between=None,
    end=_JSON_END + _GAP,
    anchored=True,
    markers=("<|python_tag|>",),
)

# A Mistral model may make up an id for a call. It is dropped, since it need not be unique.
_MISTRAL_LIST_END = f'(?:{_COMMA}"id"{_COLON}"[A-Za-z0-9]{{9}}")?{_JSON_END}'
_MISTRAL_LIST = ToolFormat(
    name="mistral",
    opener=r"\[TOOL_CALLS\]",
    before_name=rf"\[TOOL_CALLS\] ?\[{SPACE}{_JSON_NAME}",
    after_name=_JSON_ARGUMENTS,
    between=_MISTRAL_LIST_END + _COMMA + _JSON_NAME,
    end=rf"{_MISTRAL_LIST_END}{SPACE}\]",
    markers=("[TOOL_CALLS]",),
)
_MISTRAL_TAGGED = ToolFormat(
    name="mistral",
    opener=r"\[TOOL_CALLS\]",
    before_name=r"\[TOOL_CALLS\]",
    after_name=r"(?:\[CALL_ID\][A-Za-z0-9]{9})?\[ARGS\]",
    between=r"\[TOOL_CALLS\]",
    end="",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)

_XML_START = rf"<tool_call>{_GAP}<function="
_XML_END = rf"</function>{_GAP}</tool_call>{_GAP}"
_QWEN_XML = ToolFormat(
    name="qwen-xml",
    opener="<tool_call>",
    before_name=_XML_START,
    after_name=r">\n",
    between=_XML_END + _XML_START,
    end=_XML_END,
    xml_arguments=True,
    markers=HERMES.markers,
)

TOOL_FORMATS = ("hermes", "llama3", "mistral", "qwen-xml")
_REASONING_TAGS = (ReasoningTags("<think>", "</think>", "\n\n"), ReasoningTags("[THINK]", "[/THINK]", ""))
MARKERS = frozenset(
    [marker for each in (HERMES, _LLAMA3, _MISTRAL_TAGGED) for marker in each.markers]
    + [tag for tags in _REASONING_TAGS for tag in (tags.opening, tags.closing)]
)


def tool_format_of(template: str, chosen: str | None = None) -> ToolFormat | None:
    """Return the format with the chosen name, or else the one that the template shows."""
    mistral = _MISTRAL_TAGGED if "[ARGS]" in template else _MISTRAL_LIST
    signs = {
        _QWEN_XML: "<function=" in template and "<parameter=" in template,
        mistral: "[TOOL_CALLS]" in template,
        HERMES: "<tool_call>" in template and "<arg_key>" not in template,  # GLM has other arguments in the same tags.
        _LLAMA3: "<|start_header_id|>" in template and bool(re.search(r'"parameters\\?":', template)),
    }
    return next((each for each, shown in signs.items() if (each.name == chosen if chosen else shown)), None)


def reasoning_tags_of(template: str) -> ReasoningTags | None:
    return next((tags for tags in _REASONING_TAGS if tags.opening in template or tags.closing in template), None)
