"""Prints an answer as it arrives. Its reasoning goes to standard error, and the rest to standard output."""

import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from ropeway.cli.terminal.screen import harmless, note, show

if TYPE_CHECKING:
    from ropeway.client import Chunk, Completion, ToolCall

_LARGEST_EXPONENT = 700  # math.exp overflows a little above it.


class AnswerPrinter:
    """Text is printed as it is. A score of the prompt, and a tool call, are each a line of JSON."""

    def __init__(self) -> None:
        self._reasoning_open = False
        self._text_shown = False

    def add(self, chunk: "Chunk") -> None:
        for score in chunk.prompt_logprobs:
            _show_json(asdict(score))
        if chunk.reasoning:
            click.secho(harmless(chunk.reasoning), nl=False, err=True, dim=True)
            self._reasoning_open = not chunk.reasoning.endswith("\n")
        if chunk.text:
            self._end_reasoning()
            show(chunk.text)
            self._text_shown = True

    def finish(self, answer: "Completion") -> None:
        """Calls are printed only now, so that a program that reads them never gets a part of one."""
        self._end_reasoning()
        if self._text_shown or not (answer.tool_calls or answer.prompt_logprobs):
            show("\n")
        if answer.finish_reason == "tool_calls":
            for call in answer.tool_calls:
                _show_call(call)
        logprobs = [score.logprob for score in answer.prompt_logprobs if score.logprob is not None]
        if logprobs:
            total = math.fsum(logprobs)
            perplexity = math.exp(min(-total / len(logprobs), _LARGEST_EXPONENT))
            note(f"Scored {len(logprobs):,} tokens: log-probability {total:.4f}, perplexity {perplexity:.6g}.")

    def abandon(self, *, end_line: bool) -> None:
        """End the open lines of an answer that has failed or been stopped."""
        self._end_reasoning()
        show("\n" * end_line)

    def _end_reasoning(self) -> None:
        if self._reasoning_open:
            click.echo(err=True)
        self._reasoning_open = False


def why_incomplete(answer: "Completion", *, structured: bool) -> str | None:
    """Return a message if the answer ran out of tokens where a part is of no use."""
    if answer.finish_reason != "length":
        return None
    if answer.tool_calls:
        where = "among its tool calls"
    elif structured:
        where = "before it had the form that was asked for"
    elif answer.reasoning and not answer.text:
        where = "while the model was reasoning"
    else:
        return None
    return f"the answer was cut short after {len(answer.token_ids):,} tokens, {where}; see --max-tokens"


def _show_call(call: "ToolCall") -> None:
    """The arguments keep the model's spelling of numbers. JSON has line ends only between its values."""
    head = json.dumps({"id": call.id, "name": call.name}, ensure_ascii=False).removesuffix("}")
    arguments = call.arguments.replace("\r", " ").replace("\n", " ")
    show(f'{head}, "arguments": {arguments}}}\n')


def _show_json(value: Any) -> None:
    show(json.dumps(value) + "\n")
