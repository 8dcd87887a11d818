"""Runs a workload through a simulated fleet, and returns the same kind of document as a measured run."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

from ropeway.loadtest.document import Document, Measurement, document_of
from ropeway.loadtest.prompts import Prompts
from ropeway.loadtest.records import Record, Round, Sample
from ropeway.loadtest.settings import Settings
from ropeway.loadtest.simulator.caller import Caller
from ropeway.loadtest.simulator.clock import VirtualClock
from ropeway.loadtest.simulator.errors import SimulationError
from ropeway.loadtest.simulator.hit_rates import hit_rates
from ropeway.loadtest.simulator.machine import Machine, keys_per_token
from ropeway.loadtest.simulator.tiers import VirtualFolder
from ropeway.loadtest.simulator.worker import VirtualWorker
from ropeway.router.auth.tenants_file import read_tenants
from ropeway.router.requests.validation import Limits
from ropeway.router.scheduling.dispatcher import Dispatcher
from ropeway.router.scheduling.quotas import Quotas
from ropeway.router.settings import RouterSettings
from ropeway.worker.scheduling.cost import Work
from ropeway.worker.settings import WorkerSettings

_FIRST_SAMPLE_SECONDS = 0.01
_MAX_SAMPLES = 1000
_MAX_EXTRAPOLATION = 1.5  # A run that goes further than this beyond what a cost was fitted to gets a warning.
_MAX_BLOCKS = 1 << 26  # This is for all workers together. Each block takes about 40 bytes here.


@dataclass(frozen=True)
class Deployment:
    """The fleet to simulate. `machine` must have been made from the same `worker` settings."""

    machine: Machine
    workers: int = 1
    router: RouterSettings = field(default_factory=RouterSettings)
    worker: WorkerSettings = field(default_factory=WorkerSettings)


def simulate(deployment: Deployment, settings: Settings, on_done: Callable[[], None] = lambda: None) -> Document:
    """Run the workload, calling `on_done` as each request ends. The same arguments give the same figures."""
    started_at = datetime.now(UTC)
    machine = deployment.machine
    run = _Run(deployment, settings, on_done)
    simulated = run.to_end()
    if not any(record.output_tokens for record in simulated.records):
        raise SimulationError(f"no request ran: {simulated.records[0].detail}")
    name = f"simulated {deployment.workers} x {machine.name}"
    measurement = Measurement(name, "ropeway", "simulated", {"model": machine.name}, [simulated])
    document = document_of([measurement], settings, started_at, simulated=True)
    document["simulation"] = {
        "workers": deployment.workers,
        "cost": dict(machine.details),
        "router": asdict(deployment.router) | {"tenants": deployment.router.tenants and deployment.router.tenants.name},
        "worker": asdict(deployment.worker) | {"kv_disk": deployment.worker.kv_disk and deployment.worker.kv_disk.name},
    }
    document |= _slot_figures(run.workers)
    document["hit_rates"] = hit_rates(settings.workload.rows, simulated.records, run.workers)
    document["targets"][0]["warnings"].extend([*machine.warnings, *_extrapolation_warnings(machine, run.workers)])
    return document


def _extrapolation_warnings(machine: Machine, workers: list[VirtualWorker]) -> Iterator[str]:
    totals = [worker.sample().totals for worker in workers]
    work = Work(*(sum(getattr(each, name) for each in totals) for name in Work._fields))
    batch = work.sequences / sum(each.iterations for each in totals)
    if batch > _MAX_EXTRAPOLATION * machine.largest_batch:
        yield (
            f"the cost was fitted to batches of up to {machine.largest_batch:.0f}, but these average {batch:.0f}; "
            "fit it to a run with more clients"
        )
    context = keys_per_token(work)
    if context > _MAX_EXTRAPOLATION * machine.longest_context:
        yield (
            f"the cost was fitted to contexts of up to {machine.longest_context:.0f} tokens, but these average "
            f"{context:.0f}; fit it to a run with longer prompts"
        )


class _Run:
    def __init__(self, deployment: Deployment, settings: Settings, on_done: Callable[[], None]) -> None:
        router = deployment.router
        machine = deployment.machine
        limits = machine.limits
        blocks = deployment.workers * (
            limits.blocks + limits.swap_blocks + sum(limits.tiers.host_blocks if limits.tiers else ())
        )
        if blocks > _MAX_BLOCKS:
            flags = "--kv-cache-tokens or --kv-host-gib" if limits.tiers else "--kv-cache-tokens"
            raise SimulationError(f"the pools have {blocks} blocks in all, over {_MAX_BLOCKS}: lower {flags}")
        self._settings = settings
        self._on_done = on_done
        self._rows = settings.workload.rows
        self._clock = VirtualClock()
        self._prompts = Prompts(settings.token_ids, settings.seed)
        self._dispatcher = Dispatcher(router, Quotas(read_tenants(router.tenants)), "", self._clock, settings.seed)
        fleet = self._dispatcher.fleet
        folder = VirtualFolder(deployment.worker.kv_disk_bytes // deployment.worker.tensor_parallel_size)
        self.workers = [
            VirtualWorker(f"worker-{number}", machine, deployment.worker, self._clock, fleet, folder)
            for number in range(deployment.workers)
        ]
        fleet.list_only(set(self.workers))
        for worker in self.workers:
            fleet.joined(worker, worker.welcome())
        context = min(router.max_context_tokens or machine.context_tokens, machine.context_tokens)
        self._limits = Limits(router.max_input_tokens or context, router.max_output_tokens or context, context, 0)
        self._records: list[Record] = []
        self._timeline: list[Sample] = []
        self._interval = _FIRST_SAMPLE_SECONDS

    def to_end(self) -> Round:
        workload = self._settings.workload
        clock = self._clock
        self._sample()
        conversations = iter(workload.conversations())
        if workload.open_loop:
            for turns in conversations:
                clock.at(self._rows[turns[0]].arrival or 0.0, partial(self._next_conversation, iter([turns])))
        else:
            for _ in range(self._settings.clients):
                clock.at(0.0, partial(self._next_conversation, conversations))
        clock.run()
        assert len(self._records) == len(self._rows), "a request never ended"
        seconds = self._records[-1].ended
        timeline = [sample for sample in self._timeline if sample.at < seconds]
        timeline.append(self._sample_at(seconds))
        return Round(seconds, self._records, timeline)

    def _next_conversation(self, conversations: Iterator[range]) -> None:
        if turns := next(conversations, None):
            self._send(turns, [], conversations)

    def _send(self, turns: range, history: list[int], conversations: Iterator[range]) -> None:
        """Send the first of a conversation's turns. Each answer sends the next, or starts the next conversation."""

        def on_end(record: Record) -> None:
            self._records.append(record)
            self._on_done()
            if later := turns[1:]:
                self._send(later, [*caller.request.submit.prompt, *caller.output], conversations)
            else:
                self._next_conversation(conversations)

        index = turns[0]
        row = self._rows[index]
        caller = Caller(index, row, self._prompts.tokens(index, row, history), self._clock, on_end)
        caller.call(self._dispatcher, self._limits)

    def _sample(self) -> None:
        """Add to the timeline. When it grows too long, drop every other sample and double the interval."""
        self._timeline.append(self._sample_at(self._clock.now()))
        if len(self._timeline) > _MAX_SAMPLES:
            self._timeline = self._timeline[::2]
            self._interval *= 2
        if len(self._records) < len(self._rows):
            self._clock.after(self._interval, self._sample)

    def _sample_at(self, time: float) -> Sample:
        return Sample(time, self._dispatcher.unplaced(), tuple(worker.sample() for worker in self.workers))


def _slot_figures(workers: list[VirtualWorker]) -> dict[str, Any]:
    samples = [worker.sample() for worker in workers]
    releases = [worker.releases for worker in workers]
    iterations = sum(each.totals.iterations for each in samples)
    used = sum(each.totals.sequences for each in samples)
    offered = sum(each.totals.iterations * each.max_num_seqs for each in samples)
    return {
        "iterations": iterations,
        "mean_iteration_seconds": sum(each.totals.busy_seconds for each in samples) / iterations,
        "slots_used": used,
        "slots_offered": offered,
        "slot_use": used / offered,
        "mean_release_iteration": sum(each.iteration_sum for each in releases) / sum(each.count for each in releases),
    }
