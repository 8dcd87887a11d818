"""A router's settings. A limit of None is whatever the model and the workers allow."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RouterSettings:
    host: str = "127.0.0.1"
    port: int = 50051
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    max_context_tokens: int | None = None
    max_queued_requests: int = 1024
    queue_timeout: float = 300.0
    drain_timeout: float = 25.0
