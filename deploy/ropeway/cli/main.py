"""The `ropeway` command. Each subcommand imports what it needs only when it runs."""

import os
from typing import Any

import click

from ropeway.cli.commands.batch import batch
from ropeway.cli.commands.benchmark import benchmark
from ropeway.cli.commands.chat import chat
from ropeway.cli.commands.compare import compare
from ropeway.cli.commands.generate import generate
from ropeway.cli.commands.keys import api_key, curve_keys
from ropeway.cli.commands.loadtest import loadtest, workload
from ropeway.cli.commands.selftest import selftest
from ropeway.cli.commands.servers import router, serve
from ropeway.cli.commands.simulate import simulate
from ropeway.cli.commands.status import status
from ropeway.cli.commands.sweep import sweep
from ropeway.cli.commands.worker import worker
from ropeway.cli.flags.config import configurable
from ropeway.cli.flags.vllm import advice_for
from ropeway.protos.errors import StartupError

_SERVERS = "serve", "router", "worker"


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        flags = [argument.partition("=")[0] for argument in ctx.args]
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            # click reports only the first letter of a flag such as -tp.
            typed = next((flag for flag in flags if flag.startswith(error.option_name)), "")
            if ctx.invoked_subcommand in _SERVERS and (advice := advice_for(typed)):
                raise click.UsageError(advice, error.ctx) from None
            raise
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
    _keep_loopback_from_proxies()


def _keep_loopback_from_proxies() -> None:
    """A proxy's loopback is not this machine's. The libraries of the hub and of traces all read `no_proxy`."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if listed != "*":  # The star means every host only when it stands alone.
        os.environ["no_proxy"] = f"{listed},localhost,127.0.0.1,::1".lstrip(",")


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
main.add_command(benchmark)
