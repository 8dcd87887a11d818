"""Adds the public API to the client's wheel and sdist.

A list in pyproject.toml could not, because the files are in ../protos in a checkout, and in place in an sdist.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The other files there are for routers and workers, and need their dependencies.
_PATTERNS = (
    *("__init__.py", "py.typed", "caller_tls.py", "image_urls.py"),
    *("inference.proto", "inference_pb2*.py", "inference_pb2.pyi"),
)


class AddProtos(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if (root / "ropeway/protos").is_dir():
            return
        protos = root.parent / "protos/ropeway/protos"
        if not protos.is_dir():
            raise FileNotFoundError(f"{protos} is missing: the client is built from client/ and protos/ side by side")
        for pattern in _PATTERNS:
            for path in protos.glob(pattern):
                build_data["force_include"][str(path)] = f"ropeway/protos/{path.name}"
