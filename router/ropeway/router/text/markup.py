"""How a model marks its reasoning and its tool calls, as found from its chat template.

A format is a few regular expressions. The grammar that holds a model to it and the parser that reads it are both built
from them, so the two cannot disagree. They keep to the syntax that Rust and Python share.
"""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

_GAP = r"[ \n]{0,2}"
# Between two JSON tokens may come a space, or up to two line breaks and an indent. So a model cannot pad for ever.
SPACE = r"(?:\x20|\n{1,2}[\x20\t]{0,32})?"
FREE_TEXT_ONLY = "\0"  # No call holds this character as itself, so a mask that allows it is not within one.
LEAD = r"\n{0,2}"  # Line breaks just before the first call belong to the call, and not to the text.
TOOL_NAME_CHARACTER = "[A-Za-z0-9_.:/-]"
TOOL_NAME = TOOL_NAME_CHARACTER + "{1,128}"
GEMMA_QUOTE = '<|"|>'


class Notation(Enum):
    """How a call's arguments are written, when each value shows its own type."""

    JSON = auto()
    GEMMA = auto()  # As JSON, but keys are bare, and a string lies between two of GEMMA_QUOTE with no escapes.
    KEYWORDS = auto()  # As a call in Python, with each value in JSON.


@dataclass(frozen=True)
class Elements:
    """The tags around each argument's key and bare value. They are also regular expressions that match themselves."""

    key_start: str
    key_end: str
    value_end: str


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
    arguments: Notation | Elements = Notation.JSON
    markers: tuple[str, ...] = ()  # These may be special tokens, which otherwise have no text.
    turn_ends: tuple[str, ...] = ()  # Tokens that end the model's turn, which a checkpoint's settings may leave out.


@dataclass(frozen=True)
class ReasoningTags:
    opening: str
    closing: str
    separator: str  # What the template puts between the closing tag and the answer.
    lead: str = ""  # A line break, if the model may write one before the opening tag.
    recur: bool = False  # Whether the model may open its reasoning again, anywhere in its text.

    @property
    def markers(self) -> list[str]:
        """The parts of the tags that may be special tokens."""
        return re.findall(r"<[^>]+>|\[[^]]+]", self.opening + self.closing)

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
    arguments=Elements("<parameter=", ">\n", "\n</parameter>\n"),
    markers=HERMES.markers,
)

_GLM_END = f"</tool_call>{_GAP}"
_GLM = ToolFormat(
    name="glm",
    opener="<tool_call>",
    before_name="<tool_call>",
    after_name=r"\n",
    between=_GLM_END + "<tool_call>",
    end=_GLM_END,
    arguments=Elements("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    markers=(*HERMES.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    turn_ends=("<|user|>", "<|observation|>"),
)
_GLM_ON_ONE_LINE = replace(
    _GLM, after_name="", arguments=Elements("<arg_key>", "</arg_key><arg_value>", "</arg_value>")
)

_GEMMA4 = ToolFormat(
    name="gemma4",
    opener=r"<\|tool_call>",
    before_name=r"<\|tool_call>call:",
    after_name="",
    between=r"<tool_call\|><\|tool_call>call:",
    end=r"<tool_call\|>",
    arguments=Notation.GEMMA,
    markers=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    turn_ends=("<turn|>", "<|tool_response>"),
)

_OLMO3 = ToolFormat(
    name="olmo3",
    opener="<function_calls>",
    before_name="<function_calls>",
    after_name="",
    between=r"\n",
    end=f"</function_calls>{_GAP}",
    arguments=Notation.KEYWORDS,
    markers=("<function_calls>", "</function_calls>"),
    turn_ends=("<|im_end|>",),
)

# In Harmony, an answer is a run of messages, each with a header that names its channel. A call is a message with a
# recipient, which comes before or after the channel. So it has a parser and a grammar of its own.
HARMONY_START = "<|start|>assistant"
HARMONY_TAGS = ReasoningTags("<|channel|>analysis<|message|>", "<|end|>", "")
HARMONY_BEFORE_BODY = r"(?:(?: | ?<\|constrain\|> ?)(?:json|JSON|code))?<\|message\|>"
HARMONY = ToolFormat(
    name="harmony",
    opener=r" to=functions\.",
    before_name=r" to=functions\.",
    after_name=HARMONY_BEFORE_BODY,
    between=None,
    end="",
    markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    turn_ends=("<|return|>", "<|call|>"),
)

_THINK = ReasoningTags("<think>", "</think>", "\n\n")
_REASONING_TAGS = (
    ReasoningTags("<|channel>thought", "<channel|>", "", recur=True),
    _THINK,
    ReasoningTags("[THINK]", "[/THINK]", ""),
)
_FORMATS = (HERMES, _LLAMA3, _MISTRAL_TAGGED, _QWEN_XML, _GLM, _GEMMA4, _OLMO3, HARMONY)
TOOL_FORMATS = tuple(each.name for each in _FORMATS)
MARKERS = frozenset(marker for each in (*_FORMATS, *_REASONING_TAGS) for marker in each.markers)


def tool_format_of(template: str, chosen: str | None = None) -> ToolFormat | None:
    """Return the format with the chosen name, or else the one that the template shows."""
    mistral = _MISTRAL_TAGGED if "[ARGS]" in template else _MISTRAL_LIST
    glm = _GLM_ON_ONE_LINE if "</arg_key><arg_value>" in template else _GLM
    signs = {
        HARMONY: _is_harmony(template),
        _GEMMA4: "<|tool_call>" in template and GEMMA_QUOTE in template,
        _QWEN_XML: "<function=" in template and "<parameter=" in template,
        mistral: "[TOOL_CALLS]" in template,
        glm: "<tool_call>" in template and "<arg_key>" in template,
        HERMES: "<tool_call>" in template,
        _LLAMA3: "<|start_header_id|>" in template and bool(re.search(r'"parameters\\?":', template)),
        _OLMO3: "<function_calls>" in template and "<functions>" in template,
    }
    return next((each for each, shown in signs.items() if (each.name == chosen if chosen else shown)), None)


def reasoning_tags_of(template: str) -> ReasoningTags | None:
    if _is_harmony(template):
        return HARMONY_TAGS
    tags = next((tags for tags in _REASONING_TAGS if tags.opening in template or tags.closing in template), None)
    if tags is _THINK and "[gMASK]" in template:  # GLM puts a line break on both sides of its reasoning, or on neither.
        line_break = "\n" if r"\n<think>" in template else ""
        return replace(_THINK, separator=line_break, lead=line_break)
    return tags


def _is_harmony(template: str) -> bool:
    return all(marker in template for marker in ("<|start|>", "<|channel|>", "<|message|>"))
