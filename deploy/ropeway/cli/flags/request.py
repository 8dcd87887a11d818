"""The flags that shape a request, for every command that sends prompts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import click

from ropeway.cli.flags.request_files import read_grammar, read_images, read_schema, read_tools
from ropeway.cli.flags.settings import Command, Number, one_of, together

if TYPE_CHECKING:
    from ropeway.client import ModelInfo, Options, Prompt

_MOST = 2**32 - 1
_ID = click.IntRange(0, _MOST)
_PENALTY = Number(-2, 2)
_SHARE = Number(0, 1)

# The flags that give an answer its form, by the names of their options in the client.
FORM_FLAGS = {
    "json_schema": "--json-schema",
    "json_object": "--json-object",
    "regex": "--regex",
    "choices": "--choice",
    "grammar": "--grammar",
}
_TEMPLATE_FLAGS = {
    "system": "--system",
    "images": "--image",
    "no_thinking": "--no-thinking",
    "reasoning_effort": "--reasoning-effort",
    "tools": "--tools",
    "tool_choice": "--tool-choice",
    "no_parallel_tool_calls": "--no-parallel-tool-calls",
}
# The switches that set an option of the client to False.
_TURNED_OFF = {
    "no_thinking": "enable_thinking",
    "no_parallel_tool_calls": "parallel_tool_calls",
    "no_separate_reasoning": "separate_reasoning",
}

raw_option = click.option("--raw", is_flag=True, help="Continue text as it is, without the model's chat template.")
image_option = click.option(
    "--image",
    "images",
    metavar="FILE",
    multiple=True,
    callback=read_images,
    help="An image to go before the prompt, or its URL. Repeat it for more.",
)


def request_options(command: Command) -> Command:
    def sampling(name: str, kind: Any, text: str) -> Any:
        return click.option(name, type=kind, help=text, show_default="the model's")

    option = click.option
    return together(
        option("--adapter", metavar="NAME", help="A LoRA adapter of the server's.", show_default="the base model"),
        option("--system", metavar="TEXT", help="A system message to go before the prompt."),
        option("--no-thinking", is_flag=True, help="Ask a model that reasons first, such as Qwen3, to answer at once."),
        option("--max-tokens", type=_ID, help="Longest answer.", show_default="the server's"),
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
        *_form_options(),
        *_tool_options(),
        *_reasoning_options(),
        option("--priority", type=one_of("low", "normal", "high"), help="Who goes first.", show_default="normal"),
        option(
            "--timeout",
            type=Number(0, 10**7, min_open=True),
            help="Seconds that one answer may take, retries included.",
            show_default="no limit",
        ),
    )(command)


def scoring_options(command: Command) -> Command:
    return together(
        click.option(
            "--prompt-logprobs",
            metavar="N",
            type=_ID,
            help="Score each token of the prompt, and list N alternatives. --max-tokens may then be 0.",
        ),
        click.option("--prompt-logprobs-start", metavar="POSITION", type=_ID, help="Score only from this token on."),
    )(command)


def _form_options() -> list[Any]:
    option = click.option
    return [
        option(
            "--json-schema",
            metavar="FILE",
            callback=read_schema,
            help="Answer in JSON that fits this schema: a file, or the JSON itself.",
        ),
        option("--json-object", is_flag=True, help="Answer with any JSON object."),
        option("--regex", metavar="PATTERN", help="Answer with text that matches this regular expression."),
        option("--choice", "choices", metavar="TEXT", multiple=True, help="Answer with one of these. Repeat it."),
        option("--grammar", metavar="FILE", callback=read_grammar, help="Answer with text of this Lark grammar."),
    ]


def _tool_options() -> list[Any]:
    option = click.option
    return [
        option(
            "--tools",
            metavar="FILE",
            callback=read_tools,
            help="Tools that the model may call, as OpenAI's API takes them: a file, or the JSON itself.",
        ),
        option("--tool-choice", metavar="CHOICE", help="auto, none, required, or a tool's name.", show_default="auto"),
        option("--no-parallel-tool-calls", is_flag=True, help="Allow an answer one call at most."),
    ]


def _reasoning_options() -> list[Any]:
    option = click.option
    return [
        option(
            "--separate-reasoning",
            is_flag=True,
            help="Keep reasoning out of the answer's text. A chat does so by default.",
        ),
        option("--no-separate-reasoning", is_flag=True, help="Keep reasoning in the answer's text, with its tags."),
        option(
            "--reasoning-effort",
            type=one_of("none", "minimal", "low", "medium", "high", "xhigh", "max"),
            help="How long a model that reasons should do so.",
            show_default="the model's",
        ),
        option("--max-reasoning-tokens", type=_ID, help="Make the model answer after reasoning for this many tokens."),
    ]


def _biases(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[int, float]:
    biases = {}
    for value in values:
        token, equals, bias = value.partition("=")
        if not equals:
            raise click.BadParameter(f"{value!r} is not of the form ID=BIAS")
        biases[_ID(token, option, context)] = Number(-100, 100)(bias, option, context)
    return biases


def options_from(flags: Mapping[str, Any]) -> "Options":
    """Return the client's options for the flags that were given, but for those that `connect` takes."""
    from ropeway.client import Options

    given = {name: flags.get(name) for name in Options.__optional_keys__ - {"tenant", "model"}}
    given = {name: value for name, value in given.items() if not (value is None or value is False or value in ((), {}))}
    forms = [flag for name, flag in FORM_FLAGS.items() if name in given]
    if len(forms) > 1:
        raise click.UsageError(f"{forms[0]} and {forms[1]} cannot be used together")
    if flags["separate_reasoning"] and flags["no_separate_reasoning"]:
        raise click.UsageError("--separate-reasoning and --no-separate-reasoning cannot be used together")
    given |= {name: False for flag, name in _TURNED_OFF.items() if flags[flag]}
    return cast("Options", given)


def is_structured(options: Mapping[str, Any]) -> bool:
    return any(name in options for name in FORM_FLAGS)


def is_scored(options: Mapping[str, Any]) -> bool:
    return "prompt_logprobs" in options or "prompt_logprobs_start" in options


def check_request_flags(flags: Mapping[str, Any]) -> None:
    """Refuse flags that cannot work together, for a command whose requests have no other source of options."""
    options = options_from(flags)
    if options.get("max_tokens") == 0 and not is_scored(options):
        raise click.BadParameter("0 is only for scoring a prompt", param_hint="--max-tokens")
    if flags["tool_choice"] is not None and not flags["tools"]:
        raise click.UsageError("--tool-choice needs --tools")


def system_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def check_template_flags(flags: Mapping[str, Any], info: "ModelInfo | None" = None) -> None:
    flag = next((flag for name, flag in _TEMPLATE_FLAGS.items() if flags.get(name) not in (None, False, [])), None)
    if flag and flags["raw"]:
        raise click.ClickException(f"{flag} needs the chat template, which --raw leaves out")
    if flag and info and not info.has_chat_template:
        raise click.ClickException(f"{flag} needs a chat template, and the server's model has none")


def as_prompt(text: str, flags: Mapping[str, Any], info: "ModelInfo") -> "Prompt":
    if flags["raw"] or not info.has_chat_template:
        return text
    return [*system_messages(flags["system"]), user_message(text, flags.get("images", ()))]


def user_message(text: str, images: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}
