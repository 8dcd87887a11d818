"""Tracks the transfers that have been started, and what is to happen when each finishes."""

import itertools
from collections.abc import Callable

from ropeway.worker.scheduling.transfers import Finished, FinishedTransfers, Transfer


class InFlight:
    def __init__(self, finished: FinishedTransfers) -> None:
        self.next_id = itertools.count().__next__
        self._finished = finished
        self._planned: list[Transfer] = []
        self._callbacks: dict[int, Callable[[Finished], None]] = {}  # By id.

    def __len__(self) -> int:
        return len(self._callbacks)

    def start(self, transfer: Transfer, on_finish: Callable[[Finished], None]) -> None:
        self._planned.append(transfer)
        self._callbacks[transfer.id] = on_finish

    def take_planned(self) -> tuple[Transfer, ...]:
        planned = tuple(self._planned)
        self._planned.clear()
        return planned

    def collect(self) -> bool:
        """Run the callbacks of the transfers that have finished, and return whether there were any."""
        finished = self._finished.take()
        for each in finished:
            self._callbacks.pop(each.id)(each)
        return bool(finished)
