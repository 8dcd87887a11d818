"""Programs that some tests need and pip cannot install. `.ci/install-programs` installs them."""

import os
import shutil
from pathlib import Path

import pytest

_INSTALLED = Path(__file__).parents[2] / ".programs/bin"


def program(name):
    """Its path. Without it the test is skipped, except in CI, where it fails."""
    if path := shutil.which(name, path=os.pathsep.join([str(_INSTALLED), *os.get_exec_path(), "/usr/sbin"])):
        return path
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    give_up(f"needs {name}, which .ci/install-programs installs")


def format_libraries():
    """The folder of the libraries that write quantised checkpoints. They are installed without their dependencies."""
    if not (folder := _INSTALLED.parent / "formats").is_dir():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs the libraries of the quantised formats, which .ci/install-programs installs")
    return folder


def node_example():
    """The command that runs the example for Node."""
    folder = Path(__file__).parents[2] / "client/examples/node"
    if not (folder / "node_modules").is_dir():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs the example's packages, which .ci/install-programs installs")
    return [program("node"), folder / "generate.js"]
