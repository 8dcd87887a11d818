"""Reads the JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from ropeway.protos.errors import StartupError


def read_settings(path: Path) -> dict[str, Any]:
    """A missing file has no settings."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
