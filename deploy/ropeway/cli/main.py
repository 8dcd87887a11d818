"""The `ropeway` command. Each subcommand imports what it needs only when it runs."""

from typing import Any

import click

from ropeway.cli.batch import batch
from ropeway.cli.chat import chat
from ropeway.cli.compare import compare
from ropeway.cli.config import configurable
from ropeway.cli.generate import generate
from ropeway.cli.keys import api_key, curve_keys
from ropeway.cli.loadtest import loadtest, workload
from ropeway.cli.selftest import selftest
from ropeway.cli.servers import router, serve
from ropeway.cli.simulate import simulate
from ropeway.cli.status import status
from ropeway.cli.sweep import sweep
from ropeway.cli.worker import worker
from ropeway.protos.errors import StartupError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StartupError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True},
)
@click.version_option(package_name="ropeway")
def main() -> None:
    """A continuous-batching LLM inference server.

    Every flag can also be set as ROPEWAY_<FLAG> in the environment, or in the TOML file given by --config.
    """


for command in (
    serve,
    router,
    worker,
    generate,
    chat,
    batch,
    status,
    api_key,
    curve_keys,
    loadtest,
    workload,
    simulate,
    sweep,
    compare,
    selftest,
):
    main.add_command(configurable(command))
