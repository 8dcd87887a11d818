"""Keeps a request on workers that have its version of its adapter, and sets it aside while none has."""

from collections.abc import Callable
from functools import partial

from ropeway.router.errors import RequestError, Unavailable
from ropeway.router.scheduling.clock import Clock, Timer
from ropeway.router.scheduling.job import Job
from ropeway.router.workers.fleet import Fleet, Worker


class AdapterJobs:
    """A job that is set aside is not in the fair queue, where it would hold up those behind it."""

    def __init__(self, fleet: Fleet, clock: Clock, timeout: float, fail: Callable[[Job, RequestError], None]) -> None:
        self._fleet = fleet
        self._clock = clock
        self._timeout = timeout
        self._fail = fail
        self._aside: dict[Job, Timer] = {}

    def workers_for(self, job: Job) -> list[Worker]:
        """Return the workers that may take a job, preferring those with room.

        If they are all full, one takes it all the same. It then waits in that worker's fair queue.
        """
        request = job.stream.request
        versions = self._fleet.adapters().get(request.adapter)
        is_bound = job.pinned or job.stream.output or job.stream.started is not None
        if versions and request.submit.adapter not in versions and not is_bound:
            request.submit.adapter = versions[0]
        workers = [worker for worker in self._fleet.ready() if job.can_run_on(worker)]
        return [worker for worker in workers if worker.has_room_for(job.scheduling)] or workers

    def set_aside(self, job: Job) -> None:
        message = (
            f"no worker had the same adapter {job.stream.request.adapter} within --failover-timeout, "
            f"{self._timeout:g} s: it was removed or changed, or its workers have gone"
        )
        self._aside[job] = self._clock.after(self._timeout, partial(self._fail, job, Unavailable(message)))

    def take_placeable(self) -> list[Job]:
        """Return the jobs that a worker can now take, oldest first."""
        jobs = [job for job in self._aside if self.workers_for(job)]
        for job in jobs:
            self.remove(job)
        return jobs

    def remove(self, job: Job) -> None:
        if timer := self._aside.pop(job, None):
            timer.cancel()
