"""What the dispatcher knows of a live request."""

from dataclasses import dataclass
from typing import Protocol

from ropeway.fairness.queue import Account, SchedulingInfo
from ropeway.protos import link_pb2
from ropeway.router.errors import RequestError, Unavailable
from ropeway.router.requests.pin import Pin
from ropeway.router.requests.pooling_parts import Part
from ropeway.router.requests.validation import ValidRequest
from ropeway.router.scheduling.affinity import Affinity
from ropeway.router.scheduling.clock import Timer
from ropeway.router.workers.fleet import Worker


class Recipient(Protocol):
    """Receives a request's tokens. It is a `Stream`, which documents these members, a `Part` or a simulated caller."""

    request: ValidRequest
    output: list[int]
    ended: bool
    started: float | None
    cached_tokens: int
    preemptions: int
    moves: list[tuple[float, str]]

    @property
    def prefill_tokens(self) -> int: ...

    @property
    def ended_by_its_tokens(self) -> bool: ...

    def push(self, index: int, token: int, logprobs: link_pb2.Logprobs | None) -> None: ...

    def shorten(self, max_tokens: int) -> None: ...

    def fail(self, error: RequestError) -> None: ...


@dataclass(eq=False, slots=True)
class Job:
    """A request in the dispatcher. It makes one attempt on each worker that it is sent to."""

    stream: Recipient
    scheduling: SchedulingInfo
    account: Account["Job"]  # Its tenant's account in the fair queue.
    affinity: Affinity
    uncharged_tokens: int  # The prefill is charged to the tenant once, when the request is first sent.
    pin: Pin
    queue_timer: Timer | None = None  # It runs while the request has no slot.
    counted_as_queued: bool = False  # Whether admission has been told that the request waits.
    lost_workers: int = 0
    lost_at: float = 0.0  # When it last lost one.
    # These describe the present attempt.
    worker: Worker | None = None
    attempt_id: int = 0
    started: bool = False

    @property
    def adapter_digest(self) -> str:
        return self.stream.request.submit.adapter if self.pin.fingerprint is None else self.pin.adapter

    def can_run_on(self, worker: Worker) -> bool:
        """Return whether the worker has the job's fingerprint, if it is pinned, and all else that it needs."""
        if self.pin.fingerprint not in (None, worker.welcome.fingerprint) or not self.images_fit(worker):
            return False
        adapter = self.stream.request.adapter
        return not adapter or worker.adapters.get(adapter) == self.adapter_digest

    def images_fit(self, worker: Worker) -> bool:
        """Return whether the worker has a vision tower that takes each of the job's images, if it has any."""
        tokens = self.stream.request.image_tokens
        return not tokens or max(tokens) <= worker.welcome.max_image_tokens

    def fits(self, worker: Worker) -> bool:
        """Return whether the worker's context holds the prompt and the longest answer, or the longest input."""
        submit = self.stream.request.submit
        context = worker.welcome.max_context_tokens
        if not context or len(submit.prompt) + submit.max_tokens <= context:
            return True
        return submit.HasField("pooling") and max(submit.pooling.lengths) <= context

    def suits(self, worker: Worker) -> bool:
        return self.can_run_on(worker) and self.fits(worker)

    def shorten_for(self, worker: Worker) -> None:
        """Let the job go as far as it can on a worker that it does not fit. That may end its stream."""
        stream = self.stream
        context = worker.welcome.max_context_tokens
        room = context - len(stream.request.submit.prompt)
        if room > 0 or stream.output:
            stream.shorten(max(room, len(stream.output)))
        else:
            stream.fail(Unavailable(f"the workers were replaced by one whose context is only {context} tokens"))

    def submit_frame(self, now: float) -> link_pb2.ToWorker:
        """Build the frame that begins the present attempt. It carries the output so far, for the worker to continue."""
        frame = link_pb2.ToWorker(submit=self.stream.request.submit)
        submit = frame.submit
        submit.id = self.attempt_id
        submit.output[:] = self.stream.output
        submit.waited_seconds = now - self.scheduling.since
        submit.tenant = self.scheduling.tenant
        submit.weight = self.scheduling.weight
        submit.priority = self.scheduling.priority
        submit.cache_group = self.scheduling.cache_group
        if isinstance(self.stream, Part):
            self.stream.begin_attempt(submit)
        return frame
