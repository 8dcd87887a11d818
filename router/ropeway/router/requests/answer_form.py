"""Works out what form a request's answer must take, and makes the grammar for the worker and the parser to match."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import xxhash

from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2
from ropeway.router.errors import InvalidRequest
from ropeway.router.grammars.answer_grammar import AnswerGrammar, Form
from ropeway.router.grammars.lark import GrammarError
from ropeway.router.parsing.answer import Answer, ParsedAnswer, PlainAnswer
from ropeway.router.parsing.calls import ArgumentsParser, Callees
from ropeway.router.parsing.json_arguments import JsonArguments
from ropeway.router.parsing.sets import FilteredArguments, RepeatFilter
from ropeway.router.requests.layouts import effort_budget, layout_of
from ropeway.router.text.chat import ChatRenderer
from ropeway.router.text.markup import FREE_TEXT_ONLY
from ropeway.router.text.model_folder import ModelFolder
from ropeway.router.text.token_bytes import TokenBytes
from ropeway.router.text.vocabulary import MarkedTokenBytes

_PROMPT_TAIL_TOKENS = 32  # Enough for a tag and the line breaks after it, even with a token for each byte.


def needs_masks(request: api.GenerateRequest) -> bool:
    """Whether validating the request may build a grammar, which must be done on one of the GrammarThreads."""
    budgeted = request.reasoning.HasField("max_tokens") or effort_budget(request.chat) is not None
    return bool(request.HasField("structured_output") or request.chat.tools or budgeted)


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
        self._layout = layout_of(self._tags, self._tool_format)
        markers = self._layout.markers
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
        tail = b"".join([self.pieces[token] for token in submit.prompt[-_PROMPT_TAIL_TOKENS:]])
        form = self._layout.after_prompt(self._form(request), request, tail.decode(errors="replace"))
        is_masked = form.is_constrained or form.is_budgeted
        if not (is_masked or form.tags or form.in_text):
            return Reading()
        if is_masked:
            _check_stopping(request.stopping, form, submit)
        try:
            grammar = self._layout.grammar(form)
        except GrammarError as error:
            raise InvalidRequest(f"cannot be enforced together: {error}", field="chat.tools") from None
        if grammar.source:
            submit.grammar.source = grammar.source
        if form.is_budgeted:
            submit.grammar.budget.CopyFrom(self._budget(form))

        separate = self._separate_reasoning if request.HasField("chat") else is_masked
        separate = request.reasoning.separate if request.reasoning.HasField("separate") else separate
        parser = self._layout.parser(form, separate, _callees(grammar, submit))
        if parser is None:
            return Reading(PlainAnswer(pieces, stops))
        repeats = RepeatFilter(grammar.sets) if grammar.sets else None
        return Reading(ParsedAnswer(pieces, stops, parser, separate, repeats), grammar.unenforced)

    def _form(self, request: api.GenerateRequest) -> Form:
        output = request.structured_output
        kind = output.WhichOneof("kind")
        if request.HasField("structured_output") and kind is None:
            problem = "is empty; it takes one of json_schema, json_object, regex, choice and grammar"
            raise InvalidRequest(problem, field="structured_output")
        chat = request.chat
        return Form(
            budget=request.reasoning.max_tokens if request.reasoning.HasField("max_tokens") else None,
            structured=output if kind and (kind != "json_object" or output.json_object) else None,
            tool_format=self._tool_format if chat.tools else None,
            tools=_callable_tools(chat),
            must_call=bool(chat.tool_choice.name) or chat.tool_choice.mode == api.ToolChoice.MODE_REQUIRED,
            parallel=not chat.tool_choice.name
            and (chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")),
        )

    def _budget(self, form: Form) -> link_pb2.ReasoningBudget:
        assert form.tags
        closing = form.tags.closing
        # Behind another character, because some tokenizers put a space before a text.
        encode = partial(self._model.tokenizer.encode, add_special_tokens=False)
        free_text_id = encode("\n" + FREE_TEXT_ONLY).ids[-1]
        probes = form.may_call_while_reasoning and self.pieces[free_text_id] == FREE_TEXT_ONLY.encode()
        return link_pb2.ReasoningBudget(
            tokens=form.budget,
            opening_tag=b"" if form.opened else (form.tags.lead + form.tags.opening).encode(),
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


def _callees(grammar: AnswerGrammar, submit: link_pb2.Submit) -> Callees:
    tools = grammar.arguments
    # An id depends only on the request and the call's place, so a resumed answer has the same ones.
    seeded = link_pb2.Submit(prompt=submit.prompt, seed=submit.seed).SerializeToString() if tools else b""
    digest = xxhash.xxh3_128_digest(seeded)

    def call_id(index: int) -> str:
        return "call_" + xxhash.xxh3_128_hexdigest(digest, seed=index)[:24]

    def arguments_parser(name: str) -> ArgumentsParser:
        tool = tools.get(name)  # Only resumed tokens can name another, and the worker then refuses them.
        parser = tool.parser() if tool else JsonArguments()
        return FilteredArguments(parser, tool.sets) if tool and tool.sets else parser

    return Callees(call_id, arguments_parser)
