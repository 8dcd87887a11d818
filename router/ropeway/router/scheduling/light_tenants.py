"""Lets a tenant that has few inputs to pool send them at once, though other tenants' parts fill the workers.

Its turn in the router would come only when a whole part has ended, which may take many iterations. A worker gives turns
to single inputs, so nobody loses a share by this.
"""

from collections.abc import Iterable, Mapping

from ropeway.router.requests.pooling_parts import PART_TOKENS
from ropeway.router.scheduling.job import Job
from ropeway.router.workers.fleet import Worker


def workers_out_of_turn(job: Job, ready: Iterable[Worker], placed: Mapping[Worker, dict[int, Job]]) -> list[Worker]:
    """Return the workers to which a part that has just begun to wait may go at once."""
    if len(job.account.waiting) != 1 or job not in job.account.waiting:
        return []

    def is_light_on(worker: Worker) -> bool:
        own = [each for each in placed.get(worker, {}).values() if each.account is job.account]
        return not own or sum(len(each.stream.request.submit.prompt) for each in (job, *own)) <= PART_TOKENS

    return [each for each in ready if each.has_spare_room_for(job.scheduling) and job.suits(each) and is_light_on(each)]
