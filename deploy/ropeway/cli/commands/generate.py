"""`ropeway generate`."""

import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import click

from ropeway.cli.commands.private import served
from ropeway.cli.flags.connection import connect, connection_options, first_contact, plain_failures, with_chosen_model
from ropeway.cli.flags.request import (
    as_prompt,
    check_request_flags,
    check_template_flags,
    image_option,
    is_structured,
    options_from,
    raw_option,
    request_options,
    scoring_options,
)
from ropeway.cli.flags.request_files import MAX_REQUEST_BYTES
from ropeway.cli.flags.settings import DEFAULT_MODEL
from ropeway.cli.terminal.answer_printer import AnswerPrinter, why_incomplete
from ropeway.supervision.signals import run_loop

if TYPE_CHECKING:
    from ropeway.client import AsyncClient, ModelInfo

_ONE_STREAM = "--workers=1", "--max-num-seqs=1"


@click.command()
@click.argument("prompt", required=False)
@click.option("--serve", is_flag=True, help="Start a private server for this one answer, in place of --target.")
@click.option(
    "--model",
    help="Which of the server's models answers. With --serve, a hub id or a folder.",
    show_default=f"its only one, or {DEFAULT_MODEL}",
)
@raw_option
@image_option
@request_options
@scoring_options
@connection_options
def generate(prompt: str | None, serve: bool, **flags: Any) -> None:
    """Stream an answer to PROMPT, or to standard input if PROMPT is - or left out.

    A tool call, and each score of the prompt, is a line of JSON. Separated reasoning goes to standard error.
    """
    with plain_failures():
        from ropeway.client import AsyncClient

        check_request_flags(flags)
        check_template_flags(flags)
        text = _text_of(prompt)
        with served(flags, _ONE_STREAM) if serve else nullcontext(with_chosen_model(flags)) as flags:
            run_loop(_print_answer(connect(AsyncClient, flags), first_contact(flags, flags["adapter"]), text, flags))


def _text_of(prompt: str | None) -> str:
    try:
        if prompt is not None and prompt != "-":
            return prompt.encode().decode()
        if sys.stdin is None or (prompt is None and sys.stdin.isatty()):
            raise click.ClickException("give a PROMPT, or send one to standard input")
        if len(data := sys.stdin.buffer.read(MAX_REQUEST_BYTES + 1)) > MAX_REQUEST_BYTES:
            raise click.ClickException(f"standard input is over {MAX_REQUEST_BYTES >> 20} MiB")
        text = data.decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    except UnicodeError:
        raise click.ClickException("the prompt is not valid UTF-8") from None
    if not text:
        raise click.ClickException("give a PROMPT: standard input is empty")
    return text


async def _print_answer(client: "AsyncClient", info: "ModelInfo", text: str, flags: dict[str, Any]) -> None:
    from ropeway.client import RopewayError

    check_template_flags(flags, info)
    options = options_from(flags)
    printer = AnswerPrinter()
    async with client, client.stream(as_prompt(text, flags, info), **options) as stream:
        begun = False
        try:
            async for chunk in stream:
                printer.add(chunk)
                begun = begun or bool(chunk.token_ids)
        except RopewayError:
            printer.abandon(end_line=begun)
            raise
        answer = await stream.result()
    printer.finish(answer)
    if problem := why_incomplete(answer, structured=is_structured(options)):
        raise click.ClickException(problem)
