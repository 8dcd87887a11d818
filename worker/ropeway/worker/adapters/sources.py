"""Reads the names of adapters and where they are, from --lora and --lora-file. It needs no torch."""

import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ropeway.kernels.errors import UnsupportedError

MAX_ADAPTERS = 4096
_NAME = re.compile(r"\w[\w.:/@+-]{0,127}", re.ASCII)


class Finder(NamedTuple):
    """What the command that starts a worker knows about its adapters."""

    folder_of: Callable[[str], Path] = Path  # Given a folder or a hub id.
    requires_flags: bool = True  # Whether an adapter from --lora that does not load stops the start.


FOLDERS_ONLY = Finder()


def from_flags(values: Iterable[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for value in values:
        name, _, source = value.partition("=")
        if name in sources:
            raise UnsupportedError(f"--lora gives the name {name} twice")
        sources[name] = source
    return _checked(sources)


def from_file(path: Path, taken: Iterable[str] = ()) -> dict[str, str]:
    """`taken` has the names from --lora."""
    sources = {}
    for name, source in tomllib.loads(path.read_text(encoding="utf-8-sig")).items():
        if not isinstance(source, str) or not source:
            raise UnsupportedError(
                f'{name!r} is not of the form NAME = "FOLDER_OR_HUB_ID". '
                "The file has no [tables], and a name that has a dot needs quotes"
            )
        if name in taken:
            raise UnsupportedError(f"--lora has the name {name} already")
        sources[name] = source
    return _checked(sources)


def _checked(sources: dict[str, str]) -> dict[str, str]:
    if len(sources) > MAX_ADAPTERS:
        raise UnsupportedError(f"there are {len(sources)} adapters, but the most is {MAX_ADAPTERS}")
    for name in sources:
        if not _NAME.fullmatch(name):
            raise UnsupportedError(
                f"{name[:140]!r} cannot name an adapter: a name has up to 128 ASCII letters, digits and _ . : / @ + -, "
                "and begins with a letter, a digit or _"
            )
    return sources
