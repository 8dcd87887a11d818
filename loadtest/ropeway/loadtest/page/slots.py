"""The timeline of the batch's slots, rebuilt from when each request waited, began and ended."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ropeway.loadtest.page.chart import Axis
from ropeway.loadtest.saved.schema import Request

MAX_LANES = 64
MAX_BARS = 800
# A client sees a request end a little after the server has given its slot to the next.
_HANDOVER_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class Stay:
    """A request waits from `due`, holds a slot from `admitted`, and decodes from `decoding`. They are in order."""

    due: float
    admitted: float
    decoding: float
    ended: float
    failed: bool


@dataclass(frozen=True)
class Band:
    title: str
    lanes: int
    lanes_in_all: int
    paths: dict[str, str]  # For each phase, SVG path data: x is a percentage, and y a lane.


@dataclass(frozen=True)
class Slots:
    clock: Axis
    bands: list[Band]
    whole: bool  # False if `clock` is only a part of the round.


def stays_of(requests: Sequence[Request]) -> list[Stay]:
    reports_queue = any(request.queue_seconds is not None for request in requests)
    stays = []
    for request in requests:
        ended = max(request.planned, request.ended)
        decoding = ended if request.first_token is None else min(max(request.planned, request.first_token), ended)
        if request.queue_seconds is not None:
            admitted = request.started + request.queue_seconds
        else:
            # Among requests whose wait is known, one whose wait is not takes no slot until it has shown a token.
            admitted = decoding if reports_queue or request.first_token is None else request.started
        stays.append(
            Stay(request.planned, min(max(request.planned, admitted), decoding), decoding, ended, request.failed)
        )
    return stays


def pack(stays: Sequence[Stay]) -> list[list[Stay]]:
    """Gives each the lowest lane that is free from `admitted` to `ended`."""
    lanes: list[list[Stay]] = []
    free: list[int] = []
    busy: list[tuple[float, int]] = []
    for stay in sorted(stays, key=lambda each: each.admitted):
        while busy and busy[0][0] <= stay.admitted:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if free:
            lane = heapq.heappop(free)
        elif busy and busy[0][0] <= min(stay.admitted + _HANDOVER_SECONDS, stay.decoding):
            released, lane = heapq.heappop(busy)
            stay = replace(stay, admitted=released)
        else:
            lane = len(lanes)
            lanes.append([])
        lanes[lane].append(stay)
        heapq.heappush(busy, (stay.ended, lane))
    return lanes


def slots_of(requests: Sequence[Request]) -> Slots | None:
    if not (stays := stays_of(requests)):
        return None
    seconds = max(stay.ended for stay in stays)
    running = pack([stay for stay in stays if stay.ended > stay.admitted])
    # A wait is packed as a stay of its own. One too short to see would only add lanes.
    waits = [
        Stay(stay.due, stay.due, stay.due, stay.admitted, stay.failed and stay.admitted == stay.ended) for stay in stays
    ]
    visible = seconds / max(1000, len(stays))
    waiting = pack([wait for wait in waits if wait.failed or wait.ended - wait.due > visible])

    shown = _spread(running, MAX_LANES), _spread(waiting, MAX_LANES // 2)
    starts = sorted(stay.admitted for lanes in shown for lane in lanes for stay in lane)
    whole, first = len(starts) <= MAX_BARS, (len(starts) - MAX_BARS) // 2
    clock = Axis.linear(*((0, seconds) if whole else (starts[first], starts[first + MAX_BARS])), snap=False)
    bands = [
        Band("Slots", len(shown[0]), len(running), _paths(shown[0], clock, "decode")),
        Band("Waiting", len(shown[1]), len(waiting), _paths(shown[1], clock, "queue")),
    ]
    return Slots(clock, [band for band in bands if band.lanes], whole)


def _spread(lanes: list[list[Stay]], most: int) -> list[list[Stay]]:
    """Evenly chosen, because the lowest lanes are the busiest."""
    return lanes if len(lanes) <= most else [lanes[index * len(lanes) // most] for index in range(most)]


def _paths(lanes: Sequence[Sequence[Stay]], clock: Axis, last_phase: str) -> dict[str, str]:
    bars = defaultdict(list)
    for number, lane in enumerate(lanes):
        for stay in lane:
            if stay.ended < clock.low or stay.admitted > clock.high:
                continue
            admitted, decoding, ended = (clock.place(at) for at in (stay.admitted, stay.decoding, stay.ended))
            if stay.failed:
                bars["failed"].append(f"M{admitted:g} {number}h{max(ended - admitted, 0.2):.2f}")
                continue
            if decoding > admitted:
                bars["prefill"].append(f"M{admitted:g} {number}H{decoding:g}")
            # Cut short by a hair, so that it stands apart from the next request in its lane.
            bars[last_phase].append(f"M{decoding:g} {number}h{max(ended - decoding - 0.1, (ended - decoding) / 2):.2f}")
    return {phase: "".join(each) for phase, each in bars.items()}
