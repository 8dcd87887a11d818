"""Finds a request that kills the workers that run it, before it has killed them all.

A crash takes a whole batch with it, so losing a worker proves little. A request that has lost two is a suspect.
Suspects run one at a time until each has produced a few tokens. One that loses a third worker first is the culprit.
Only a much shorter suspect may run beside another, and a crash under both proves nothing.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable

import xxhash

from ropeway.protos import link_pb2
from ropeway.router.errors import InvalidRequest
from ropeway.router.scheduling.clock import Clock
from ropeway.router.scheduling.job import Job
from ropeway.router.scheduling.shared_usage import SharedUsage, Usage

SUSPECT_LOSSES = 2
MAX_LOSSES = 5  # A request that passes its trials, but keeps losing workers, is a culprit too.
QUARANTINE_SECONDS = 300.0
TRIAL_TOKENS = 4  # The first comes from the prefill, so it says nothing of a crash in decoding.
# Workers that fail together are all noticed within this time, so a suspect's trial is on one that is really alive.
TRIAL_DELAY_SECONDS = 1.5
_DELAY_SLACK_SECONDS = 0.1  # Suspects of one crash are due together, so that the shortest can go first.
# A suspect waits only for trials of up to this many times its own length, or that of a short prompt.
_LENGTH_RATIO = 4
_SHORT_TOKENS = 256
_FORGIVEN_SECONDS = 60.0  # A request that has passed any trial, and then lost no worker for this long, starts afresh.
_MAX_REMEMBERED = 10_000
_ANY_CULPRIT = "\0"  # No tenant's name has this character.


class Suspects:
    def __init__(self, clock: Clock, release: Callable[[Job], None], shared: SharedUsage | None = None) -> None:
        """`release` is called with a suspect when its trial may begin."""
        self.on_trial: dict[Job, int] = {}  # The length of output at which each has passed.
        self._clock = clock
        self._release = release
        self._shared = shared
        self._held: dict[Job, float] = {}  # Oldest first, and when each will have waited out the delay.
        self._tried_tokens: Counter[str] = Counter()  # By tenant, of the trials since no suspect was last held.
        # By a digest of the request, so that a retry counts on: its losses, and when to forget them.
        self._losses: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def check(self, job: Job) -> None:
        """Give a new job the losses of earlier tries of the same request, and refuse it if one was the culprit."""
        now = self._clock.now()
        while self._losses and next(iter(self._losses.values()))[1] <= now:
            self._losses.popitem(last=False)
        shared = self._shared if self._shared and self._shared.elsewhere(_ANY_CULPRIT).until > now else None
        if not self._losses and not shared:
            return
        digest = _digest(job)
        losses, until = self._losses.get(digest, (0, 0.0))
        if shared and (until_elsewhere := shared.elsewhere(digest).until) > now:
            losses, until = math.inf, until_elsewhere
        if losses == math.inf:
            message = f"the same request crashed the workers that ran it, and is refused for {until - now:.0f} s more"
            raise InvalidRequest(message, reason="quarantined")
        job.lost_workers = min(int(losses), SUSPECT_LOSSES)
        job.lost_at = now

    def lost(self, job: Job) -> InvalidRequest | None:
        """Count the loss of a job's worker. Return the error to end it with, if it is the culprit."""
        now = self._clock.now()
        tried_there = [each for each in self.on_trial if each.worker is job.worker] if job in self.on_trial else []
        on_trial = bool(tried_there)
        for each in tried_there:
            del self.on_trial[each]
        if not on_trial and job.stream.output and now - job.lost_at > _FORGIVEN_SECONDS:
            job.lost_workers = 0
        job.lost_workers += 1
        job.lost_at = now
        guilty = len(tried_there) == 1 or job.lost_workers >= MAX_LOSSES
        self._remember(_digest(job), math.inf if guilty else job.lost_workers, now)
        if not guilty:
            return None
        return InvalidRequest(
            f"{job.lost_workers} workers crashed while they ran this request, which seems to be the cause; "
            f"it is refused for {QUARANTINE_SECONDS:g} s",
            reason="no_worker",
        )

    def hold(self, job: Job) -> bool:
        """Keep a job back for its trial if it is a suspect, and return whether it is."""
        if job.lost_workers < SUSPECT_LOSSES:
            return False
        self._held[job] = self._clock.now() + TRIAL_DELAY_SECONDS
        self._clock.after(TRIAL_DELAY_SECONDS, self.review)
        return True

    def review(self) -> None:
        """End the trials that have produced enough tokens, and begin those that may."""
        self.on_trial = {job: enough for job, enough in self.on_trial.items() if len(job.stream.output) < enough}
        while job := self._next_trial():
            del self._held[job]
            self.on_trial[job] = len(job.stream.output) + TRIAL_TOKENS
            self._tried_tokens[job.scheduling.tenant] += job.stream.prefill_tokens
            self._release(job)
        if not self._held:
            self._tried_tokens.clear()

    def remove(self, job: Job) -> None:
        """Forget a job that has ended. One that ran to its end clears the record of its request."""
        if not job.lost_workers:
            return
        self._held.pop(job, None)
        if job.stream.ended_by_its_tokens:
            self._losses.pop(_digest(job), None)
        self.on_trial.pop(job, None)
        if self._held:
            self._clock.after(0, self.review)

    def _next_trial(self) -> Job | None:
        """Of the suspects that may begin, return the one that leaves its tenant with the fewest tokens tried."""
        due = self._clock.now() + _DELAY_SLACK_SECONDS
        ready = [job for job, at in self._held.items() if at <= due and self._may_join_trials(job)]
        return min(ready, key=self._tokens_after_trial, default=None)

    def _may_join_trials(self, job: Job) -> bool:
        """A suspect does not wait for the trial of one with another fingerprint, whose workers may all be gone."""
        beside = [each for each in self.on_trial if len({each.pin.fingerprint, job.pin.fingerprint} - {None}) < 2]
        longest = min((each.stream.prefill_tokens for each in beside), default=math.inf) / _LENGTH_RATIO
        return max(job.stream.prefill_tokens, _SHORT_TOKENS) < longest

    def _tokens_after_trial(self, job: Job) -> float:
        return (self._tried_tokens[job.scheduling.tenant] + job.stream.prefill_tokens) / job.scheduling.weight

    def _remember(self, digest: str, losses: float, now: float) -> None:
        earlier, _ = self._losses.pop(digest, (0, 0.0))
        self._losses[digest] = max(losses, earlier), now + QUARANTINE_SECONDS
        if len(self._losses) > _MAX_REMEMBERED:
            self._losses.popitem(last=False)
        if self._shared and losses == math.inf:
            for name in (digest, _ANY_CULPRIT):
                self._shared.publish(name, Usage(until=now + QUARANTINE_SECONDS), now)


def _digest(job: Job) -> str:
    """Hash what a retry keeps. The tenant is a part of it, so that none can get another's request refused."""
    submit = link_pb2.Submit()
    submit.CopyFrom(job.stream.request.submit)
    for field in ("seed", "output", "traceparent", "scoring", "max_tokens"):
        submit.ClearField(field)
    submit.tenant = job.scheduling.tenant
    return _ANY_CULPRIT + xxhash.xxh3_128_hexdigest(submit.SerializeToString(deterministic=True))
