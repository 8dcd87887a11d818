"""The models of `ropeway serve` and `ropeway router`, and the flags of each."""

from dataclasses import dataclass, fields, replace
from typing import Any

import click
from click.core import ParameterSource

from ropeway.cli.flags.config import ModelTable, model_tables
from ropeway.cli.flags.settings import ADDRESS, DEFAULT_MODEL
from ropeway.router.settings import MAX_MODELS, PER_PROCESS_SETTINGS, SecuritySettings
from ropeway.telemetry.settings import TelemetrySettings

_PER_PROCESS = {
    "router_processes",
    *PER_PROCESS_SETTINGS,
    *(field.name for settings in (SecuritySettings, TelemetrySettings) for field in fields(settings)),
}
_OF_ONE_MODEL = "served_model_name", "revision", "chat_template", "draft_model", "lora", "lora_file"


class _Model(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        """The variable holds one model, since a folder's name may have spaces."""
        return [rv]


class _WorkerAddress(click.ParamType):  # type: ignore[type-arg]
    """An address, which may follow the name of the worker's model."""

    name = "[MODEL=]HOST:PORT"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        model, address = _split(value)
        address = ADDRESS.convert(address, param, ctx)
        return f"{model}={address}" if model else address

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name


MODEL = _Model()
WORKER_ADDRESS = _WorkerAddress()


@dataclass(frozen=True)
class ModelFlags:
    model: str  # A hub id or a folder.
    values: dict[str, Any]  # Every flag of the command: those of the model's table, over those outside the tables.
    own: frozenset[str] = frozenset()  # The names of those in its table.

    @property
    def names(self) -> tuple[str, ...]:
        return self.values["served_model_name"] or (self.model,)


def models_of(context: click.Context) -> list[ModelFlags]:
    """Return the command's models, and refuse flags that leave it unclear which model they are for."""
    shared = dict(context.params)
    given = shared.pop("model") or (DEFAULT_MODEL,)
    tables = model_tables(context)
    source = context.get_parameter_source("model")
    if tables and source is not ParameterSource.DEFAULT_MAP:
        other = "ROPEWAY_MODEL" if source is ParameterSource.ENVIRONMENT else "MODEL"
        raise click.ClickException(f"{other} and the [[models]] tables of --config both say what to serve; keep one")
    if len(given) > MAX_MODELS:
        raise click.ClickException(f"there are {len(given)} models, but the limit is {MAX_MODELS}")
    if len(given) > 1:
        _refuse_flags_of_one_model(shared, given)
    models = [_from_table(table, shared) for table in tables] or [ModelFlags(model, shared) for model in given]
    _refuse_shared_names(models)
    return _with_own_workers(models, shared["worker_address"]) if "worker_address" in shared else models


def _from_table(table: ModelTable, shared: dict[str, Any]) -> ModelFlags:
    own = dict(table.values)
    model = own.pop("model")
    for name in own:
        if name in _PER_PROCESS or name.removeprefix("no_") in _PER_PROCESS:
            raise click.ClickException(
                f"{table.place}: {name.replace('_', '-')} is for the whole server, so write it above the first table"
            )
    return ModelFlags(model, shared | own, frozenset(own))


def _refuse_flags_of_one_model(shared: dict[str, Any], models: tuple[str, ...]) -> None:
    for name in _OF_ONE_MODEL:
        if shared.get(name):
            raise click.ClickException(
                f"--{name.replace('_', '-')} is for one model, but there are {len(models)}: {', '.join(models)}. "
                "Put it in that model's [[models]] table, in the file of --config"
            )


def _refuse_shared_names(models: list[ModelFlags]) -> None:
    """A request's `model` may be an adapter's name too."""
    names: set[str] = set()
    for model in models:
        for name in names.intersection(model.names):
            raise click.ClickException(
                f"two models have the name {name}. Give each a served-model-name of its own, in its [[models]] table"
            )
        names.update(model.names)
    for model in models:
        for name in names.intersection(each.partition("=")[0] for each in model.values.get("lora", ())):
            meaning = "the base model" if name in model.names else "another model"
            raise click.ClickException(f"--lora has the name {name}, which means {meaning}")


def _with_own_workers(models: list[ModelFlags], shared: tuple[str, ...]) -> list[ModelFlags]:
    """Leave each model the addresses of its own workers, with no names before them."""
    owners: dict[str, ModelFlags] = {}
    given = [(value, models) for value in shared]
    for model in models:
        if "worker_address" in model.own:
            given += [(value, [model]) for value in model.values["worker_address"]]
    for value, candidates in given:
        owner = _owner(value, candidates)
        address = _split(value)[1]
        if owners.setdefault(address, owner) is not owner:
            both = f"{owners[address].names[0]} and {owner.names[0]}"
            raise click.ClickException(f"--worker-address has {address} for both {both}, but a worker has one model")
    with_workers = []
    for model in models:
        addresses = tuple(address for address, owner in owners.items() if owner is model)
        if not addresses:
            form = f"{model.names[0]}=HOST:PORT" if len(models) > 1 else "HOST:PORT"
            raise click.UsageError(f"{model.names[0]} has no worker. Give --worker-address {form}")
        with_workers.append(replace(model, values=model.values | {"worker_address": addresses}))
    return with_workers


def _owner(value: str, models: list[ModelFlags]) -> ModelFlags:
    """Return the model that a value of --worker-address names, as callers do or else as MODEL does."""
    name, address = _split(value)
    named = [each for each in models if name in each.names] or [each for each in models if name in ("", each.model)]
    if len(named) != 1:
        raise click.ClickException(
            f"--worker-address is {value}, but must say whose worker it is, as MODEL={address}. "
            f"MODEL may be {' or '.join(each.names[0] for each in models)}"
        )
    return named[0]


def _split(value: str) -> tuple[str, str]:
    """Return the model's name, which is empty if there is none, and the address. A socket's path may have a = too."""
    before, scheme, path = value.partition("ipc://")
    model, _, address = before.rpartition("=")
    return model, address + scheme + path
