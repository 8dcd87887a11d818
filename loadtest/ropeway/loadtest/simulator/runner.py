"""A runner with no model, for measuring everything around one."""

from collections.abc import Mapping
from dataclasses import dataclass

from ropeway.worker.engine import Runner
from ropeway.worker.scheduling.outputs import Logprobs, SpanLogprobs
from ropeway.worker.scheduling.plan import Plan


@dataclass(slots=True)
class ConstantResult:
    token: int
    rows: int

    def tokens(self) -> list[int]:
        return [self.token] * self.rows

    def logprobs(self, row: int, top: int) -> Logprobs:
        return Logprobs(0.0, [], [])

    def scores(self, span: int) -> SpanLogprobs:
        return SpanLogprobs([], [], [])


class ConstantRunner(Runner):
    """Samples the same token for every sequence, and takes no time."""

    def __init__(self, token: int = 0) -> None:
        self._token = token
        self._rows = 0

    def launch_forward(self, plan: Plan) -> None:
        self._rows = sum(plan.samples)

    def launch_transfers(self, plan: Plan) -> None:
        return

    def launch_sampling(self, masks: Mapping[int, bytes]) -> ConstantResult:
        return ConstantResult(self._token, self._rows)
