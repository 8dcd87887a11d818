"""Runs batches before any request arrives, to compile kernels and measure memory. They use only the padding block."""

import numpy as np
from numpy.typing import NDArray

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.execution.pooling.chunked_runner import ChunkedRunner
from ropeway.worker.execution.pooling.packed_runner import PackedRunner
from ropeway.worker.execution.warm_up import CAUSES_OF_NAN, powers_of_two
from ropeway.worker.scheduling.plan import Span
from ropeway.worker.scheduling.pooling.inputs import PoolingPlan, inputs_of
from ropeway.worker.scheduling.sequence import Key, Pooling, Request, Sampling

PoolingRunner = PackedRunner | ChunkedRunner


def warm_up(runner: PoolingRunner, tokens: int, inputs: int, longest: int) -> NDArray[np.float32]:
    """Run one batch of so many inputs, with up to so many tokens in all, and return its vectors."""
    lengths = tuple(min((tokens + number) // inputs, longest) for number in range(inputs))
    request = Request(Key(b"", 0), (0,) * sum(lengths), 0, Sampling(1), pooling=Pooling(lengths))
    spans = [(each, Span(each.index, 0, each.token_ids)) for each in inputs_of(request)]
    return runner.launch(PoolingPlan.of_inputs(spans)).vectors()


def warm_up_every_size(runner: PoolingRunner, longest: int) -> None:
    """A GPU's kernels are chosen by the next power of two of a batch's tokens, and of its inputs."""
    most_inputs = runner.limits.max_num_seqs
    for tokens in reversed(powers_of_two(runner.most_tokens)):
        warm_up(runner, tokens, min(-(-tokens // longest), most_inputs), longest)
    for inputs in reversed(powers_of_two(most_inputs)):
        warm_up(runner, inputs, inputs, longest)


def check_vectors(runner: PoolingRunner) -> None:
    """Refuse a model that can answer nothing."""
    if not np.isfinite(warm_up(runner, tokens=1, inputs=1, longest=1)).all():
        raise UnsupportedError(f"the warm-up failed: the model's results hold NaN or infinity. {CAUSES_OF_NAN}")
