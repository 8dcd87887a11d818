"""`ropeway chat`."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from ropeway.cli.connection import connect, connection_options, explain, first_contact, plain_failures
from ropeway.cli.request_options import MAX_REQUEST_BYTES, options_from, request_options, system_messages
from ropeway.cli.screen import note, show

if TYPE_CHECKING:
    from ropeway.client import Client, ModelInfo, Options

_WHEN_FULL = "Send /clear to start a new conversation."


@click.command()
@request_options
@connection_options
def chat(**flags: Any) -> None:
    """Hold a conversation. Each line of standard input is a turn.

    Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit leaves.
    """
    with plain_failures():
        from ropeway.client import Client

        info = first_contact(flags)
        if not info.has_chat_template:
            raise click.ClickException("the server's model has no chat template; `ropeway generate` can continue text")
        typed, opening = bool(sys.stdin and sys.stdin.isatty()), system_messages(flags["system"])
        if typed:
            note(f"{info.model}. Ctrl-C stops an answer, /clear starts again, and Ctrl-D leaves.")
        with connect(Client, flags) as client:
            conversation = _Conversation(client, info, options_from(flags), list(opening), typed)
            for line in _typed_lines() if typed else _piped_lines():
                if line.strip() in ("/exit", "/quit"):
                    break
                if line.strip() == "/clear":
                    conversation.messages = list(opening)
                elif line.strip():
                    conversation.turn(line)


@dataclass
class _Conversation:
    client: "Client"
    info: "ModelInfo"
    options: "Options"
    messages: list[dict[str, str]]
    typed: bool  # A person can go on after a turn that fails. A script's later turns would make no sense.

    def turn(self, line: str) -> None:
        """What was shown of a stopped answer stays in the conversation. A turn that got none is dropped."""
        from ropeway.client import InvalidRequest, RopewayError

        messages, said, problem = [*self.messages, {"role": "user", "content": line}], [], None
        try:
            with self.client.stream(messages, **self.options) as stream:
                for chunk in stream:
                    said.append(chunk.text)
                    show(chunk.text)
                answer = stream.result()
            show("\n")
            if answer.finish_reason == "length" and self._fills(answer.usage.prompt_tokens + len(answer.token_ids)):
                note(f"The answer was cut short, because the context is full. {_WHEN_FULL}")
        except KeyboardInterrupt:
            if not self.typed:
                raise
            show("\n")
        except RopewayError as error:
            show("\n" * bool(said))
            problem = (isinstance(error, InvalidRequest) and self._overflow(messages)) or explain(error)
        if said:
            self.messages = [*messages, {"role": "assistant", "content": "".join(said)}]
        if problem and not self.typed:
            raise click.ClickException(problem)
        if problem:
            note(f"Error: {problem}")

    def _fills(self, tokens: int) -> bool:
        return tokens >= self.info.max_context_tokens

    def _overflow(self, messages: list[dict[str, str]]) -> str | None:
        from ropeway.client import RopewayError

        info, wanted = self.info, self.options.get("max_tokens") or 1
        room = min(info.max_input_tokens, info.max_context_tokens - wanted)
        with contextlib.suppress(RopewayError):
            if 0 < room < (tokens := len(self.client.tokenize(messages, timeout=10))):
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
