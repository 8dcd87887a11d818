"""A router's settings. A limit of None is whatever the model and the workers allow."""

from dataclasses import dataclass, fields
from pathlib import Path

MAX_MODELS = 64


@dataclass(frozen=True)
class RouterSettings:
    host: str = "127.0.0.1"
    port: int = 50051
    http_port: int = 8000
    metrics_port: int | None = None
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    max_context_tokens: int | None = None
    max_image_tokens: int | None = None
    allow_image_host: tuple[str, ...] = ()
    max_queued_requests: int = 1024
    max_queued_tokens: int = 1 << 24
    queue_timeout: float = 300.0
    tenants: Path | None = None
    priority_ageing: float = 30.0
    placement: str = "cache-aware"
    stall_timeout: float = 60.0
    failover_timeout: float = 60.0
    drain_delay: float = 0.0
    drain_timeout: float = 25.0
    max_connection_age: float | None = None
    tool_format: str | None = None
    separate_reasoning: bool = True
    chat_template: Path | None = None
    trust_message_tokens: bool = False
    served_model_name: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()
    stream_keep_alive: float | None = None


# A router has one of each of these, whatever it serves. Each model may have its own value of any other setting.
PER_PROCESS_SETTINGS = frozenset(
    {
        *("host", "port", "http_port", "metrics_port", "allow_origin", "allow_host"),
        *("tenants", "drain_delay", "drain_timeout", "max_connection_age"),
    }
)
PER_MODEL_SETTINGS = frozenset(each.name for each in fields(RouterSettings)) - PER_PROCESS_SETTINGS


@dataclass(frozen=True)
class ServedModel:
    """One of a router's models. Only the `PER_MODEL_SETTINGS` of its `settings` are read."""

    name: str  # As the operator gave it: a hub id or a folder.
    folder: Path
    settings: RouterSettings = RouterSettings()
    workers: tuple[str, ...] = ()  # Their addresses.
    random_weights: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        """The names that callers ask for it by. Answers, metrics and logs carry the first."""
        return self.settings.served_model_name or (self.name,)


@dataclass(frozen=True)
class SecuritySettings:
    """The files that secure a router or a worker. `insecure` allows serving beyond this host without them."""

    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    api_keys: Path | None = None
    curve_keys: Path | None = None
    insecure: bool = False
