"""Says which workers may run a job, given its pin, adapter, images and length, and sets it aside while none can."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ropeway.router.errors import RequestError, Unavailable
from ropeway.router.scheduling.clock import Clock, Timer
from ropeway.router.scheduling.job import Job
from ropeway.router.workers.fleet import Fleet, Worker


def text_changed(adapter: str) -> Unavailable:
    return Unavailable(f"the adapter {adapter} got another tokenizer or chat template while the request waited")


class RestrictedJobs:
    """A job that is set aside is not in the fair queue, where it would keep the other workers from those behind it."""

    def __init__(self, fleet: Fleet, clock: Clock, timeout: float, fail: Callable[[Job, RequestError], None]) -> None:
        self.aside: dict[Job, Timer | None] = {}  # Its timer runs while no worker may run it at all.
        self._fleet = fleet
        self._clock = clock
        self._timeout = timeout
        self._fail = fail

    def workers_for(self, job: Job) -> list[Worker]:
        """Return the workers that the job may be sent to, whether or not they have room.

        A worker that is leaving takes only a pinned job that no ready worker suits. One that would cut the answer
        short is the last resort.
        """
        self._follow_new_adapter(job)
        ready = self._fleet.ready()
        if suited := [each for each in ready if job.suits(each)]:
            return suited
        leaving = [] if job.pin.fingerprint is None else self._fleet.leaving()
        return [each for each in leaving if job.suits(each)] or [w for w in ready + leaving if job.can_run_on(w)]

    def is_stranded(self, job: Job) -> bool:
        """Return whether no ready worker has the job's fingerprint, so that a turn in the fair queue is of no use.

        With no worker at all, a job holds up nobody, and keeps its place.
        """
        if job.pin.fingerprint is None:
            return False
        ready = self._fleet.ready()
        if any(each.welcome.fingerprint == job.pin.fingerprint for each in ready):
            return False
        return bool(ready or self._fleet.leaving())

    def must_move(self, job: Job, worker: Worker) -> bool:
        """Return whether to take a job back from a worker that is not ready, which otherwise finishes it."""
        if job.started and not worker.overdue:
            return False
        ready = self._fleet.ready()
        if not job.pin.has_one_holder:
            return any(job.suits(each) for each in ready)
        if not ready:
            return not job.started  # It can wait for the next worker, and so need not prolong this one's drain.
        adapter = job.stream.request.adapter
        fitting = (each for each in ready if job.fits(each) and job.images_fit(each))
        return any(not adapter or adapter in each.adapters for each in fitting)

    def set_aside(self, job: Job) -> None:
        self.aside[job] = None
        self._set_timer(job)

    def fleet_changed(self) -> None:
        for job in list(self.aside):
            self._set_timer(job)

    def take_placeable(self, workers: Sequence[Worker]) -> list[Job]:
        """Return each tenant's oldest jobs, as many as the ready `workers` can now take."""
        taken: list[Job] = []
        for worker in workers:
            counts: Counter[object] = Counter()
            for job in self._oldest_first():
                if counts[job.account] < worker.room_for(job.scheduling) and self._may_go(job, worker):
                    counts[job.account] += 1
                    self.remove(job)
                    taken.append(job)
        return taken

    def take_for_leaving(self) -> Iterator[tuple[Job, Worker]]:
        """Yield the jobs that leaving workers can now take. Send each before asking for the next."""
        for worker in self._fleet.leaving():
            for job in self._oldest_first():
                if worker.has_room_for(job.scheduling) and self._may_go(job, worker):
                    self.remove(job)
                    yield job, worker

    def remove(self, job: Job) -> None:
        if timer := self.aside.pop(job, None):
            timer.cancel()

    def _oldest_first(self) -> list[Job]:
        return sorted(self.aside, key=lambda each: each.scheduling.since)

    def _may_go(self, job: Job, worker: Worker) -> bool:
        return job.can_run_on(worker) and worker in self.workers_for(job)

    def _follow_new_adapter(self, job: Job) -> None:
        """If the job's adapter has changed, and nothing depends on it yet, the job takes one with the same text."""
        request = job.stream.request
        fitting = (each for each in self._successors(job) if self._fleet.texts.get(each) == request.adapter_text)
        request.submit.adapter = next(fitting, request.submit.adapter)

    def _successors(self, job: Job) -> list[str]:
        request = job.stream.request
        versions = self._fleet.adapters.get(request.adapter, [])
        return [] if request.submit.adapter in versions or job.pin.fingerprint is not None else versions

    def _set_timer(self, job: Job) -> None:
        timer = self.aside[job]
        is_served = bool(self.workers_for(job))
        if self._successors(job):  # Its prompt is not theirs, so the caller must send it again.
            self.remove(job)
            self.aside[job] = self._clock.after(0, partial(self._fail, job, text_changed(job.stream.request.adapter)))
        elif is_served and timer:
            timer.cancel()
            self.aside[job] = None
        elif not is_served and not timer:
            self.aside[job] = self._clock.after(self._timeout, partial(self._give_up, job))

    def _give_up(self, job: Job) -> None:
        within = f"within --failover-timeout, {self._timeout:g} s"
        if job.stream.request.image_tokens and not any(map(job.images_fit, self._fleet.ready())):
            message = f"no worker with a vision tower for its images came back {within}"
        elif self.is_stranded(job) or not job.stream.request.adapter:
            message = (
                f"no worker with this answer's fingerprint came back {within}: "
                "send the request again from its start, with no fingerprint"
            )
        else:
            message = (
                f"no worker had the same adapter {job.stream.request.adapter} {within}: "
                "it was removed or changed, or its workers have gone"
            )
        self._fail(job, Unavailable(message))
