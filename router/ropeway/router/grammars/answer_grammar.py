"""The grammar of a whole answer: its reasoning, if any, and then text, structured output or calls."""

import re
from dataclasses import dataclass, field
from itertools import islice

from ropeway.protos import inference_pb2 as api
from ropeway.router.grammars.arguments import MAX_NAMED_KEYWORDS, Arguments, arguments_of
from ropeway.router.grammars.lark import ANY_TEXT, Lark, containing, literal, pattern, text_without
from ropeway.router.grammars.structured import structured_rule
from ropeway.router.parsing.sets import Sets
from ropeway.router.text.markup import LEAD, ReasoningTags, ToolFormat


@dataclass(frozen=True)
class Form:
    """What an answer may consist of."""

    tags: ReasoningTags | None = None  # Set if it may start with reasoning.
    opened: bool = False  # Whether the prompt has opened the reasoning.
    must_reason: bool = False
    in_text: bool = False  # Whether the prompt ends within the answer's text, or just where that starts.
    not_in_text: tuple[str, ...] = ()  # The markers that free text may not hold.
    budget: int | None = None  # The most tokens of reasoning.
    structured: api.StructuredOutput | None = None
    tool_format: ToolFormat | None = None  # Set if the model sees tools, even if it may call none.
    tools: dict[int, api.Tool] = field(default_factory=dict)  # Those that it may call, by their index.
    must_call: bool = False
    parallel: bool = True

    @property
    def is_constrained(self) -> bool:
        return self.structured is not None or self.tool_format is not None

    @property
    def is_budgeted(self) -> bool:
        return self.tags is not None and self.budget is not None

    @property
    def calls_only_at_start(self) -> bool:
        return self.must_call or self.structured is not None or bool(self.tool_format and self.tool_format.anchored)

    @property
    def may_call_while_reasoning(self) -> bool:
        """A format with no tags for its calls cannot tell one from the JSON that reasoning quotes."""
        return bool(self.tags and self.tools and self.tool_format and not self.tool_format.anchored)


@dataclass(frozen=True)
class AnswerGrammar:
    source: str = ""
    arguments: dict[str, Arguments] = field(default_factory=dict)  # By tool.
    sets: Sets | None = None  # Those of the structured output.

    @property
    def unenforced(self) -> tuple[str, ...]:
        """The first of the keywords that are not enforced, each as its tool's name and a JSON pointer."""
        named = (name + pointer for name, each in self.arguments.items() for pointer in each.unenforced)
        return tuple(islice(named, MAX_NAMED_KEYWORDS))


def answer_grammar(form: Form) -> AnswerGrammar:
    """Build the grammar of an answer whose parts are marked by tags."""
    lark = Lark()
    markup = form.tool_format
    # The parser takes whatever starts with the opening tag for reasoning, so nothing else may start so.
    like_reasoning = _opening(form.tags) + ANY_TEXT if form.tags and not form.opened else None
    bodies = []
    text = calls = ""
    sets = None
    if form.structured is not None and not form.must_call:
        rule, sets = structured_rule(lark, form.structured, like_reasoning)
        bodies.append(rule)
    elif markup and not form.must_call:
        like_call = f"{LEAD}(?:{markup.opener}){ANY_TEXT}" if markup.anchored else containing(markup.opener)
        with_markers = [containing(re.escape(marker)) for marker in form.not_in_text]
        text = text_without(like_call, *with_markers, *filter(None, [like_reasoning]))
        bodies.append(lark.terminal(text))
    arguments = arguments_of(lark, form.tools, markup.arguments) if markup and form.tools else {}
    if markup and arguments:
        lead = lark.terminal(f"{pattern(LEAD) if form.calls_only_at_start else text} {pattern(markup.before_name)}")
        if markup.anchored:  # Text may start as a call does, up to the end of the name, so one terminal must span both.
            bodies.append(f"{_call(lark, markup, arguments, lead)} {pattern(markup.end)}")
        else:
            call = _call(lark, markup, arguments)
            more = f"({lark.terminal(pattern(markup.between))} {call})*" if form.parallel and markup.between else ""
            calls = lark.rule(f"{call} {more}")
            bodies.append(f"{lead} {calls} {pattern(markup.end) if markup.end else ''}")
    body = lark.rule(" | ".join(bodies))
    return AnswerGrammar(lark.source(_with_reasoning(lark, form, body, calls) if form.tags else body), arguments, sets)


def _opening(tags: ReasoningTags) -> str:
    return (f"{tags.lead}?" if tags.lead else "") + re.escape(tags.opening)


def _call(lark: Lark, markup: ToolFormat, arguments: dict[str, Arguments], lead: str = "") -> str:
    after_name = lark.terminal(pattern(markup.after_name)) if markup.after_name else ""
    heads = {name: lark.terminal(f"{lead} {literal(name)} {after_name}") for name in arguments}
    return lark.rule("\n  | ".join(f"{heads[name]} {each.rule}" for name, each in arguments.items()))


def _with_reasoning(lark: Lark, form: Form, body: str, calls: str) -> str:
    """Calls within the reasoning are held to their schemas too, since they are delivered if the turn ends with them."""
    tags, markup = form.tags, form.tool_format
    assert tags
    opening = "" if form.opened else pattern(_opening(tags))
    closing = literal(tags.closing + tags.separator)
    skipped = "" if form.opened or form.must_reason else f" | {body}"
    if not (markup and form.may_call_while_reasoning):
        reasoning = lark.terminal(f"{opening} {text_without(containing(re.escape(tags.closing)))} {closing}")
        return f"{reasoning} {body}{skipped}"
    thought = lark.terminal(text_without(containing(f"{re.escape(tags.closing)}|{markup.before_name}")))
    end = pattern(markup.end) if markup.end else ""
    last = pattern(f"{markup.end}(?:{tags.end_after_calls})")

    def until(before: str, after: str) -> str:
        return lark.terminal(f"{before} {thought} {after}")

    head = pattern(markup.before_name)
    drafts = f"{until(opening, head)} {calls} ({until(end, head)} {calls})*"
    return f"{until(opening, closing)} {body} | {drafts} ({until(end, closing)} {body} | {last}){skipped}"
