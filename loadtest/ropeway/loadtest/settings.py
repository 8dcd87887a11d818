"""Everything that a run is told, apart from its targets."""

from dataclasses import dataclass, field
from functools import cached_property

from ropeway.loadtest.statistics import Limits
from ropeway.loadtest.workload import Recipe, Workload, build_workload


@dataclass(frozen=True)
class Requests:
    """What each row of the workload asks a server for. By default it is plain text from the base model."""

    embed_inputs: int = 0  # Unless it is 0, the vectors of so many inputs, each as long as the row's prompt.
    json_schema: str | None = None
    adapters: tuple[str, ...] = ()  # The conversations take these in turn.


PLAIN = Requests()


@dataclass(frozen=True)
class Settings:
    recipe: Recipe = field(default_factory=Recipe)
    clients: int = 16  # In an open loop, only the warm-up has clients.
    limits: Limits = field(default_factory=Limits)
    repeats: int = 1
    seed: int = 0  # Of the prompts.
    token_ids: range = range(1000, 30_000)
    timeout_seconds: float = 600
    requests: Requests = PLAIN

    @cached_property
    def workload(self) -> Workload:
        return build_workload(self.recipe)
