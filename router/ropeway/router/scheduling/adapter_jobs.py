"""Keeps a request on workers that have its version of its adapter, and sets it aside while none of them has room."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from ropeway.router.errors import RequestError, Unavailable
from ropeway.router.scheduling.clock import Clock, Timer
from ropeway.router.scheduling.job import Job
from ropeway.router.workers.fleet import Fleet, Worker


def text_changed(adapter: str) -> Unavailable:
    return Unavailable(f"the adapter {adapter} got another tokenizer or chat template while the request waited")


class AdapterJobs:
    """A job that is set aside is not in the fair queue, where it would keep the other workers from those behind it."""

    def __init__(self, fleet: Fleet, clock: Clock, timeout: float, fail: Callable[[Job, RequestError], None]) -> None:
        self.aside: dict[Job, Timer | None] = {}  # Its timer runs while no worker has its adapter at all.
        self._fleet = fleet
        self._clock = clock
        self._timeout = timeout
        self._fail = fail

    def workers_for(self, job: Job) -> list[Worker]:
        """Return those that can take the job now."""
        self._follow_new_version(job)
        return [each for each in self._fleet.ready() if job.can_run_on(each) and each.has_room_for(job.scheduling)]

    def set_aside(self, job: Job) -> None:
        self.aside[job] = None
        self._set_timer(job)

    def fleet_changed(self) -> None:
        for job in list(self.aside):
            self._follow_new_version(job)
            self._set_timer(job)

    def take_placeable(self, workers: Sequence[Worker]) -> list[Job]:
        """Return each tenant's oldest jobs, as many as the workers can now take."""
        taken: list[Job] = []
        for worker in workers:
            counts: Counter[object] = Counter()
            for job in sorted(self.aside, key=lambda each: each.scheduling.since):
                if job.can_run_on(worker) and counts[job.account] < worker.room_for(job.scheduling):
                    counts[job.account] += 1
                    self.remove(job)
                    taken.append(job)
        return taken

    def remove(self, job: Job) -> None:
        if timer := self.aside.pop(job, None):
            timer.cancel()

    def _follow_new_version(self, job: Job) -> None:
        """If the job's version has gone, and nothing depends on it yet, the job takes one with the same text."""
        request = job.stream.request
        fitting = (each for each in self._successors(job) if self._fleet.texts.get(each) == request.adapter_text)
        request.submit.adapter = next(fitting, request.submit.adapter)

    def _successors(self, job: Job) -> list[str]:
        request = job.stream.request
        versions = self._fleet.adapters.get(request.adapter, [])
        is_bound = job.pinned or job.stream.output or job.stream.started is not None
        return [] if request.submit.adapter in versions or is_bound else versions

    def _set_timer(self, job: Job) -> None:
        timer, request = self.aside[job], job.stream.request
        is_served = request.submit.adapter in self._fleet.adapters.get(request.adapter, ())
        if self._successors(job):  # Its prompt is not theirs, so the caller must send it again.
            self.remove(job)
            self.aside[job] = self._clock.after(0, partial(self._fail, job, text_changed(request.adapter)))
        elif is_served and timer:
            timer.cancel()
            self.aside[job] = None
        elif not is_served and not timer:
            message = (
                f"no worker had the same adapter {request.adapter} within --failover-timeout, "
                f"{self._timeout:g} s: it was removed or changed, or its workers have gone"
            )
            self.aside[job] = self._clock.after(self._timeout, partial(self._fail, job, Unavailable(message)))
