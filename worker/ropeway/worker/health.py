"""Tracks whether a worker is alive and ready, judged only by the progress of its loop."""

from collections.abc import Callable


class Health:
    """The loop's thread calls `tick`, and any thread may read the state."""

    def __init__(self, clock: Callable[[], float], stall_timeout: float, drain_timeout: float) -> None:
        self._clock = clock
        self._stall_timeout = stall_timeout
        self._drain_timeout = drain_timeout
        self._last_tick: float | None = None
        self._drain_deadline: float | None = None
        self._has_ticked_in_drain = False
        self._is_deadline_final = False

    def tick(self) -> None:
        """Record that the loop has finished an iteration, or a short wait for work."""
        self._last_tick = self._clock()
        self._has_ticked_in_drain = self.draining

    def drain(self) -> None:
        """Begin to drain. A second call makes the deadline final, even for streams that cannot move."""
        if self._drain_deadline is None:
            self._drain_deadline = self._clock() + self._drain_timeout
        else:
            self._is_deadline_final = True

    @property
    def started(self) -> bool:
        return self._last_tick is not None

    @property
    def draining(self) -> bool:
        return self._drain_deadline is not None

    @property
    def overdue(self) -> bool:
        """Whether a drain has passed its deadline, at which routers take back the streams that can move."""
        return self._drain_deadline is not None and self._clock() >= self._drain_deadline

    @property
    def out_of_time(self) -> bool:
        """Whether the worker must end now, whatever streams it has."""
        return self.overdue and (self._is_deadline_final or not self.alive())

    @property
    def stuck(self) -> bool:
        """Whether the loop has not come round since the drain began, though the deadline has passed."""
        return self.overdue and not self._has_ticked_in_drain

    def alive(self) -> bool:
        """Return whether the loop has ticked lately. A worker that is still loading is alive, however long it takes."""
        return self._last_tick is None or self._clock() - self._last_tick < self._stall_timeout

    def ready(self) -> bool:
        return self.started and self.alive() and not self.draining
