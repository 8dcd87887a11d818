"""The part of a saved document that reports read. A key that an older file may lack has a default."""

from typing import Annotated, Any

from msgspec import Meta, Struct

# Bounded, so that no sum or axis made from a file's numbers overflows.
Amount = Annotated[float, Meta(ge=-1e15, le=1e15)]
Count = Annotated[int, Meta(ge=0, le=10**15)]


class Percentiles(Struct, frozen=True):
    p50: Amount | None = None
    p90: Amount | None = None
    p99: Amount | None = None


class Histogram(Struct, frozen=True):
    edges: list[Amount]
    counts: list[Count]

    def __post_init__(self) -> None:
        if self.counts and len(self.edges) != len(self.counts) + 1:
            raise ValueError("a histogram needs one more edge than it has counts")


class Goodput(Struct, frozen=True):
    requests_per_second: Amount
    share: Amount


class ServerFigures(Struct, frozen=True):
    mean_batch_size: Amount | None
    peak_kv_usage: Amount
    preemptions: Count
    drafted_tokens: Count = 0
    accepted_tokens: Count = 0


class Failure(Struct, frozen=True):
    kind: str
    count: Count
    example: str


class Figures(Struct, frozen=True):
    completed_requests: Count
    failed_requests: Count
    output_tokens_per_second: Amount
    requests_per_second: Amount
    first_token_seconds: Percentiles
    inter_token_seconds: Percentiles
    failures: list[Failure]
    queue_seconds: Percentiles = Percentiles()
    total_seconds: Percentiles = Percentiles()
    prompt_tokens: Count = 0
    cached_tokens: Count = 0
    inter_token_histogram: Histogram | None = None
    goodput: Goodput | None = None
    server: ServerFigures | None = None
    prompt_tokens_per_second: Amount = 0

    @property
    def tokens_per_second(self) -> float:
        """The rate of the output, or of the inputs in a run that embedded."""
        return self.output_tokens_per_second or self.prompt_tokens_per_second

    @property
    def embedded(self) -> bool:
        return bool(self.prompt_tokens_per_second) and not self.output_tokens_per_second


class Request(Struct, frozen=True):
    row: Count
    outcome: str
    planned: Amount
    started: Amount
    first_token: Amount | None
    ended: Amount
    prompt_tokens: Count
    output_tokens: Count
    queue_seconds: Amount | None = None
    digest: str | None = None

    @property
    def failed(self) -> bool:
        return self.outcome not in ("completed", "cancelled")


class Totals(Struct, frozen=True):
    iterations: Count
    sequences: Count
    preemptions: Count


class WorkerSample(Struct, frozen=True):
    instance: str
    max_num_seqs: Count
    max_num_batched_tokens: Count
    kv_cache_tokens: Count
    running: Count
    kv_usage: Amount
    totals: Totals


class Sample(Struct, frozen=True):
    at: Amount
    workers: list[WorkerSample]


class Round(Struct, frozen=True):
    requests: list[Request] = []
    timeline: list[Sample] = []


class Target(Struct, frozen=True):
    name: str
    protocol: str
    server: dict[str, Any]
    summary: Figures
    rounds: Annotated[list[Round], Meta(min_length=1)]
    tenants: dict[str, Figures] = {}
    warnings: list[str] = []


class LoadTest(Struct, frozen=True, tag_field="format", tag="ropeway.loadtest"):
    ropeway_version: str
    started_at: str
    settings: dict[str, Any]
    targets: Annotated[list[Target], Meta(min_length=1)]
    simulated: bool = False
    simulation: dict[str, Any] = {}


class Step(Struct, frozen=True):
    value: str
    run: LoadTest


class Sweep(Struct, frozen=True, tag_field="format", tag="ropeway.sweep"):
    setting: str
    steps: Annotated[list[Step], Meta(min_length=1)]
    conclusions: list[str]


class Header(Struct, frozen=True):
    """What is read first, so that another kind of file is not reported as a damaged run."""

    format: str
    format_version: int
