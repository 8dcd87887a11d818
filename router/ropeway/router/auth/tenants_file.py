"""Reads the TOML file given by --tenants."""

from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ropeway.fairness.queue import HIGH, LOW, NORMAL
from ropeway.protos.errors import StartupError
from ropeway.router.auth.tenants import TenantLimits, Tenants
from ropeway.security.toml_file import read_toml, table

_PRIORITIES = {"low": LOW, "normal": NORMAL, "high": HIGH}
# Each numeric setting: its type, and its lowest and highest values.
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "weight": (float, 0.001, 1e6),
    "max_concurrency": (int, 1, 1e9),
    "tokens_per_second": (float, 0.001, 1e12),
    "burst_seconds": (float, 0, 86_400),
    "max_queued_requests": (int, 0, 1e9),
    "max_queued_tokens": (int, 0, 1e12),
}


def read_tenants(path: Path | None) -> Tenants:
    """Read the file, if there is one, for a command that cannot start without it."""
    try:
        return parse_tenants(path) if path else Tenants()
    except (OSError, ValueError) as error:
        raise StartupError(f"{path}: {error}") from error


def parse_tenants(path: Path) -> Tenants:
    """Read the file, raising OSError or ValueError if it is unusable."""
    document = read_toml(path)
    others = _limits("[defaults]", document.pop("defaults", {}), TenantLimits())
    named = document.pop("tenants", {})
    if document or not isinstance(named, dict):
        raise ValueError(f"{next(iter(document), 'tenants')!r} is neither [defaults] nor [tenants.NAME]")
    return Tenants({name: _limits(f"[tenants.{name}]", settings, others) for name, settings in named.items()}, others)


def check_model_names(tenants: Tenants, served: Collection[str]) -> None:
    """Raise ValueError if the file names a model that is not served, since a misspelling would shut its tenant out."""
    tables = {"[defaults]": tenants.others} | {f"[tenants.{name}]": each for name, each in tenants.named.items()}
    for where, limits in tables.items():
        if unknown := sorted((limits.models or frozenset()).difference(served)):
            raise ValueError(
                f"{where} models has {unknown[0]!r}, which is not served; the names are {', '.join(served)}"
            )


def _limits(where: str, settings: Any, base: TenantLimits) -> TenantLimits:
    return replace(base, **{key: _value(where, key, value) for key, value in table(where, settings).items()})


def _value(where: str, key: str, value: Any) -> Any:
    """Check one setting of the table `where`, and return it as `TenantLimits` holds it."""
    name = key.replace("_", "-")
    if key == "max_priority":
        if str(value).lower() not in _PRIORITIES:
            raise ValueError(f"{where} {name} is {value!r}; it takes {', '.join(_PRIORITIES)}")
        return _PRIORITIES[value.lower()]
    if key == "cache_group":
        if not isinstance(value, str) or len(value) > 256:
            raise ValueError(f"{where} {name} is {value!r}; it takes a name of up to 256 characters")
        return value
    if key in ("models", "adapters"):
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
            raise ValueError(f'{where} {name} is {value!r}; it takes a list of names, or "*" for all')
        return None if "*" in names else frozenset(names)
    if key not in _NUMBERS:
        known = ", ".join(each.name.replace("_", "-") for each in fields(TenantLimits))
        raise ValueError(f"{where} has no setting {name!r}; it takes {known}")
    kind, low, high = _NUMBERS[key]
    if type(value) not in (int, float) or not low <= value <= high or kind(value) != value:
        number = "whole number" if kind is int else "number"
        raise ValueError(f"{where} {name} is {value!r}; it takes a {number} from {low:g} to {high:g}")
    return kind(value)
