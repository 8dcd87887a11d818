"""The server that a sweep starts for itself: `serve` or `simulate`, with the flags that follow `--`."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ropeway.cli.commands.loadtest import progress_bar
from ropeway.cli.commands.servers import serve
from ropeway.cli.commands.simulate import simulate, simulated_run, with_own_arrivals
from ropeway.cli.flags.models import models_of

if TYPE_CHECKING:
    from ropeway.loadtest.document import Document
    from ropeway.loadtest.settings import Settings

_SET_BY_THE_SWEEP = ("host", "port", "http_port", "drain_timeout", "log_level")


@dataclass(frozen=True)
class OwnServer:
    command: click.Command
    arguments: tuple[str, ...]
    closed_loop: bool = True  # If not, the simulator decides when rows arrive.

    @classmethod
    def parse(cls, words: Sequence[str], closed_loop: bool) -> "OwnServer":
        if words[0] == "simulate":
            return cls(simulate, tuple(words[1:]), closed_loop)
        if words[0] == "serve" and words[1:] and not words[1].startswith("-"):
            return cls(serve, tuple(words[1:]))
        raise click.UsageError("after -- comes either `serve MODEL [FLAGS]` or `simulate [FLAGS]`")

    @property
    def simulated(self) -> bool:
        return self.command is simulate

    def values(self) -> dict[str, Any]:
        values = self._context().params
        return values if self.simulated else values | {"model": values["model"][0]}

    def options(self) -> dict[str, click.Option]:
        """By every spelling, without its dashes."""
        options = (each for each in self.command.params if isinstance(each, click.Option))
        return {name[2:]: option for option in options for name in (*option.opts, *option.secondary_opts)}

    def with_setting(self, name: str, value: str) -> "OwnServer":
        option = self.options()[name]
        if self._context().get_parameter_source(str(option.name)) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name} is both varied and given after --; keep one")
        if value == "default":
            return self
        flag = f"--{name}={value}"
        if option.is_bool_flag:
            [opposite] = {*option.opts, *option.secondary_opts} - {f"--{name}"} or {""}
            flag = f"--{name}" if click.BOOL.convert(value, option, None) else opposite
        return replace(self, arguments=(*self.arguments, flag)) if flag else self

    def check(self, sweeps_own: Collection[str]) -> None:
        """Refuses a bad flag now, and not an hour into the sweep."""
        context = self._context()
        if not self.simulated and len(models_of(context)) > 1:
            raise click.UsageError(
                "a sweep's own server has one model. To measure one of several, start them, "
                "and give --target HOST:PORT#MODEL"
            )
        for name in context.params:
            if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
                if name in _SET_BY_THE_SWEEP:
                    raise click.UsageError(f"the sweep sets --{name.replace('_', '-')} itself")
                if name in sweeps_own:
                    raise click.UsageError(f"--{name.replace('_', '-')} is the sweep's own flag; give it before --")

    def run(self, settings: "Settings") -> "Document":
        return self._simulate(settings) if self.simulated else self._serve(settings)

    def _serve(self, settings: "Settings") -> "Document":
        """A new server has an empty prefix cache, so it can be sent the same prompts as the last."""
        from ropeway.loadtest.comparison import run_loadtest
        from ropeway.loadtest.launch import served
        from ropeway.loadtest.target import Target

        with (
            served(self.arguments[0], self.arguments[1:]) as address,
            progress_bar(settings.repeats * len(settings.workload.rows)) as advance,
        ):
            document = run_loadtest([Target("ropeway", "ropeway", address)], settings, advance)
        document["settings"]["server"] = {
            name: value.name if isinstance(value, Path) else value
            for name, value in self.values().items()
            if name not in _SET_BY_THE_SWEEP
        }
        return document

    def _simulate(self, settings: "Settings") -> "Document":
        from ropeway.loadtest.settings import Settings

        with self._context() as context:
            load = settings
            if not self.closed_loop and not settings.workload.open_loop:
                load = with_own_arrivals(context.params | asdict(settings.recipe))
            # Without the sweep's random seed, so that the same flags give the same figures.
            return simulated_run(context.params, Settings(load.recipe, load.clients, settings.limits))

    def _context(self) -> click.Context:
        return self.command.make_context(f"ropeway {self.command.name}", list(self.arguments))
