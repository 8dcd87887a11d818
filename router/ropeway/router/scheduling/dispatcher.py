"""Sends each request from the fair queue to a worker, routes its tokens back, and moves it if that worker fails.

A front end enters `admitted` before it tokenizes a request and `running` afterwards. From then on the request is a
`Job`, which waits in the fair queue until a worker has room, is placed on that worker, and starts when the worker gives
it a slot. Each placement is an attempt with an id of its own. The fleet reports what workers do by calling `iterated`,
`lost` and `fleet_changed`.

Nothing here awaits or reads the time directly, so the same code runs in the server, the simulator and the tests.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from ropeway.fairness.queue import FairQueue, SchedulingInfo
from ropeway.protos import link_pb2
from ropeway.router.errors import InternalError, InvalidRequest, Overloaded, RequestError, Unavailable
from ropeway.router.requests.pin import Pin
from ropeway.router.requests.pooling_parts import Part
from ropeway.router.requests.scored_stream import ScoredStream
from ropeway.router.scheduling.admission import Admission
from ropeway.router.scheduling.affinity import Affinity
from ropeway.router.scheduling.clock import Clock, LoopClock, Timer
from ropeway.router.scheduling.job import Job, Recipient
from ropeway.router.scheduling.light_tenants import workers_out_of_turn
from ropeway.router.scheduling.placement import CacheAware, Placement, RoundRobin
from ropeway.router.scheduling.quotas import Quotas
from ropeway.router.scheduling.restricted_jobs import RestrictedJobs
from ropeway.router.scheduling.shared_usage import SharedUsage
from ropeway.router.scheduling.suspects import Suspects
from ropeway.router.settings import RouterSettings
from ropeway.router.workers.fleet import Fleet, Worker

_FAILURES = {link_pb2.Failure.INVALID: InvalidRequest, link_pb2.Failure.OVERLOADED: Overloaded}


class Dispatcher:
    def __init__(
        self,
        settings: RouterSettings,
        quotas: Quotas,
        config_digest: str,
        clock: Clock | None = None,
        seed: int | None = None,
        shared: SharedUsage | None = None,
    ) -> None:
        self.fleet = Fleet(self, config_digest, settings.stall_timeout)
        self.admission: Admission[Job] = Admission(quotas, settings.max_queued_requests, settings.max_queued_tokens)
        self.migrations = 0  # How many times a running request has left a worker.
        self.closed = False  # The server sets this to refuse new requests while it drains.
        self._settings = settings
        self._clock = clock or LoopClock()
        self._queue: FairQueue[Job] = FairQueue(settings.priority_ageing)
        self._placement: Placement = (
            RoundRobin() if settings.placement == "round-robin" else CacheAware(random.Random(seed))
        )
        self._suspects = Suspects(self._clock, self._begin_trial, shared)
        self._restricted = RestrictedJobs(self.fleet, self._clock, settings.failover_timeout, self._fail)
        self._jobs: set[Job] = set()
        self._placed: defaultdict[Worker, dict[int, Job]] = defaultdict(dict)  # Each worker's jobs, by attempt id.
        self._attempt_ids = itertools.count(1)
        self._failover_timer: Timer | None = None  # It runs while no worker is ready.

    @contextmanager
    def admitted(
        self, tenant: str, priority: int, seconds_left: float | None, is_later_choice: bool = False
    ) -> Iterator[SchedulingInfo]:
        """Count a request as live within the block, or refuse it before any work goes into it."""
        if self.closed and not is_later_choice:
            raise Unavailable("the server is shutting down", reason="shutdown")
        scheduling = self.admission.enter(tenant, priority, self._clock.now())
        try:
            if not self._has_slot_for(scheduling):
                ahead = 0 if seconds_left is None else self._queue.ahead_of(scheduling)
                self.admission.check_wait(scheduling, ahead, seconds_left)
            yield scheduling
        finally:
            self.admission.leave(scheduling, self._clock.now())

    def running(
        self, stream: Recipient, scheduling: SchedulingInfo, pin: Pin | None = None, is_later_part: bool = False
    ) -> ExitStack:
        """Queue an admitted request. Leaving the returned context, for whatever reason, cancels the rest of it.

        `pin` comes to name the version that answers. If it names one already, the request runs only there.
        A call is refused or shed only by its first part. Its later ones wait, even through a short lack of workers.
        """
        if stream.ended:  # The caller resumed an answer that was already complete.
            return ExitStack()
        ready = self.fleet.ready()
        if not ready and not is_later_part:
            raise Unavailable("no worker is ready")
        affinity = Affinity(stream.request.submit, stream.output, scheduling.cache_scope, ready)
        job = Job(stream, scheduling, self._queue.open(scheduling), affinity, stream.prefill_tokens, pin or Pin())
        job.counted_as_queued = is_later_part
        must_wait = not any(each.has_slot_for(scheduling) for each in self._restricted.workers_for(job))
        self._jobs.add(job)
        with ExitStack() as on_exit:
            # These run in reverse order: the job ends, and then others take its place.
            on_exit.callback(self._dispatch)
            on_exit.callback(self._end, job)
            self._suspects.check(job)
            self._enqueue(job, suspect=self._suspects.hold(job))
            if must_wait and not is_later_part:
                self._count_as_queued(job)
            self._dispatch()
            if isinstance(stream, Part) and (workers := workers_out_of_turn(job, ready, self._placed)):
                self._send(*self._placement.choose([job], workers), self._clock.now())
            return on_exit.pop_all()

    def fail_all(self, error: RequestError) -> None:
        for job in list(self._jobs):
            self._fail(job, error)

    def unplaced(self) -> int:
        """Return how many requests wait in the router."""
        return len(self._jobs) - sum(len(jobs) for jobs in self._placed.values())

    def awaited_adapters(self) -> set[str]:
        """Return the names of the adapters whose requests have yet to start."""
        return {job.stream.request.adapter for job in self._jobs if not job.started} - {""}

    def fleet_changed(self) -> None:
        """Take back from leaving workers the requests that can go elsewhere, and use any room that has appeared."""
        ready = self.fleet.ready()
        for worker in self._placed.keys() - set(ready):
            for job in reversed(list(self._placed[worker].values())):  # Each goes to the front, so they keep order.
                if self._restricted.must_move(job, worker):
                    self._requeue(job)
        for job in self._jobs:
            if job in job.account.waiting and self._restricted.is_stranded(job):
                self._set_aside(job)
        self._restricted.fleet_changed()
        self._return_from_aside(ready)
        if self._failover_timer:
            self._failover_timer.cancel()
        if not ready:
            self._failover_timer = self._clock.after(self._settings.failover_timeout, self._on_failover_timeout)
        self._dispatch()

    def lost(self, worker: Worker) -> None:
        """Queue a disconnected worker's requests again. They will go on from their output so far."""
        for job in reversed(list(self._placed[worker].values())):
            if worker.draining:
                self._requeue(job)
            elif error := self._suspects.lost(job):
                self._fail(job, error)
            else:
                self._requeue(job, suspect=self._suspects.hold(job))
        del self._placed[worker]

    def iterated(self, worker: Worker, iteration: link_pb2.Iteration) -> None:
        """Apply a worker's report of one iteration, ignoring what it says of attempts that have since ended."""
        jobs = self._placed[worker]
        now = self._clock.now()
        for attempt_id, cached_tokens in zip(iteration.started, iteration.cached_tokens, strict=True):
            if (job := jobs.get(attempt_id)) and not job.started:
                self._start(job, worker, cached_tokens, now - iteration.seconds)
        for attempt_id in iteration.preempted:
            if job := jobs.get(attempt_id):
                job.stream.preemptions += 1
        for scores in iteration.scores:
            if job := jobs.get(scores.id):
                self._deliver_scores(job, scores)
        for vectors in iteration.vectors:
            if job := jobs.get(vectors.id):
                self._deliver_vectors(job, vectors)
        self._deliver_tokens(jobs, iteration, now)
        for failure in iteration.failures:
            job = jobs.get(failure.id)
            if job and failure.kind == link_pb2.Failure.NO_ADAPTER:
                self._requeue(job)
            elif job:
                error_type = _FAILURES.get(failure.kind, InternalError)
                self._fail(job, error_type(failure.message))
        newly_received = worker.hear(iteration.load)
        worker.reported_at = now
        if self._suspects.on_trial:
            self._suspects.review()
        if iteration.load.waiting:
            # A request that was sent to a free slot may wait all the same, if the worker is short of memory or other
            # routers have filled it.
            for attempt_id in newly_received:
                if (job := jobs.get(attempt_id)) and job.stream.started is None and not job.counted_as_queued:
                    self._count_as_queued(job)
        if self._restricted.aside and worker in self.fleet.ready():
            self._return_from_aside([worker])
        self._dispatch()

    def _set_aside(self, job: Job) -> None:
        self._queue.remove(job.account, job)
        self._restricted.set_aside(job)

    def _return_from_aside(self, workers: list[Worker]) -> None:
        for job in reversed(self._restricted.take_placeable(workers)):
            self._enqueue(job, front=True)

    def _start(self, job: Job, worker: Worker, cached_tokens: int, started_at: float) -> None:
        job.started = True
        if job.stream.started is None:  # The caller is told only of the first attempt to start.
            job.stream.cached_tokens = cached_tokens
        job.stream.started = job.stream.started or started_at
        worker.start(job.scheduling)
        self._stop_waiting(job, started_at)

    def _deliver_scores(self, job: Job, scores: link_pb2.Scores) -> None:
        job.pin.is_final = True  # A prompt's scores and its answer come from one set of weights.
        try:
            assert isinstance(job.stream, ScoredStream)
            job.stream.add_scores(scores)
        except Exception as error:  # A fault in one stream must not end the others.
            self._fail(job, InternalError(repr(error)))

    def _deliver_vectors(self, job: Job, vectors: link_pb2.Vectors) -> None:
        job.pin.is_final = True
        try:
            assert isinstance(job.stream, Part)
            job.stream.add_vectors(vectors)
        except Exception as error:  # A fault in one part must not end the others.
            job.stream.fail(InternalError(repr(error)))
        if job.stream.ended:
            self._end(job, cancel=not job.stream.ended_by_its_tokens)

    def _deliver_tokens(self, jobs: dict[int, Job], iteration: link_pb2.Iteration, now: float) -> None:
        logprobs = dict(iteration.logprobs)
        columns = zip(iteration.ids, iteration.indexes, iteration.tokens, strict=True)
        for entry, (attempt_id, index, token) in enumerate(columns):
            job = jobs.get(attempt_id)
            if job is None:
                continue
            job.pin.is_final = True
            job.account.charge(1)
            self.admission.charge(job.scheduling, 1, now)
            stream = job.stream
            try:
                stream.push(index, token, logprobs.get(entry))
            except Exception as error:  # A fault in one stream must not end the others.
                stream.fail(InternalError(repr(error)))
            if stream.ended:
                self._end(job, cancel=not stream.ended_by_its_tokens)

    def _has_slot_for(self, scheduling: SchedulingInfo) -> bool:
        return any(worker.has_slot_for(scheduling) for worker in self.fleet.ready())

    def _dispatch(self) -> None:
        """Send waiting requests, in the fair queue's order, until the workers have no room for the next."""
        now = self._clock.now()
        if self._restricted.aside:
            for job, worker in self._restricted.take_for_leaving():
                self._send(job, worker, now)
        while due := self._queue.due(now):
            if self._try_to_send(due, now):
                continue
            # The turn may have been a lower class's. The highest class may still find room, since it can preempt.
            top = self._queue.top()
            if top is None or not self._try_to_send(top, now):
                return

    def _try_to_send(self, first: Job, now: float) -> bool:
        """Send `first`, or a later request of its tenant that suits a worker better, if any worker has room."""
        workers = [worker for worker in self.fleet.ready() if worker.has_room_for(first.scheduling)]
        if not workers:
            return False
        job, worker = self._placement.choose(first.account.waiting, workers)
        if not job.suits(worker):
            workers = [each for each in self._restricted.workers_for(job) if each.has_room_for(job.scheduling)]
            if not workers:
                self._set_aside(job)
                return True
            _, worker = self._placement.choose([job], workers)
        self._send(job, worker, now)
        return True

    def _send(self, job: Job, worker: Worker, now: float) -> None:
        if not job.fits(worker):
            job.shorten_for(worker)
        if job.stream.ended:
            self._end(job)
            return
        job.stream.request.submit.adapter = job.adapter_digest
        job.pin.hold(worker.welcome.fingerprint, job.adapter_digest)
        job.worker = worker
        job.attempt_id = next(self._attempt_ids)
        self._queue.take(job.account, job)
        job.account.charge(job.uncharged_tokens)
        self.admission.charge(job.scheduling, job.uncharged_tokens, now)
        job.uncharged_tokens = 0

        if vocabulary := job.stream.request.vocabulary:
            worker.send_vocabulary_once(vocabulary)
        worker.send(job.submit_frame(now), *job.stream.request.pixels)
        if adapter := job.stream.request.submit.adapter:
            worker.resident_adapters.add(adapter)
        worker.sent(job.attempt_id, job.stream.prefill_tokens)
        worker.hold(job.scheduling, job.affinity.probes_at(worker))
        self._placed[worker][job.attempt_id] = job

    def _enqueue(self, job: Job, front: bool = False, suspect: bool = False) -> None:
        """Start a job's wait. A suspect joins the fair queue only when its trial begins."""
        if not suspect:
            self._queue.push(job.account, job, job.scheduling.since, front)
            if self._restricted.is_stranded(job):
                self._set_aside(job)
        if job.queue_timer is None:
            job.queue_timer = self._clock.after(self._settings.queue_timeout, partial(self._on_queue_timeout, job))

    def _begin_trial(self, job: Job) -> None:
        self._enqueue(job, front=True)
        self._dispatch()

    def _requeue(self, job: Job, suspect: bool = False) -> None:
        """Take a job off its worker, and put it first among its tenant's waiting requests."""
        if job.worker and job.started:
            job.stream.moves.append((self._clock.now(), job.worker.address))
            self.migrations += 1
        self._unplace(job, cancel=True)
        job.affinity = job.affinity.after_move()
        self._enqueue(job, front=True, suspect=suspect)

    def _count_as_queued(self, job: Job) -> None:
        """Count a job against the queue's limits, and fail any requests that must make room, perhaps this one."""
        job.counted_as_queued = True
        for shed, error in self.admission.enqueue(job.scheduling, job, job.stream.prefill_tokens):
            self._fail(shed, error)

    def _stop_waiting(self, job: Job, started_at: float | None = None) -> None:
        self.admission.dequeue(job.scheduling, job, started_at)
        if job.queue_timer:
            job.queue_timer.cancel()
            job.queue_timer = None

    def _on_queue_timeout(self, job: Job) -> None:
        message = f"the request got no slot within --queue-timeout, {self._settings.queue_timeout:g} s"
        if job.stream.started is None:
            self._fail(job, Overloaded(message, reason="queue_timeout"))
        else:  # It lost its worker, and its caller may resume it on another router.
            self._fail(job, Unavailable(message))
        self._dispatch()

    def _on_failover_timeout(self) -> None:
        """Fail the requests that wait in the router. Those on a draining worker, or bound for one, may still finish."""
        message = f"no worker came back within --failover-timeout, {self._settings.failover_timeout:g} s"
        for job in [job for job in self._jobs if job.worker is None and not self._restricted.workers_for(job)]:
            self._fail(job, Unavailable(message))

    def _fail(self, job: Job, error: RequestError) -> None:
        job.stream.fail(error)
        self._end(job)

    def _end(self, job: Job, cancel: bool = True) -> None:
        """Release all that a job holds. Every job leaves through here, and a second call does nothing."""
        if job not in self._jobs:
            return
        self._jobs.remove(job)
        self._unplace(job, cancel)
        self._stop_waiting(job)
        self._queue.remove(job.account, job)
        self._queue.close(job.account)
        self._suspects.remove(job)
        self._restricted.remove(job)

    def _unplace(self, job: Job, cancel: bool) -> None:
        """End the job's attempt, if it has one. `cancel` is false if the worker has already ended it."""
        worker = job.worker
        if worker is None:
            return
        del self._placed[worker][job.attempt_id]
        worker.release(job.scheduling, job.affinity.probes_at(worker), job.started)
        job.pin.release()
        job.worker = None
        job.started = False
        if cancel:
            worker.send(link_pb2.ToWorker(cancel=job.attempt_id))
