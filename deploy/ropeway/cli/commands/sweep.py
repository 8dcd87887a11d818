"""`ropeway sweep`."""

import secrets
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ropeway.cli.commands.compare import html_option, save
from ropeway.cli.commands.loadtest import progress_bar
from ropeway.cli.commands.sweep_server import OwnServer
from ropeway.cli.flags.load import load_settings, measuring_options, plain_errors, workload_options
from ropeway.cli.flags.output import FILE, check_outputs
from ropeway.cli.flags.settings import Number

if TYPE_CHECKING:
    from ropeway.loadtest.document import Document
    from ropeway.loadtest.settings import Settings
    from ropeway.loadtest.sweep.document import Findings

Measure = Callable[["Settings"], "Document"]

_LOAD_SETTINGS = ("clients", "rate", "burstiness", "time-scale")


def _one_round_by_default(command: click.Command) -> click.Command:
    """A sweep is many rounds already."""
    next(each for each in command.params if each.name == "repeats").default = 1
    return command


@_one_round_by_default
@click.command(context_settings={"show_default": True})
@click.argument("server", nargs=-1, metavar="[-- serve MODEL [FLAGS] | -- simulate [FLAGS]]")
@click.option("--vary", metavar="SETTING=VALUE,...", help="A flag of the load or of the server, and its values.")
@click.option("--find-rate", is_flag=True, help="Search for the highest rate that meets the latency limits.")
@click.option("--attainment", type=Number(0, 1, min_open=True), default=0.99, help="Share that must meet the limits.")
@click.option("--trial-seconds", type=Number(0.1, 86_400), default=30.0, help="Seconds of arrivals in a short trial.")
@click.option("--confirm-seconds", type=Number(0, 86_400), default=300.0, help="The same, in a trial that confirms.")
@click.option("--wanted-rate", type=Number(0.001, 1e9), help="Also count the replicas that this rate needs.")
@click.option("--target", multiple=True, default=["127.0.0.1:50051"], metavar="[NAME=]ADDRESS", help="As for loadtest.")
@workload_options
@measuring_options
@click.option("--json", type=FILE, help="Also write every run to this file.")
@html_option
def sweep(server: tuple[str, ...], vary: str | None, json: Path | None, html: Path | None, **values: Any) -> None:
    """Run a load test for each value of one setting, or find the highest rate that meets latency limits.

    It measures running targets, unless a server for it to start follows --.
    """
    from ropeway.loadtest.sweep.document import Findings

    name, _, listed = (vary or "rate").partition("=")
    findings = Findings(name.strip().lstrip("-").replace("_", "-"))
    own = OwnServer.parse(server, closed_loop=_given("clients") or findings.setting == "clients") if server else None
    _check_flags(own, vary, values)
    if values["seed"] is None:
        values["seed"] = secrets.randbits(32)  # Once, for every step to have the same prompts.
    check_outputs({**(own.values() if own else {}), **values}, json=json, html=html)
    # As for Ctrl-C, the server is stopped and the finished runs are saved.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with plain_errors():
            if vary:
                _vary(own, [each.strip() for each in listed.split(",")], values, findings)
            else:
                _find_rate(own, values, findings)
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        if findings.steps:
            _report(findings.document(), json, html)


def _check_flags(own: OwnServer | None, vary: str | None, values: dict[str, Any]) -> None:
    searching = values["find_rate"]
    limited = any(value for name, value in values.items() if name.startswith("limit_"))
    tuned = any(map(_given, ("attainment", "trial_seconds", "confirm_seconds", "wanted_rate")))
    measuring = any(map(_given, ("repeats", "seed", "min_token_id", "max_token_id", "timeout")))
    asking = any(values[name] for name in ("embed", "json_schema", "adapter"))
    mistakes = {
        "the simulator takes no --embed, --json-schema or --adapter": asking and own and own.simulated,
        "the simulator takes no --repeats, --seed, --timeout or token ids": measuring and own and own.simulated,
        "give one of --vary and --find-rate": bool(vary) == searching,
        "--target and a server after -- both say what to measure; keep one": own and _given("target"),
        "--attainment, --trial-seconds, --confirm-seconds and --wanted-rate need --find-rate": tuned and not searching,
        "--find-rate needs --limit-first-token-ms, --limit-inter-token-ms or --limit-total-ms": searching
        and not limited,
        "--find-rate draws its own arrivals, and takes no --replay": searching and values["replay"],
        "--find-rate takes one --target": searching and len(values["target"]) > 1,
    }
    if mistake := next((text for text, made in mistakes.items() if made), None):
        raise click.UsageError(mistake)


