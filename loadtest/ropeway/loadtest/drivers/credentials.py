"""Who the load tester is to a target. It comes from the environment, so that no stored setting holds it."""

import os
from dataclasses import dataclass, field

from ropeway.loadtest.drivers.contract import RequestFailed
from ropeway.protos.caller_tls import CallerTls, read_caller_tls

# Not OPENAI_API_KEY, which would hand a key meant for one service to whichever server is being measured.
_PREFIX = "ROPEWAY_TARGET_"


@dataclass(frozen=True)
class Credentials:
    api_key: str = field(repr=False)
    tls: CallerTls

    def headers(self, tenant: str | None = None) -> dict[str, str]:
        given = {"authorization": self.api_key and f"Bearer {self.api_key}", "x-tenant": tenant}
        return {name: value for name, value in given.items() if value}

    def failure(self, kind: str, detail: str) -> RequestFailed:
        """A server or a proxy may quote the key that it refuses, and details are stored."""
        return RequestFailed(kind, detail.replace(self.api_key, "[API key]") if self.api_key else detail)


def read_credentials() -> Credentials:
    """Raises ValueError."""
    key = os.environ.get(_PREFIX + "API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"{_PREFIX}API_KEY must be printable ASCII")
    names = [_PREFIX + name for name in ("CA_CERT", "CLIENT_CERT", "CLIENT_KEY")]
    try:
        return Credentials(key, read_caller_tls(*map(os.environ.get, names)))
    except (OSError, ValueError) as error:
        raise ValueError(f"check {', '.join(filter(os.environ.get, names))}: {error}") from None
