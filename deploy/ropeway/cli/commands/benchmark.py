"""`ropeway benchmark`."""

import importlib

import click

from ropeway.cli.flags.config import configurable

# The module that has each benchmark's `main`.
_MODULES = {
    "embeddings": "embeddings.command",
    "features": "features.command",
    "images": "images.command",
    "peers": "peers.command",
    "perplexity": "perplexity",
    "router": "router.command",
    "soak": "soak.command",
    "speculation": "speculation.command",
}


class _Benchmarks(click.Group):
    """Imports a benchmark only when it is named, since some import torch."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _MODULES and cmd_name not in self.commands:
            module = importlib.import_module(f"ropeway.loadtest.benchmarks.{_MODULES[cmd_name]}")
            self.add_command(configurable(module.main), cmd_name)
        return self.commands.get(cmd_name)


@click.group(cls=_Benchmarks, subcommand_metavar="|".join(_MODULES))
def benchmark() -> None:
    """Start servers and measure them; each benchmark's --help lists its flags."""
