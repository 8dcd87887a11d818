"""A worker with the real transport and scheduler, whose model gives every sequence a token at a fixed interval."""

import time
from pathlib import Path

from ropeway.loadtest.simulator.runner import ConstantRunner
from ropeway.protos.link import config_digest
from ropeway.worker.grammars.masks import GrammarMasks, grammar_threads
from ropeway.worker.health import Health
from ropeway.worker.link.transport import Transport
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.engine_setup import build_engine
from ropeway.worker.startup.start import Worker

VOCAB = 256
CONTEXT = 1 << 16
TOKEN = ord("a")
_MAX_LAG_ITERATIONS = 5  # A runner that falls further behind, as after a pause, does not try to make up the time.


class _TimedRunner(ConstantRunner):
    """Ends its iterations at a fixed interval, as a GPU does when the host keeps it busy."""

    def __init__(self, seconds: float) -> None:
        super().__init__(TOKEN)
        self._seconds = seconds
        self._ends_at = 0.0

    def launch_forward(self, plan: Plan) -> None:
        now = time.monotonic()
        if now - self._ends_at >= _MAX_LAG_ITERATIONS * self._seconds:
            self._ends_at = now
        self._ends_at += self._seconds
        time.sleep(max(0.0, self._ends_at - now))
        super().launch_forward(plan)


def serve(address: str, folder: Path, slots: int, seconds_an_iteration: float) -> None:
    limits = Limits(slots, 8192, blocks=slots * CONTEXT // 256, block_tokens=256)
    masks = GrammarMasks(grammar_threads())
    engine = build_engine(limits, WorkerSettings(), _TimedRunner(seconds_an_iteration), masks=masks)
    worker = Worker(engine, masks, VOCAB, "fake", exact=True, max_context_tokens=CONTEXT)
    health = Health(time.monotonic, stall_timeout=60, drain_timeout=0)
    Transport(address, worker, config_digest(folder), health).serve()
