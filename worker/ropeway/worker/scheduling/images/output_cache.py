"""Tracks the vision tower's outputs, finished or not, in the runner's pool of embeddings."""

from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass

from ropeway.worker.scheduling.limits import TOWER_LANES, ImageLimits


@dataclass(slots=True)
class Output:
    """The embeddings of one crop."""

    blocks: tuple[int, ...]
    lane: int  # Where the tower keeps its work on the crop, while any steps are left.
    steps_left: int
    used: bool = False  # Whether any prompt has been computed to the crop's end with it.


class OutputCache:
    """Drops the least recently used output first, and never one that its caller still wants.

    Blocks can be reused at once, since the device runs plans in order. An unfinished output that nobody wants keeps its
    lane until another needs it, so a request that was preempted may take it up again.
    """

    def __init__(self, limits: ImageLimits, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._steps = limits.tower.steps
        self._size = limits.blocks(block_tokens)
        self._free = list(reversed(range(self._size)))
        self._outputs: OrderedDict[bytes, Output] = OrderedDict()  # By crop key, least recently used first.
        self._lanes = [b""] * TOWER_LANES  # The key of the last crop that each has had.

    @property
    def usage(self) -> float:
        return 1 - len(self._free) / self._size

    def __contains__(self, key: bytes) -> bool:
        return key in self._outputs

    def use(self, key: bytes) -> Output:
        self._outputs.move_to_end(key)
        return self._outputs[key]

    def add(self, key: bytes, tokens: int, wanted: Container[bytes]) -> Output | None:
        """Give a crop a lane and blocks. Return None if the wanted outputs leave no room for it."""
        needed = -(-tokens // self._block_tokens)
        unwanted = [each for each in self._outputs if each not in wanted]
        lanes = [lane for lane in range(TOWER_LANES) if not (self._is_busy(lane) and self._lanes[lane] in wanted)]
        if not lanes or len(self._free) + sum(len(self._outputs[each].blocks) for each in unwanted) < needed:
            return None

        for each in unwanted:
            if len(self._free) < needed:
                self._drop(each)
        lane = min(lanes, key=self._is_busy)
        if self._is_busy(lane):
            self._drop(self._lanes[lane])
        self._lanes[lane] = key
        self._outputs[key] = Output(tuple(self._free.pop() for _ in range(needed)), lane, self._steps)
        return self._outputs[key]

    def _is_busy(self, lane: int) -> bool:
        output = self._outputs.get(self._lanes[lane])
        return output is not None and output.lane == lane and output.steps_left > 0

    def _drop(self, key: bytes) -> None:
        self._free += self._outputs.pop(key).blocks
