"""Standard output, for text that a model or a server wrote. Such text must not drive the terminal."""

import io
import os
import re
import signal
import sys

import click

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_LINE = 1000


def harmless(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r", ""))


def one_line(text: object) -> str:
    return harmless(" ".join(str(text).split()))[:_LONGEST_LINE]


def show(text: str) -> None:
    """A file or a pipe gets the text as it is."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "replace":
        sys.stdout.reconfigure(errors="replace")
    try:
        print(harmless(text) if sys.stdout and sys.stdout.isatty() else text, end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would fail too.
        if isinstance(error, BrokenPipeError):  # Its reader has had enough, as `head` does.
            raise click.exceptions.Exit(128 + signal.SIGPIPE) from None
        raise click.ClickException(f"cannot write to standard output: {error.strerror}") from None


def note(text: str) -> None:
    click.echo(one_line(text), err=True)
