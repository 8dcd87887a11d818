"""`ropeway chat`."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import click

from ropeway.cli.flags.connection import (
    connect,
    connection_options,
    explain,
    first_contact,
    model_option,
    plain_failures,
    with_chosen_model,
)
from ropeway.cli.flags.request import (
    check_request_flags,
    image_option,
    is_structured,
    options_from,
    request_options,
    system_messages,
    user_message,
)
from ropeway.cli.flags.request_files import MAX_REQUEST_BYTES, image_part
from ropeway.cli.terminal.answer_printer import AnswerPrinter, why_incomplete
from ropeway.cli.terminal.screen import note

if TYPE_CHECKING:
    from ropeway.client import Client, Completion, ModelInfo, Options, ToolCall

_WHEN_FULL = "Send /clear to start a new conversation."


@click.command()
@model_option
@image_option
@request_options
@connection_options
def chat(**flags: Any) -> None:
    """Hold a conversation. Each line of standard input is a turn.

    Ctrl-C stops an answer, /image FILE adds an image to the next turn, /clear forgets the conversation, and Ctrl-D or
    /exit leaves. When the model calls tools, the next lines are their results, one for each call.
    """
    with plain_failures():
        from ropeway.client import Client

        check_request_flags(flags)
        flags = with_chosen_model(flags)
        info = first_contact(flags, flags["adapter"])
        if not info.has_chat_template:
            raise click.ClickException("the server's model has no chat template; `ropeway generate` can continue text")
        typed = bool(sys.stdin and sys.stdin.isatty())
        opening = system_messages(flags["system"])
        if typed:
            note(f"{info.model}. Ctrl-C stops an answer, /clear starts again, and Ctrl-D leaves.")
        with connect(Client, flags) as client:
            conversation = _Conversation(client, info, options_from(flags), list(opening), typed, flags["images"])
            for line in _typed_lines() if typed else _piped_lines():
                if line.strip() in ("/exit", "/quit"):
                    break
                if line.strip() == "/clear":
                    conversation.restart(opening)
                elif line.split()[:1] == ["/image"]:
                    conversation.attach(line.strip().removeprefix("/image").strip())
                elif line.strip():
                    conversation.say(line)


@dataclass
class _Conversation:
    client: "Client"
    info: "ModelInfo"
    options: "Options"
    messages: list[dict[str, Any]]
    typed: bool  # A person can go on after a turn that fails. A script's later turns would make no sense.
    images: list[dict[str, Any]]  # For the user's next turn.
    calls: tuple["ToolCall", ...] = ()  # Those of the last answer.
    results: list[dict[str, Any]] = field(default_factory=list)  # Of the first few of `calls`.

    def restart(self, opening: list[dict[str, str]]) -> None:
        self.messages = list(opening)
        self.calls = ()
        self.results = []
        self.images = []

    def attach(self, source: str) -> None:
        """A terminal quotes or escapes the name of a file that is dragged into it."""
        if not os.path.exists(source):
            with contextlib.suppress(ValueError):
                [source] = shlex.split(source)
        try:
            if not source:
                raise click.BadParameter("give a file's name after /image")
            self.images.append(image_part(source))
        except click.BadParameter as error:
            self._report(error.message)

    def say(self, line: str) -> None:
        """Take a line as the result of the next call that has none, or else as the user's turn."""
        if not self.calls:
            self._turn([user_message(line, self.images)], self.options)
            self.images = []
        else:
            self.results.append(self.calls[len(self.results)].result_message(line))
            if len(self.results) == len(self.calls):
                # A call that was required of this turn too would keep the model from ever answering.
                self._turn(self.results, {**self.options, "tool_choice": None})
                self.results = []
        if self.calls and self.typed:
            call = self.calls[len(self.results)]
            note(f"Type the result of {call.name} ({call.id}).")

    def _turn(self, added: list[dict[str, Any]], options: "Options") -> None:
        """What was shown of a stopped answer stays in the conversation. A turn that got none is dropped."""
        from ropeway.client import InvalidRequest, RopewayError

        messages = [*self.messages, *added]
        printer = AnswerPrinter()
        said = []
        answer = None
        problem = None
        try:
            with self.client.stream(messages, **options) as stream:
                for chunk in stream:
                    said.append(chunk.text)
                    printer.add(chunk)
                answer = stream.result()
            printer.finish(answer)
            problem = self._check_length(answer)
        except KeyboardInterrupt:
            if not self.typed:
                raise
            printer.abandon(end_line=True)
        except RopewayError as error:
            printer.abandon(end_line=bool(said))
            problem = (isinstance(error, InvalidRequest) and self._overflow(messages)) or explain(error)
        if answer and answer.finish_reason == "tool_calls":
            self.messages = [*messages, answer.as_message()]
            self.calls = answer.tool_calls
        elif said:
            self.messages = [*messages, {"role": "assistant", "content": "".join(said)}]
            self.calls = ()
        if problem:
            self._report(problem)

    def _report(self, problem: str) -> None:
        if not self.typed:
            raise click.ClickException(problem)
        note(f"Error: {problem}")

    def _check_length(self, answer: "Completion") -> str | None:
        """Tell of a full context, and return the problem if an answer that was cut short is of no use."""
        if answer.finish_reason == "length" and self._fills(answer.usage.prompt_tokens + len(answer.token_ids)):
            note(f"The answer was cut short, because the context is full. {_WHEN_FULL}")
        return why_incomplete(answer, structured=is_structured(self.options))

    def _fills(self, tokens: int) -> bool:
        return tokens >= self.info.max_context_tokens

    def _overflow(self, messages: list[dict[str, Any]]) -> str | None:
        from ropeway.client import RopewayError

        info = self.info
        wanted = self.options.get("max_tokens") or 1
        room = min(info.max_input_tokens, info.max_context_tokens - wanted)
        with contextlib.suppress(RopewayError):
            tools = self.options.get("tools")
            adapter = self.options.get("adapter")
            tokens = len(self.client.tokenize(messages, tools=tools, adapter=adapter, timeout=10))
            if 0 < room < tokens:
                earlier = any(message["role"] == "assistant" for message in messages)
                advice = _WHEN_FULL if earlier else "Send a shorter message."
                return f"the context is full: the conversation has {tokens} tokens, and {room} fit. {advice}"
        return None


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # Gives `input` editing and history.

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are then one turn.
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # `input` would put its prompt among the answers.
                click.echo("> ", nl=False, err=True)
                yield input()
        except KeyboardInterrupt:
            click.echo(err=True)
        except UnicodeDecodeError:
            note("Error: that line is not in the terminal's encoding")
        except EOFError:
            click.echo(err=True)
            return


def _piped_lines() -> Iterator[str]:
    number = 0
    while sys.stdin and (line := sys.stdin.buffer.readline(MAX_REQUEST_BYTES + 1)):
        number += 1
        if len(line) > MAX_REQUEST_BYTES:
            raise click.ClickException(f"line {number} of standard input is over {MAX_REQUEST_BYTES >> 20} MiB")
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise click.ClickException(f"line {number} of standard input is not valid UTF-8") from None
