"""The flags that shape a request, for every command that sends prompts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import click

from ropeway.cli.flags import Command, Number, one_of
from ropeway.cli.load_options import together

if TYPE_CHECKING:
    from ropeway.client import ModelInfo, Options, Prompt

MAX_REQUEST_BYTES = 32 << 20
_MOST = 2**32 - 1
_ID, _PENALTY, _SHARE = click.IntRange(0, _MOST), Number(-2, 2), Number(0, 1)

raw_option = click.option("--raw", is_flag=True, help="Continue text as it is, without the model's chat template.")


def request_options(command: Command) -> Command:
    def sampling(name: str, kind: Any, text: str) -> Any:
        return click.option(name, type=kind, help=text, show_default="the model's")

    option = click.option
    return together(
        option("--system", metavar="TEXT", help="A system message to go before the prompt."),
        option("--no-thinking", is_flag=True, help="Ask a model that reasons first, such as Qwen3, to answer at once."),
        option("--max-tokens", type=click.IntRange(1, _MOST), help="Longest answer.", show_default="the server's"),
        option("--min-tokens", type=_ID, help="Let nothing stop the answer before this many tokens."),
        option("--stop", metavar="TEXT", multiple=True, help="End the answer before this text. Repeat it for more."),
        option("--stop-token-id", "stop_token_ids", type=_ID, multiple=True, help="End at this token. Repeatable."),
        option("--ignore-eos", is_flag=True, help="Go on past the model's end-of-text token."),
        sampling("--temperature", Number(0, 100), "Higher is more varied; 0 is greedy."),
        sampling("--top-p", _SHARE, "Sample from the likeliest tokens that make up this probability."),
        sampling("--top-k", _ID, "Sample from this many of the likeliest tokens; 0 is all."),
        sampling("--min-p", _SHARE, "Leave out tokens less likely than this share of the likeliest."),
        sampling("--repetition-penalty", Number(1 / 128, 128), "Above 1, discourage tokens of the prompt and answer."),
        option("--presence-penalty", type=_PENALTY, help="Subtract this from the logit of a token in the answer."),
        option("--frequency-penalty", type=_PENALTY, help="Subtract this from a logit for each use in the answer."),
        option("--logit-bias", metavar="ID=BIAS", multiple=True, callback=_biases, help="Add to a logit. Repeatable."),
        option("--seed", type=click.IntRange(0, 2**64 - 1), help="Repeats a sampled answer.", show_default="random"),
        option("--priority", type=one_of("low", "normal", "high"), help="Who goes first.", show_default="normal"),
        option(
            "--timeout",
            type=Number(0, 10**7, min_open=True),
            help="Seconds that one answer may take, retries included.",
            show_default="no limit",
        ),
    )(command)


def _biases(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[int, float]:
    biases = {}
    for value in values:
        token, equals, bias = value.partition("=")
        if not equals:
            raise click.BadParameter(f"{value!r} is not of the form ID=BIAS")
        biases[_ID(token, option, context)] = Number(-100, 100)(bias, option, context)
    return biases


def options_from(flags: Mapping[str, Any]) -> "Options":
    """Only those that were given. Each has the name of its flag."""
    from ropeway.client import Options

    given = {name: flags.get(name) for name in Options.__optional_keys__ - {"tenant"}}
    given = {name: value for name, value in given.items() if not (value is None or value is False or value in ((), {}))}
    return cast("Options", given | ({"enable_thinking": False} if flags["no_thinking"] else {}))


def system_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def check_template_flags(flags: Mapping[str, Any], info: "ModelInfo | None" = None) -> None:
    flag = "--system" if flags["system"] is not None else flags["no_thinking"] and "--no-thinking"
    if flag and flags["raw"]:
        raise click.ClickException(f"{flag} needs the chat template, which --raw leaves out")
    if flag and info and not info.has_chat_template:
        raise click.ClickException(f"{flag} needs a chat template, and the server's model has none")


def as_prompt(text: str, flags: Mapping[str, Any], info: "ModelInfo") -> "Prompt":
    if flags["raw"] or not info.has_chat_template:
        return text
    return [*system_messages(flags["system"]), {"role": "user", "content": text}]
