"""The server of a command's --serve."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from ropeway.cli.flags.connection import first_client
from ropeway.supervision.private_server import NotStarted, private_server

_OF_OTHER_SERVERS = "api_key", "tls", "ca_cert", "client_cert", "client_key"


@contextmanager
def served(flags: dict[str, Any], server_arguments: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Start a private server for --model, and yield the command's flags as they must be to call it."""
    models = [flags["model"]] if flags["model"] else []
    try:
        with private_server([*models, *server_arguments]) as address:
            own = flags | dict.fromkeys(_OF_OTHER_SERVERS) | {"target": (address,), "model": None}
            with first_client(own) as client:
                first = client.list_models()[0]
            yield own | {"model": first.model}
    except NotStarted as failure:
        if failure.status > 0:  # The server has said why.
            raise click.exceptions.Exit(failure.status) from None
        raise click.ClickException(f"{failure} before it was ready") from None
