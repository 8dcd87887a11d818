"""Gives every flag two more sources: the environment, and below that a TOML file."""

import difflib
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from ropeway.cli.flags.vllm import advice_for

_Parameters = dict[str, click.Parameter]
_TABLES = "ropeway.model_tables"


@dataclass(frozen=True)
class ModelTable:
    """One of the file's [[models]] tables."""

    place: str  # The file and the table's number, to start an error with.
    values: dict[str, Any]  # As a command gets them. One is `model`.


def model_tables(context: click.Context) -> list[ModelTable]:
    return list(context.meta.get(_TABLES, ()))


def configurable(command: click.Command) -> click.Command:
    command.params.append(
        click.Option(
            ["--config"],
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            is_eager=True,
            expose_value=False,
            callback=_load,
            help="TOML file of flags, such as: max-num-seqs = 32",
        )
    )
    for parameter in command.params:
        name = _name(parameter)
        parameter.envvar = parameter.envvar or [_variable(name), *_standard_variables(name.upper())]
    return command


def _variable(name: str) -> str:
    return f"ROPEWAY_{name.upper()}"


def _standard_variables(name: str) -> list[str]:
    """OpenTelemetry's variable for traces outranks its variable for every signal."""
    if not name.startswith("OTLP_"):
        return []
    return [f"OTEL_EXPORTER_OTLP_TRACES_{name.removeprefix('OTLP_')}", f"OTEL_EXPORTER_{name}"]


def _name(parameter: click.Parameter) -> str:
    return parameter.opts[0].lstrip("-").replace("-", "_").lower()


def _load(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    """click reads each flag's own variable. The file and a switch's opposite variable become the flag's default."""
    known = {_name(parameter): parameter for parameter in context.command.params if parameter is not option}
    opposites = _opposites(known)
    document = _read_file(path) if path else {}
    tables = _pop_tables(document, path) if _takes_models(known.get("model")) else []
    from_file = _defaults(document, str(path), context.command_path, known)
    context.meta[_TABLES] = [
        _model_table(table, f"{path}, [[models]] table {number}", context, known)
        for number, table in enumerate(tables, 1)
    ]
    if tables:
        if "model" in from_file:
            raise click.ClickException(f"{path} has both model and [[models]] tables; give that model a table too")
        from_file["model"] = [table.values["model"] for table in model_tables(context)]
    context.default_map = from_file | _read_opposite_variables(opposites)


def _opposites(known: _Parameters) -> _Parameters:
    """Return each switch under its other name, such as `prefix_cache` for --no-prefix-cache."""
    switches = {
        name.removeprefix("no_") if name.startswith("no_") else f"no_{name}": parameter
        for name, parameter in known.items()
        if isinstance(parameter, click.Option) and parameter.is_bool_flag
    }
    return {name: parameter for name, parameter in switches.items() if name not in known}


def _truth(source: str, value: str) -> bool:
    try:
        return bool(click.BOOL(value))
    except click.BadParameter:
        raise click.ClickException(f"{source} is {value!r}, but takes true or false") from None


def _read_opposite_variables(opposites: _Parameters) -> dict[str, Any]:
    defaults = {}
    for name, parameter in opposites.items():
        opposite = _variable(name)
        own = _variable(_name(parameter))
        if not os.environ.get(opposite):
            continue
        value = not _truth(opposite, os.environ[opposite])
        if os.environ.get(own) and _truth(own, os.environ[own]) != value:
            raise click.ClickException(f"{opposite} and {own} disagree")
        defaults[str(parameter.name)] = value
    return defaults


def _read_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot read {path}: {error}") from None


def _takes_models(parameter: click.Parameter | None) -> bool:
    return parameter is not None and parameter.name == "model" and parameter.nargs == -1


def _pop_tables(document: dict[str, Any], path: Path | None) -> list[dict[str, Any]]:
    """Take the [[models]] tables out of the document, and refuse what was meant to be one."""
    tables = []
    for key, value in list(document.items()):
        is_tables = isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)
        if key.lower() == "models" and is_tables:
            tables += document.pop(key)
        elif key.lower() == "models" or (key.lower() == "model" and (is_tables or isinstance(value, dict))):
            raise click.ClickException(
                f'{path}: write {key!r} as a [[models]] table for each model, with model = "HUB_ID_OR_FOLDER" in it'
            )
    return tables


def _model_table(table: dict[str, Any], place: str, context: click.Context, known: _Parameters) -> ModelTable:
    texts = _defaults(table, place, context.command_path, known)
    names = texts.pop("model", [])
    if len(names) != 1 or not names[0]:
        raise click.ClickException(f'{place}: it needs one model = "HUB_ID_OR_FOLDER"')
    values = {"model": names[0]}
    for parameter in known.values():
        if parameter.name in texts:
            try:
                values[parameter.name] = parameter.type_cast_value(context, texts[parameter.name])
            except click.BadParameter as error:
                raise click.ClickException(f"{place}: {parameter.opts[0].lstrip('-')}: {error.message}") from None
    return ModelTable(place, values)


def _defaults(document: dict[str, Any], place: str, command: str, known: _Parameters) -> dict[str, Any]:
    opposites = _opposites(known)
    defaults: dict[str, Any] = {}
    for key, value in document.items():
        name = key.replace("-", "_").lower()
        if (parameter := known.get(name) or opposites.get(name)) is None:
            raise click.ClickException(f"{place}: {key!r} is not a setting of {command}{_hint(name, known)}")
        if parameter.name in defaults:
            raise click.ClickException(f"{place}: {key!r} is set twice")
        repeated = parameter.multiple or _takes_models(parameter)
        values = value if isinstance(value, list) and repeated else [value]
        if any(isinstance(each, list | dict) for each in values):
            raise click.ClickException(f"{place}: {key!r} takes a single value")
        if name in opposites:
            value = not _truth(f"{place}: {key!r}", str(value))
        # As text, so that a file is checked just as a command line is.
        defaults[str(parameter.name)] = [str(each) for each in values] if repeated else str(value)
    return defaults


def _hint(name: str, known: _Parameters) -> str:
    if advice := advice_for(f"--{name}"):
        return f". {advice}"
    return "".join(f"; did you mean {near.replace('_', '-')}?" for near in difflib.get_close_matches(name, known, 1))
