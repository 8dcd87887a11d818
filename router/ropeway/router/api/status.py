"""Answers GetStatus: the router's queue, its workers, and the workers and adapters that it cannot use."""

from collections.abc import Iterator

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.adapter_texts import AdapterTexts
from ropeway.router.api.versions import Versions
from ropeway.router.processes.board import ModelBoard
from ropeway.router.scheduling.dispatcher import Dispatcher
from ropeway.router.workers.fleet import HIDDEN_BY_THE_MODEL, Fleet


def status_for(
    tenant: str, dispatcher: Dispatcher, texts: AdapterTexts, versions: Versions, board: ModelBoard | None
) -> api.GetStatusResponse:
    """A tenant is told only of the adapters that it may use."""
    fleet = dispatcher.fleet
    limits = dispatcher.admission.quotas.tenants.limits_of(tenant)
    failed = [each for each in _failed_adapters(fleet, texts) if limits.may_use(each.name, fleet.model_names)]
    return api.GetStatusResponse(
        waiting=dispatcher.unplaced() + (board.waiting_elsewhere() if board else 0),
        workers=versions.statuses(),
        refused_workers=fleet.refusals(),
        failed_adapters=sorted(failed, key=lambda each: (each.name, each.worker)),
    )


def _failed_adapters(fleet: Fleet, texts: AdapterTexts) -> Iterator[api.FailedAdapter]:
    for worker in fleet.ready():
        for name, reason in worker.failed_adapters.items():
            yield api.FailedAdapter(name=name, reason=reason, worker=worker.address)
    for name in fleet.model_names:
        if any(name in worker.adapters for worker in fleet.ready()):
            yield api.FailedAdapter(name=name, reason=HIDDEN_BY_THE_MODEL)
    for name, versions in fleet.adapters.items():
        if refusal := texts.refusal(versions[0]):
            yield api.FailedAdapter(name=name, reason=refusal)
