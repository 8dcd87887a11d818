"""Installs the image's Python packages, and fails if constraints.txt does not pin one of them.

The Dockerfile runs this beside pyproject.toml and constraints.txt. Its argument is the index of torch, or empty for
PyPI's. A torch that is built for no GPU makes the CPU image.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

# No server imports these. They are for generating stubs, and for benchmarks that compare with transformers.
_NOT_FOR_SERVING = {"grpcio-tools", "transformers"}
_ONLY_FOR_GPUS = {"nvidia-cuda-nvcc", "triton"}


def name_of(requirement: str) -> str:
    """Return the name of the requirement's package, in the spelling that PyPI compares."""
    name = re.split(r"[^\w.-]", requirement)[0]
    return re.sub(r"[-_.]+", "-", name).lower()


def unpinned(installed: Iterable[metadata.Distribution], constraints: str) -> list[str]:
    """Return the packages whose version has no line in the constraints. A suffix such as +cpu does not count."""
    pins = {f"{name_of(each.name)}=={each.version.partition('+')[0]}" for each in installed}
    return sorted(pins - set(constraints.splitlines()))


def _install(*arguments: str) -> None:
    options = ["--no-cache-dir", "--only-binary=:all:", "--constraint=constraints.txt"]
    subprocess.run(["pip", "install", *options, *arguments], check=True)


def _trim_torch(folder: Path) -> None:
    """Remove torch's own test programs, and the headers for which the CPU image has no compiler."""
    shutil.rmtree(folder / "test", ignore_errors=True)
    shutil.rmtree(folder / "include", ignore_errors=True)
    for program in (folder / "bin").iterdir():
        if program.is_file() and program.name != "torch_shm_manager":  # Importing torch looks for this one.
            program.unlink()


def main(torch_index: str) -> None:
    packages = Path(sysconfig.get_path("purelib"))
    left_out = set(_NOT_FOR_SERVING)
    if torch_index:
        _install("--no-deps", f"--index-url={torch_index}", "torch")
        if metadata.version("torch").endswith("+cpu"):
            left_out |= _ONLY_FOR_GPUS
            _trim_torch(packages / "torch")

    dependencies = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
    _install(*(each for each in dependencies if name_of(each) not in left_out))
    if missing := unpinned(metadata.distributions(path=[str(packages)]), Path("constraints.txt").read_text()):
        sys.exit(f"deploy/constraints.txt does not pin {', '.join(missing)}. Run deploy/pin.")


if __name__ == "__main__":
    main(sys.argv[1])
