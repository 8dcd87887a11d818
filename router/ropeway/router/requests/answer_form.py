"""Works out what form a request's answer must take, and makes the grammar for the worker and the parser to match."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import xxhash

from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2
from ropeway.router.errors import InvalidRequest
from ropeway.router.grammars.answer_grammar import AnswerGrammar, Form, answer_grammar
from ropeway.router.parsing.answer import Answer, ParsedAnswer, PlainAnswer
from ropeway.router.parsing.calls import ArgumentsParser, CallParser
from ropeway.router.parsing.json_arguments import JsonArguments
from ropeway.router.parsing.reasoned_calls import CallMarkup
from ropeway.router.parsing.reasoning import ReasoningParser
from ropeway.router.parsing.sets import FilteredArguments, RepeatFilter
from ropeway.router.parsing.xml_arguments import XmlArguments
from ropeway.router.text.chat import ChatRenderer
from ropeway.router.text.markup import FREE_TEXT_ONLY, ToolFormat
from ropeway.router.text.model_folder import ModelFolder
from ropeway.router.text.token_bytes import TokenBytes
from ropeway.router.text.vocabulary import MarkedTokenBytes

CallParsers = Callable[[ToolFormat, bool], CallParser]  # The flag says whether calls come only at the start.

_PROMPT_TAIL_TOKENS = 24  # Enough for a tag and the line breaks after it, even with a token for each byte.


def _text_of(message: api.ChatMessage) -> str:
    return message.content + "".join(part.text for part in message.parts)


def needs_masks(request: api.GenerateRequest) -> bool:
    """Whether validating the request may build a grammar, which must be done on one of the GrammarThreads."""
    return bool(request.HasField("structured_output") or request.chat.tools or request.reasoning.HasField("max_tokens"))


@dataclass(frozen=True)
class Reading:
    answer: Answer | None = None  # It parses the output, unless that is plain text.
    unenforced: tuple[str, ...] = ()  # The keywords of the tools' schemas that the grammar leaves out.


class AnswerForms:
    def __init__(self, model: ModelFolder, chats: ChatRenderer | None, separate_reasoning: bool) -> None:
        self._model = model
        self._tags = chats.reasoning_tags if chats else None
        self._tool_format = chats.tool_format if chats else None
        self._separate_reasoning = separate_reasoning
        markers = [self._tags.opening, self._tags.closing] if self._tags else []
        markers += self._tool_format.markers if self._tool_format else ()
        self.pieces = MarkedTokenBytes(model, markers)
        self._spelled = TokenBytes(model.tokenizer)
        for token, added in model.tokenizer.get_added_tokens_decoder().items():
            if added.special or added.content in markers:
                self._spelled[token] = added.content.encode()

    def apply(self, request: api.GenerateRequest, submit: link_pb2.Submit, stops: Sequence[str]) -> Reading:
        """Add any grammar to `submit`, and return how to read the answer."""
        if request.skip_special_tokens or not request.HasField("skip_special_tokens"):
            return self._apply(request, submit, stops, self.pieces)
        reading = self._apply(request, submit, stops, self._spelled)
        return reading if reading.answer else Reading(PlainAnswer(self._spelled, stops))

    def _apply(
        self, request: api.GenerateRequest, submit: link_pb2.Submit, stops: Sequence[str], pieces: TokenBytes
    ) -> Reading:
        may_reason = self._tags is not None and (request.HasField("chat") or request.HasField("reasoning"))
        if not (may_reason or needs_masks(request) or request.chat.HasField("tool_choice")):
            return Reading()
        form = self._with_reasoning(self._form(request), request, submit.prompt)
        constrained = form.structured is not None or form.tool_format is not None
        budgeted = form.tags is not None and request.reasoning.HasField("max_tokens")
        if constrained or budgeted:
            _check_stopping(request.stopping, form, submit)
        grammar = answer_grammar(form) if constrained else AnswerGrammar()
        if constrained:
            submit.grammar.source = grammar.source
        if budgeted:
            submit.grammar.budget.CopyFrom(self._budget(form, request.reasoning.max_tokens))

        separate = self._separate_reasoning if request.HasField("chat") else constrained or budgeted
        separate = request.reasoning.separate if request.reasoning.HasField("separate") else separate
        if not (constrained or form.tags):
            return Reading()
        call_parser = _call_parsers(form, grammar, submit)
        reasoning = None
        # Stop strings also end reasoning that stays in an answer of free text, so that one is not parsed.
        if form.tags and (separate or constrained or budgeted):
            reasoning = ReasoningParser(form.tags, form.opened, separate, _markup_in_reasoning(form, call_parser))
        calls = call_parser(form.tool_format, form.calls_only_at_start) if form.tool_format and form.tools else None
        repeats = RepeatFilter(grammar.sets) if grammar.sets else None
        if not (reasoning or calls or repeats):
            return Reading(PlainAnswer(pieces, stops))
        return Reading(ParsedAnswer(pieces, stops, reasoning, calls, repeats), grammar.unenforced)

    def _form(self, request: api.GenerateRequest) -> Form:
        output = request.structured_output
        kind = output.WhichOneof("kind")
        if request.HasField("structured_output") and kind is None:
            problem = "is empty; it takes one of json_schema, json_object, regex, choice and grammar"
            raise InvalidRequest(problem, field="structured_output")
        chat = request.chat
        form = Form(
            structured=output if kind and (kind != "json_object" or output.json_object) else None,
            tool_format=self._tool_format if chat.tools else None,
            tools=_callable_tools(chat),
            must_call=bool(chat.tool_choice.name) or chat.tool_choice.mode == api.ToolChoice.MODE_REQUIRED,
            parallel=not chat.tool_choice.name
            and (chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")),
        )
        may_be_either = form.structured is not None and form.tools and not form.must_call
        if may_be_either and form.tool_format and (form.tool_format.anchored or not str(kind).startswith("json")):
            problem = 'could not be told from a tool call: send it without tools, or with a tool choice of "none"'
            raise InvalidRequest(problem, field=f"structured_output.{kind}")
        return form

    def _with_reasoning(self, form: Form, request: api.GenerateRequest, prompt: Sequence[int]) -> Form:
        """The end of the prompt shows whether the template has opened the reasoning, or ruled it out."""
        if self._tags is None:
            return form
        tail = b"".join([self.pieces[token] for token in prompt[-_PROMPT_TAIL_TOKENS:]]).rstrip()
        if tail.endswith(self._tags.opening.encode()):
            return replace(form, tags=self._tags, opened=True)
        if request.chat.continue_final_message and (begun := _text_of(request.chat.messages[-1]).lstrip()):
            within = begun.startswith(self._tags.opening) and self._tags.closing not in begun
            return replace(form, tags=self._tags, opened=True) if within else form
        expected = request.HasField("chat") or request.HasField("reasoning")
        if not expected or tail.endswith(self._tags.closing.encode()):
            return form
        if form.structured is None or not form.structured.grammar:
            return replace(form, tags=self._tags)
        # A Lark grammar may allow text that starts as the opening tag does, so the model cannot be left to choose.
        asked = request.chat.enable_thinking or request.reasoning.HasField("max_tokens")
        return replace(form, tags=self._tags, must_reason=True) if asked else form

    def _budget(self, form: Form, tokens: int) -> link_pb2.ReasoningBudget:
        assert form.tags
        closing = form.tags.closing
        # Behind another character, because some tokenizers put a space before a text.
        encode = partial(self._model.tokenizer.encode, add_special_tokens=False)
        free_text_id = encode("\n" + FREE_TEXT_ONLY).ids[-1]
        probes = form.may_call_while_reasoning and self.pieces[free_text_id] == FREE_TEXT_ONLY.encode()
        return link_pb2.ReasoningBudget(
            tokens=tokens,
            opening_tag=b"" if form.opened else form.tags.opening.encode(),
            closing_tag=closing.encode(),
            closing_ids=encode("\n" + closing).ids[len(encode("\n").ids) :],
            free_text_id=free_text_id if probes else None,
        )


def _callable_tools(chat: api.Chat) -> dict[int, api.Tool]:
    choice = chat.tool_choice
    field = "chat.tool_choice"
    if choice.mode not in api.ToolChoice.Mode.values():
        raise InvalidRequest(f"has the unknown mode {choice.mode}", field=field)
    if choice.mode == api.ToolChoice.MODE_NONE:
        if choice.name:
            raise InvalidRequest("names a tool, but its mode allows no call", field=field)
        return {}
    tools = {index: tool for index, tool in enumerate(chat.tools) if choice.name in ("", tool.name)}
    if choice.name and not tools:
        raise InvalidRequest(f'names "{choice.name[:128]}", which is not among the tools', field=field)
    if choice.mode == api.ToolChoice.MODE_REQUIRED and not tools:
        raise InvalidRequest("requires a call, but there are no tools", field=field)
    return tools


def _check_stopping(stopping: api.Stopping, form: Form, submit: link_pb2.Submit) -> None:
    """Refuse what would end an answer before its form is complete, or keep it from ending then."""
    if form.structured is not None:
        feature, fields = "structured output", ["stop", "stop_token_ids", "min_tokens", "ignore_eos"]
    else:
        feature = "tools" if form.tool_format else "a budget for reasoning"
        fields = ["stop_token_ids", "min_tokens", "ignore_eos"]
    for name in fields:
        if getattr(stopping, name):
            raise InvalidRequest(f"cannot be used with {feature}", field=f"stopping.{name}")
    if not submit.stop_token_ids:
        raise InvalidRequest(f"this model has no end-of-turn token, so it cannot be used with {feature}")


def _call_parsers(form: Form, grammar: AnswerGrammar, submit: link_pb2.Submit) -> CallParsers:
    # An id depends only on the request and the call's place, so a resumed answer has the same ones.
    seeded = link_pb2.Submit(prompt=submit.prompt, seed=submit.seed).SerializeToString() if form.tools else b""
    digest = xxhash.xxh3_128_digest(seeded)
    tools = grammar.arguments

    def call_id(index: int) -> str:
        return "call_" + xxhash.xxh3_128_hexdigest(digest, seed=index)[:24]

    def arguments_parser(name: str) -> ArgumentsParser:
        tool = tools.get(name)  # Only resumed tokens can name another, and the worker then refuses them.
        parser = XmlArguments(tool.spellings) if tool and tool.spellings else JsonArguments()
        return FilteredArguments(parser, tool.sets) if tool and tool.sets else parser

    return lambda markup, anchored: CallParser(markup, anchored, call_id, arguments_parser)


def _markup_in_reasoning(form: Form, call_parser: CallParsers) -> CallMarkup | None:
    if not (form.tool_format and form.may_call_while_reasoning):
        return None
    # If only one call is allowed, any before the last is a draft.
    markup = form.tool_format if form.parallel else replace(form.tool_format, between=None)
    return CallMarkup(markup.before_name, partial(call_parser, markup, True))
