"""Masks that follow from a request and a position alone, so that the runner can be checked with no grammar."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ropeway.kernels.sampling import mask_words
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.execution.sampler import Result
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.sequence import Request


def mask_of(allowed: Iterable[int], vocab: int) -> bytes:
    bits = np.zeros(32 * mask_words(vocab), dtype=np.uint8)
    bits[list(allowed)] = 1
    return np.packbits(bits, bitorder="little").tobytes()


class ScriptedMaskRunner:
    """Runs plans that have no drafts, with the mask that `masks` returns for a request and an output index, if any."""

    def __init__(self, inner: ModelRunner, masks: Callable[[Request, int], bytes | None]) -> None:
        self.inner = inner
        self._masks = masks
        self._requests: dict[int, Request] = {}  # By slot.
        self._next_masks: dict[int, bytes] = {}

    def launch(self, plan: Plan) -> Result:
        self.launch_forward(plan)
        return self.launch_sampling({})

    def launch_forward(self, plan: Plan) -> None:
        self.inner.launch_forward(plan)
        self._requests.update(plan.admitted)
        self._next_masks = {}
        for row, span in enumerate(span for span in plan.spans() if span.samples):
            request = self._requests[span.slot]
            mask = self._masks(request, span.start + len(span.token_ids) - len(request.prompt))
            if mask is not None:
                self._next_masks[row] = mask

    def launch_transfers(self, plan: Plan) -> None:
        self.inner.launch_transfers(plan)

    def launch_sampling(self, masks: Mapping[int, bytes]) -> Result:
        return self.inner.launch_sampling({**self._next_masks, **masks})
