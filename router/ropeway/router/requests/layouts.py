"""The two ways in which models lay an answer out: with tags around its parts, or as Harmony's messages."""

from dataclasses import replace
from functools import partial
from typing import Protocol

from ropeway.protos import inference_pb2 as api
from ropeway.router.errors import InvalidRequest
from ropeway.router.grammars.answer_grammar import AnswerGrammar, Form, answer_grammar
from ropeway.router.grammars.harmony_grammar import harmony_grammar
from ropeway.router.parsing.calls import Callees, CallParser
from ropeway.router.parsing.harmony import Channel, HarmonyParser
from ropeway.router.parsing.output import OutputParser, TaggedParser
from ropeway.router.parsing.reasoned_calls import CallMarkup
from ropeway.router.parsing.reasoning import ReasoningParser
from ropeway.router.parsing.stray_thoughts import StrayThoughts
from ropeway.router.text.chat import thinking_switch
from ropeway.router.text.markup import HARMONY, HARMONY_START, HARMONY_TAGS, ReasoningTags, ToolFormat

_EFFORT_TOKENS = {"minimal": 256, "low": 1024, "medium": 4096}  # A higher effort has no budget.


class Layout(Protocol):
    markers: tuple[str, ...]  # The markup that may be special tokens.

    def after_prompt(self, form: Form, request: api.GenerateRequest, tail: str) -> Form:
        """Complete a form from the end of the prompt, which shows where in the answer the model starts."""

    def grammar(self, form: Form) -> AnswerGrammar:
        """Return the grammar, which has no source if none is needed. Call it on one of the GrammarThreads."""

    def parser(self, form: Form, separate: bool, callees: Callees) -> OutputParser | None:
        """Return None if the whole output is text."""


def layout_of(tags: ReasoningTags | None, tool_format: ToolFormat | None) -> Layout:
    return _HarmonyLayout() if tags is HARMONY_TAGS else _TaggedLayout(tags, tool_format)


def effort_budget(chat: api.Chat) -> int | None:
    """Return the tokens of reasoning that a chat's effort allows a model that was not trained to heed one."""
    return _EFFORT_TOKENS.get(chat.reasoning_effort) if chat.reasoning_effort and thinking_switch(chat) else None


class _TaggedLayout:
    def __init__(self, tags: ReasoningTags | None, tool_format: ToolFormat | None) -> None:
        self.markers = (*(tags.markers if tags else ()), *(tool_format.markers if tool_format else ()))
        self._tags = tags

    def after_prompt(self, form: Form, request: api.GenerateRequest, tail: str) -> Form:
        _check_output_differs_from_calls(form)
        tags = self._tags
        if tags is None:
            return form
        if form.budget is None:
            form = replace(form, budget=effort_budget(request.chat))
        if tags.recur:
            form = replace(form, not_in_text=tuple(tags.markers))
        if tail.rstrip().endswith(tags.opening):
            return replace(form, tags=tags, opened=True)
        if request.chat.continue_final_message and (begun := _text_of(request.chat.messages[-1]).lstrip()):
            within = begun.startswith(tags.opening) and tags.closing not in begun
            return replace(form, tags=tags, opened=True) if within else replace(form, in_text=tags.recur)
        if not (request.HasField("chat") or request.HasField("reasoning")):
            return form
        if tail.rstrip().endswith(tags.closing):
            # GLM's template leaves the line break after the tag for the model to write.
            lacks_separator = bool(tags.lead) and tail.endswith(tags.closing)
            return replace(form, in_text=(lacks_separator or tags.recur) and form.structured is None)
        if form.structured is None or not form.structured.grammar:
            return replace(form, tags=tags)
        # A Lark grammar may allow text that starts as the opening tag does, so the model cannot be left to choose.
        asked = thinking_switch(request.chat) or form.budget is not None
        return replace(form, tags=tags, must_reason=True) if asked else form

    def grammar(self, form: Form) -> AnswerGrammar:
        return answer_grammar(form) if form.is_constrained else AnswerGrammar()

    def parser(self, form: Form, separate: bool, callees: Callees) -> OutputParser | None:
        # Stop strings also end reasoning that stays in an answer of free text, so that one is not parsed.
        if not (separate or form.is_constrained or form.is_budgeted):
            return None
        reasoning = None
        if form.tags:
            reasoning = ReasoningParser(form.tags, form.opened, separate, _markup_in_reasoning(form, callees))
        elif form.in_text and self._tags:
            reasoning = ReasoningParser(self._tags, opened=False, separate=separate)
            reasoning.skip_reasoning()
        markup = form.tool_format if form.tools else None
        parser = TaggedParser(reasoning, CallParser(markup, form.calls_only_at_start, callees) if markup else None)
        if self._tags and self._tags.recur and separate and not form.is_constrained:
            return StrayThoughts(self._tags, parser)
        return parser


class _HarmonyLayout:
    """gpt-oss was trained to heed an effort, so an effort gives it no budget."""

    markers = HARMONY.markers

    def after_prompt(self, form: Form, request: api.GenerateRequest, tail: str) -> Form:
        if tail.endswith(HARMONY_TAGS.opening):
            return replace(form, tags=HARMONY_TAGS, opened=True)
        if tail.endswith(HARMONY_START) or (request.HasField("chat") and not request.chat.continue_final_message):
            return replace(form, tags=HARMONY_TAGS)
        return replace(form, in_text=True)

    def grammar(self, form: Form) -> AnswerGrammar:
        return harmony_grammar(form) if form.is_constrained or form.is_budgeted else AnswerGrammar()

    def parser(self, form: Form, separate: bool, callees: Callees) -> OutputParser:
        opened = Channel.TEXT if form.in_text else Channel.REASONING if form.opened else None
        verbatim = form.structured is not None and not form.must_call
        return HarmonyParser(opened, separate, verbatim, {tool.name for tool in form.tools.values()}, callees)


def _text_of(message: api.ChatMessage) -> str:
    return message.content + "".join(part.text for part in message.parts)


def _check_output_differs_from_calls(form: Form) -> None:
    if form.structured is None or form.tool_format is None or not form.tools or form.must_call:
        return
    kind = str(form.structured.WhichOneof("kind"))
    if form.tool_format.anchored or not kind.startswith("json"):
        problem = 'could not be told from a tool call: send it without tools, or with a tool choice of "none"'
        raise InvalidRequest(problem, field=f"structured_output.{kind}")


def _markup_in_reasoning(form: Form, callees: Callees) -> CallMarkup | None:
    if not (form.tool_format and form.may_call_while_reasoning):
        return None
    # If only one call is allowed, any before the last is a draft.
    markup = form.tool_format if form.parallel else replace(form.tool_format, between=None)
    return CallMarkup(markup.before_name, partial(CallParser, markup, True, callees))
