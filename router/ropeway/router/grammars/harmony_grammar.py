"""The grammar of an answer in Harmony, gpt-oss's format: analysis, and then a final message or one call.

The model may tell the user what it is about to do, in commentary with no recipient.
"""

import re

from ropeway.router.grammars.answer_grammar import AnswerGrammar, Form
from ropeway.router.grammars.arguments import Arguments, arguments_of
from ropeway.router.grammars.lark import Lark, containing, literal, pattern, text_without
from ropeway.router.grammars.structured import structured_rule
from ropeway.router.text.markup import HARMONY, HARMONY_BEFORE_BODY, HARMONY_START, HARMONY_TAGS

_FINAL = r"<\|channel\|>final" + HARMONY_BEFORE_BODY
_COMMENTARY = "<|channel|>commentary<|message|>"
_CALL_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"  # The model is told to use the first, but may use either.
_NEXT_MESSAGE = HARMONY_TAGS.closing + HARMONY_START


def harmony_grammar(form: Form) -> AnswerGrammar:
    lark = Lark()
    content = lark.terminal(text_without(containing("|".join(map(re.escape, HARMONY.markers)))))

    def message(header: str) -> str:
        return lark.terminal(f"{header} {content} {literal(_NEXT_MESSAGE)}")

    final = "" if form.in_text else lark.terminal(pattern(_FINAL))
    is_free = form.structured is None and not form.must_call
    bodies = [lark.terminal(f"{final} {content}")] if is_free else []
    sets = None
    if form.structured is not None and not form.must_call:
        rule, sets = structured_rule(lark, form.structured, None)
        bodies.append(f"{final} {rule}")
    arguments = arguments_of(lark, form.tools, HARMONY.arguments) if form.tools else {}
    calls = [_call(lark, arguments)] if arguments else []

    if form.in_text:
        before_call = message("") if is_free else literal(_NEXT_MESSAGE)
        may_call = form.must_call or is_free
        start = " | ".join([*bodies, *(f"{before_call} {call}" for call in calls if may_call)])
        return AnswerGrammar(lark.source(start), arguments, sets)

    body = lark.rule(" | ".join([*bodies, *calls]))
    preamble = f"{message(literal(_COMMENTARY))}?" if is_free else ""
    analysis = message(literal(HARMONY_TAGS.opening))
    # A budget ends the first message of analysis, so no other may follow it.
    if form.opened:
        reasoning = message("") if form.is_budgeted else f"{message('')} {analysis}*"
    else:
        reasoning = analysis + ("?" if form.is_budgeted else "*")
    return AnswerGrammar(lark.source(f"{reasoning} {preamble} {body}"), arguments, sets)


def _call(lark: Lark, arguments: dict[str, Arguments]) -> str:
    channel = lark.terminal(pattern(_CALL_CHANNEL))
    before_name = lark.terminal(pattern(HARMONY.before_name))
    after_name = lark.terminal(pattern(HARMONY.after_name))
    options = []
    for name, each in arguments.items():
        recipient = f"{before_name} {literal(name)}"
        header = lark.terminal(f"({recipient} {channel} | {channel} {recipient}) {after_name}")
        options.append(f"{header} {each.rule}")
    return lark.rule("\n  | ".join(options))
