"""`ropeway api-key` and `ropeway curve-keys`."""

from pathlib import Path

import click


@click.command("api-key")
@click.argument("tenant")
@click.option("--api-keys", type=click.Path(dir_okay=False, path_type=Path), required=True, help="File to add it to.")
def api_key(tenant: str, api_keys: Path) -> None:
    """Print a new API key for TENANT, and store its hash."""
    from ropeway.router.auth.api_keys import add_api_key

    try:
        click.echo(add_api_key(api_keys, tenant))
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot add a key to {api_keys}: {error}") from None


@click.command("curve-keys")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def curve_keys(folder: Path) -> None:
    """Write router.toml and worker.toml in FOLDER: the keys with which routers and workers know each other."""
    from ropeway.security.curve import write_curve_keys

    try:
        click.echo("\n".join(map(str, write_curve_keys(folder))))
    except OSError as error:
        raise click.ClickException(str(error)) from None
