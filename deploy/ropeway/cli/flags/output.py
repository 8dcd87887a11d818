"""Files that commands write."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

FILE = click.Path(path_type=Path, readable=False)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None


def check_outputs(values: Mapping[str, Any], **outputs: Path | None) -> None:
    """Fail before a long run rather than after it, and harm no file that `values` name, nor any earlier results."""
    taken = {name: path for name, path in values.items() if isinstance(path, Path)}
    for flag, path in ((flag, path) for flag, path in outputs.items() if path):
        with writing(path):
            existed = path.exists()
            for name, other in taken.items():
                if path.samefile(other) if existed and other.exists() else path.resolve() == other.resolve():
                    raise click.ClickException(f"--{flag} would overwrite the {name} file, {other}")
            path.open("a").close()
            if not existed:
                path.resolve().unlink()
        taken[flag] = path