def _given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def _vary(own: OwnServer | None, choices: list[str], values: dict[str, Any], findings: "Findings") -> None:
    from ropeway.loadtest.target import TargetError

    failed = 0
    for choice, step in zip(choices, _steps(own, findings, choices, values), strict=True):
        click.echo(f"{findings.setting}={choice}", err=True)
        try:
            findings.steps.append((choice, run := step()))
        except (TargetError, click.ClickException) as error:
            if own is None:
                raise
            # That a server cannot start with one value is a finding, and no reason to leave the others untried.
            findings.conclusions.append(f"{findings.setting}={choice} could not be run: {error}")
            click.echo(findings.conclusions[-1], err=True)
            failed += 1
        else:
            failed += any(target["summary"]["failed_requests"] for target in run["targets"])
    if failed:
        raise click.ClickException(f"{failed} of the {len(choices)} values could not be run, or had failed requests")


def _steps(
    own: OwnServer | None, findings: "Findings", choices: list[str], values: dict[str, Any]
) -> list[Callable[[], "Document"]]:
    """Every value is checked before any is run."""
    from ropeway.loadtest.saved.runs import MAX_RUNS

    name = findings.setting
    context = click.get_current_context()
    if not all(choices) or len(set(choices)) < len(choices):
        raise click.UsageError("--vary takes a setting and values that differ, as in clients=1,4,16")
    if (runs := len(choices) * len(values["target"])) > MAX_RUNS:
        raise click.UsageError(f"these values and targets make {runs} runs, but the limit is {MAX_RUNS}")
    if name in _LOAD_SETTINGS:
        if name == "clients" and (values["rate"] or values["replay"]):
            raise click.UsageError("an open loop has no clients to vary; drop --rate and --replay")
        [option] = (each for each in context.command.params if f"--{name}" in each.opts)
        loads = [load_settings(values | {str(option.name): option.type(each, option, context)}) for each in choices]
        measure = _measure(own, loads[0], values, findings)
        return [partial(measure, settings) for settings in loads]
    if own is None or name not in own.options() or name.replace("-", "_") in values:
        others = f"a setting of ropeway {own.command.name}" if own else "a setting of a server that follows --"
        raise click.UsageError(f"cannot vary {name!r}: name one of {', '.join(_LOAD_SETTINGS)}, or {others}")
    servers = [own.with_setting(name, each) for each in choices]
    settings = load_settings(values)
    return [partial(_measure(each, settings, values, findings), settings) for each in servers]


def _measure(own: OwnServer | None, settings: "Settings", values: dict[str, Any], findings: "Findings") -> Measure:
    from ropeway.loadtest.sweep.running import RunningTargets
    from ropeway.loadtest.target import Target

    if own:
        own.check([*values, "json", "html"])
        return own.run
    targets = RunningTargets([Target.parse(text) for text in values["target"]], settings)
    if targets.obstacle and not values["find_rate"]:
        findings.conclusions.append(f"Each value had new prompts of the same lengths, because {targets.obstacle}.")

    def measure(step: "Settings") -> "Document":
        with progress_bar(len(values["target"]) * step.repeats * len(step.workload.rows)) as advance:
            return targets.run(step, advance)

    return measure


def _find_rate(own: OwnServer | None, values: dict[str, Any], findings: "Findings") -> None:
    from ropeway.loadtest.sweep.capacity import Goal, capacity_of, search
    from ropeway.loadtest.sweep.conclusions import conclusions_of

    settings = load_settings(values | {"rate": values["rate"] or 1.0})
    rows = len(settings.workload.rows) if values["workload"] or values["rows"] else None
    goal = Goal(values["attainment"], values["trial_seconds"], values["confirm_seconds"], rows, values["wanted_rate"])
    trials = []
    for trial in search(_measure(own, settings, values, findings), settings, goal):
        click.echo(f"rate={trial.label} {trial.verdict}", err=True)
        trials.append(trial)
        findings.steps = [(each.label, each.run) for each in sorted(trials, key=lambda each: each.rate)]
    findings.capacity = capacity_of(trials, goal)
    sampled = bool(values["workload"])
    simulated = trials[0].run["simulated"]
    findings.conclusions += conclusions_of(findings.capacity, goal, sampled=sampled, simulated=simulated)
    if findings.capacity["rate"] is None:
        raise click.ClickException("no rate met the limits")


def _report(document: "Document", json: Path | None, html: Path | None) -> None:
    from rich.console import Console

    from ropeway.loadtest.saved.runs import results_of
    from ropeway.loadtest.saved.terminal import to_tables

    console = Console()
    console.print(to_tables(results_of(document), console.width))
    save(document, json, html)
