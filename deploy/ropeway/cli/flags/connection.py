"""The flags with which commands reach a server, and the line that says why they could not."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ropeway.cli.flags.output import FILE
from ropeway.cli.flags.settings import Command, together
from ropeway.cli.terminal.screen import note, one_line

if TYPE_CHECKING:
    from ropeway.client import AsyncClient, Client, ModelInfo, RopewayError

AnyClient = TypeVar("AnyClient", bound="Client | AsyncClient")

FIRST_CALL_SECONDS = 30
_NAMES = "target", "model", "api_key", "tenant", "tls", "ca_cert", "client_cert", "client_key"
# The server names a field by its path in the API. Flags and rows have no such groups, and some have other names.
_GROUP = re.compile(r"^(sampling|stopping|structured_output)\.|^chat\.(?=tool|reasoning_effort)")
_OPTION_NAMES = {
    "structured_output.choice": "choices",
    "reasoning.max_tokens": "max_reasoning_tokens",
    "scoring.top_logprobs": "prompt_logprobs",
    "scoring.start": "prompt_logprobs_start",
}


def connection_options(command: Command) -> Command:
    option = click.option
    return together(
        option(
            "--target",
            metavar="HOST:PORT",
            multiple=True,
            default=["127.0.0.1:50051"],
            help="A router's gRPC address. Repeat it for others to turn to if it fails.",
        ),
        option("--api-key", metavar="KEY", help="A key from `ropeway api-key`. ROPEWAY_API_KEY keeps it out of `ps`."),
        option("--tenant", metavar="NAME", help="The tenant to call as, on a server without API keys."),
        option("--tls", is_flag=True, help="Connect with TLS. Each of the next three flags implies it."),
        option("--ca-cert", type=FILE, help="Authorities to trust, in PEM.", show_default="the public ones"),
        option("--client-cert", type=FILE, help="Certificate chain in PEM, for a server with --tls-client-ca."),
        option("--client-key", type=FILE, help="The client certificate's private key, in PEM."),
    )(command)


model_option = click.option(
    "--model",
    metavar="NAME",
    help="One of the server's models. ROPEWAY_MODEL counts only on a server with several.",
)


def connect(kind: type[AnyClient], flags: Mapping[str, Any], **changes: Any) -> AnyClient:
    try:
        return kind(**{name: flags[name] for name in _NAMES} | changes)
    except OSError as error:
        raise click.ClickException(f"cannot read {error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise click.ClickException(one_line(error)) from None


def first_contact(flags: Mapping[str, Any], adapter: str | None = None) -> "ModelInfo":
    """Ask a server about the model that the flags choose."""
    with first_client(flags) as client:
        return client.model_info(adapter=adapter)


def with_chosen_model(flags: dict[str, Any]) -> dict[str, Any]:
    """ROPEWAY_MODEL also says what `ropeway serve` loads, so it chooses only on a server that needs a choice."""
    if click.get_current_context().get_parameter_source("model") is not click.core.ParameterSource.ENVIRONMENT:
        return flags
    unnamed = flags | {"model": None}
    with first_client(unnamed) as client:
        return flags if several_models(client) else unnamed


def several_models(client: "Client") -> tuple[str, ...]:
    """Return the names to choose from, or nothing if the server needs no choice. The client must have no model."""
    from ropeway.client import InvalidRequest

    try:
        client.model_info()
    except InvalidRequest:
        return tuple(info.model for info in client.list_models())
    return ()


@contextmanager
def first_client(flags: Mapping[str, Any]) -> Iterator["Client"]:
    """Yield a client with no retries, so that a wrong address is reported at once."""
    from ropeway.client import Client, Unavailable

    with connect(Client, flags, retries=0, timeout=FIRST_CALL_SECONDS * len(flags["target"])) as client:
        try:
            yield client
        except Unavailable as error:
            advice = "Is `ropeway serve` running there, and do --target and the TLS flags match it?"
            raise click.ClickException(f"{one_line(error).rstrip('.')}. {advice}") from None


def quiet_grpc() -> None:
    """Turn off gRPC's own log. Call this before gRPC is imported, which is when it reads the setting."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


@contextmanager
def plain_failures() -> Iterator[None]:
    """Turn a client's error or Ctrl-C into one line. Enter this before gRPC is imported."""
    quiet_grpc()
    try:
        from ropeway.client import RopewayError

        try:
            yield
        except RopewayError as error:
            raise click.ClickException(explain(error)) from None
    except KeyboardInterrupt:
        click.echo(err=True)
        note("Interrupted.")
        raise click.exceptions.Exit(130) from None


def explain(error: "RopewayError") -> str:
    from ropeway.client import AccessDenied, DeadlineExceeded, Overloaded

    if isinstance(error, AccessDenied):
        return f"{one_line(error)}; check --api-key or ROPEWAY_API_KEY, and --tenant"
    if isinstance(error, Overloaded):
        return f"the server is overloaded: {one_line(error)}"
    field, space, problem = one_line(error).partition(" ")
    line = _OPTION_NAMES.get(field, _GROUP.sub("", field)) + space + problem
    return line + ("; see --timeout" if isinstance(error, DeadlineExceeded) else "")
