"""What a round leaves behind, whether measured or simulated. Times are seconds since the round began."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ropeway.worker.scheduling.cost import Totals

COMPLETED, CANCELLED = "completed", "cancelled"


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """One request. Every field but `gaps` and `detail` is a key of the stored JSON."""

    row: int  # Its index in the workload.
    tenant: str | None = None
    outcome: str = COMPLETED  # Or CANCELLED, as the workload planned, or a kind of failure.
    planned: float  # When it was due to be sent. Latencies count from here.
    started: float  # When it was sent.
    first_token: float | None
    ended: float
    queue_seconds: float | None = None  # By the server's own account.
    prompt_tokens: int
    cached_tokens: int = 0
    output_tokens: int
    preemptions: int = 0
    digest: str | None = None  # Of a completed output.
    gaps: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))  # The wait for each later token.
    detail: str = ""  # A failure's message.

    @property
    def failed(self) -> bool:
        return self.outcome not in (COMPLETED, CANCELLED)


@dataclass(frozen=True, slots=True)
class WorkerSample:
    instance: str
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    running: int
    waiting: int
    kv_usage: float
    totals: Totals


@dataclass(frozen=True, slots=True)
class Sample:
    """The server at one moment."""

    at: float
    waiting: int  # In the router.
    workers: tuple[WorkerSample, ...]


@dataclass(frozen=True)
class Round:
    """One pass of the workload over one target."""

    seconds: float
    records: list[Record]
    timeline: list[Sample] = field(default_factory=list)  # Empty if the server does not report its status.
    tester_cpu_seconds: float = 0.0
