"""The flags that choose a workload, its load and its latency limits, for every command that runs one."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import click

from ropeway.cli.flags.output import FILE
from ropeway.cli.flags.request_files import read_schema
from ropeway.cli.flags.settings import COUNT, Command, Number, together

if TYPE_CHECKING:
    from ropeway.loadtest.settings import Requests, Settings

SEED = click.IntRange(0, 2**32 - 1)
_TOKEN_ID = click.IntRange(0, 2**24 - 1)
_TOKENS = click.IntRange(1, 1_000_000)
_SHARE = Number(0, 1)
_SCALE = Number(0.001, 1000)
_MILLISECONDS = Number(0, 86_400_000, min_open=True)


class TenantMix(click.ParamType):  # type: ignore[type-arg]  # It is not generic in every click that we support.
    name = "NAME[=WEIGHT],..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, float]:
        mix = {}
        for item in value.split(","):
            name, equals, weight = (part.strip() for part in item.partition("="))
            if name in mix:
                self.fail(f"{name!r} is given twice", param, ctx)
            mix[name] = Number(0, 1e6, min_open=True).convert(weight, param, ctx) if equals else 1.0
        return mix


def workload_options(command: Command) -> Command:
    """What to send, how fast, and the limits to judge it by. Their values go to `load_settings`."""
    option = click.option
    return together(
        option("--workload", type=FILE, help="A trace, in CSV or JSON Lines.", show_default="generated"),
        option("--rows", type=COUNT, help="Use the workload's first rows.", show_default="all, or 64 generated"),
        option("--workload-seed", type=SEED, default=0, help="Seed of lengths, arrivals and every other draw."),
        option("--prompt-median", type=_TOKENS, default=96, help="Median tokens in a generated prompt."),
        option("--output-median", type=_TOKENS, default=72, help="Median tokens in a generated output."),
        option("--prompt-max", type=_TOKENS, help="Clip longer prompts.", show_default="5.3 medians if generated"),
        option("--output-max", type=_TOKENS, help="Clip longer outputs.", show_default="4.4 medians if generated"),
        option("--sigma", type=Number(0, 10), default=0.8, help="Spread of generated lengths; 0 gives fixed ones."),
        option("--length-scale", type=_SCALE, default=1.0, help="Multiply every length by this."),
        option("--long-share", type=_SHARE, default=0.0, help="Share of the prompts that are long."),
        option("--long-tokens", type=_TOKENS, default=2048, help="Length of a long prompt."),
        option("--prefix-groups", type=click.IntRange(0, 1_000_000), default=0, help="Groups that share a prefix."),
        option("--prefix-tokens", type=_TOKENS, default=512, help="Length of the prefix added for a group."),
        option("--turns", type=click.IntRange(1, 1000), default=1, help="Rows in each conversation."),
        option("--stop-share", type=_SHARE, default=0.0, help="Share of the answers that end before max_tokens."),
        option("--cancel-share", type=_SHARE, default=0.0, help="Share of the requests cancelled in mid-answer."),
        option("--tenant-mix", type=TenantMix(), help="Tenants, and their shares of the requests: web=3,batch=1."),
        option("--clients", type=click.IntRange(1, 10_000), default=16, help="Requests in flight in a closed loop."),
        option("--rate", type=Number(0.001, 1e6), help="Run an open loop, at this many requests a second."),
        option("--burstiness", type=Number(0, 100), default=1.0, help="Of arrivals: 0 is even, 1 Poisson, 3 bursty."),
        option("--replay", is_flag=True, help="Run an open loop, at the workload's own timestamps."),
        option("--time-scale", type=_SCALE, default=1.0, help="Multiply replayed times by this; 0.5 doubles the rate."),
        option("--limit-first-token-ms", type=_MILLISECONDS, help="Goodput's limit on the wait for the first token."),
        option("--limit-inter-token-ms", type=_MILLISECONDS, help="Goodput's limit on a request's mean gap."),
        option("--limit-total-ms", type=_MILLISECONDS, help="Goodput's limit on a request's whole time."),
    )(command)


def measuring_options(command: Command) -> Command:
    """What only a run against real servers needs. Their values go to `load_settings` too."""
    option = click.option
    return together(
        option("--repeats", type=click.IntRange(1, 1000), default=3, help="Timed rounds for each target."),
        option("--seed", type=SEED, help="Seed of the prompts.", show_default="new for each run"),
        option("--min-token-id", type=_TOKEN_ID, default=1000, help="Lowest id in a prompt."),
        option("--max-token-id", type=_TOKEN_ID, default=29_999, help="Highest id in a prompt."),
        option("--timeout", type=click.IntRange(1, 86_400), default=600, help="Seconds that one request may take."),
        option("--embed", metavar="N", type=click.IntRange(1, 2048), help="Embed N inputs in each request."),
        option("--json-schema", metavar="FILE", callback=read_schema, help="Hold each answer to this schema."),
        option("--adapter", metavar="NAME", multiple=True, help="A LoRA adapter. Repeat it, and they take turns."),
    )(command)


def load_settings(values: Mapping[str, Any]) -> "Settings":
    """Takes a command's values, of which it ignores those of other flags. `.workload` of the result is built."""
    from ropeway.loadtest.settings import Settings
    from ropeway.loadtest.statistics import Limits
    from ropeway.loadtest.workload import Recipe

    recipe = Recipe(**{each.name: values[each.name] for each in fields(Recipe) if values[each.name] is not None})
    milliseconds = (values[f"limit_{name}_ms"] for name in ("first_token", "inter_token", "total"))
    limits = Limits(*(each and each / 1000 for each in milliseconds))
    settings = Settings(recipe, values["clients"], limits, **(_measuring(values) if "repeats" in values else {}))
    with plain_errors():
        _ = settings.workload
    return settings


def _measuring(values: Mapping[str, Any]) -> dict[str, Any]:
    if values["min_token_id"] >= values["max_token_id"]:
        raise click.ClickException(f"--min-token-id is {values['min_token_id']}, but must be below --max-token-id")
    return {
        "repeats": values["repeats"],
        # With a fixed default, a second run would find its prompts in the server's prefix cache.
        "seed": secrets.randbits(32) if values["seed"] is None else values["seed"],
        "token_ids": range(values["min_token_id"], values["max_token_id"] + 1),
        "timeout_seconds": values["timeout"],
        "requests": _requests(values),
    }


def _requests(values: Mapping[str, Any]) -> "Requests":
    from ropeway.loadtest.settings import Requests

    of_answers = {
        "--json-schema": values["json_schema"],
        "--adapter": values["adapter"],
        "--turns": values["turns"] > 1,
        "--stop-share": values["stop_share"],
        "--cancel-share": values["cancel_share"],
    }
    if values["embed"] and (flag := next((flag for flag, given in of_answers.items() if given), None)):
        raise click.UsageError(f"{flag} is for generated answers, which --embed does not ask for")
    if values["json_schema"] and values["stop_share"]:
        raise click.UsageError("--json-schema and --stop-share both say where an answer ends; keep one")
    return Requests(values["embed"] or 0, values["json_schema"], values["adapter"])


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turns a bad workload or target into one line and exit status 1."""
    from ropeway.loadtest.target import TargetError
    from ropeway.loadtest.workload import WorkloadError

    try:
        yield
    except (TargetError, WorkloadError) as error:
        raise click.ClickException(str(error)) from None
