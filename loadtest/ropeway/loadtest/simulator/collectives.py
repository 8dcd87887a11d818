"""Estimates the time that a worker's ranks spend exchanging their results in an iteration."""

from ropeway.loadtest.simulator.devices import Device
from ropeway.loadtest.simulator.shapes import Shape
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.split import can_split_inputs, mixer_width
from ropeway.worker.scheduling.plan import Plan

_START_SECONDS = 7e-6  # It is assumed, for each collective.
_VALUE_BYTES = 2


class Collectives:
    """Prices each collective as a ring, during which the ranks compute nothing.

    An all-gather goes round the ring once, in `ranks - 1` steps that each carry one rank's part of the result. An
    all-reduce goes round twice.
    """

    def __init__(self, shape: Shape, device: Device, ranks: int, exact: bool) -> None:
        """`shape` is that of the whole model."""
        # These hold the values that each collective has for a token. The embedding always needs an all-reduce.
        reduced = [shape.hidden_size]
        gathered = []
        config = shape.to_config()
        if exact or not can_split_inputs(config, ranks):
            for layer in config.each_layer:
                gathered += [mixer_width(layer), _mlp_width(layer)]
            gathered += 2 * shape.layers * [shape.hidden_size]
        else:
            reduced += 2 * shape.layers * [shape.hidden_size]
        start_seconds = _START_SECONDS if ranks > 1 else 0
        round_seconds = (ranks - 1) * device.peer_seconds
        value_seconds = (ranks - 1) / ranks * _VALUE_BYTES / device.peer_bytes_per_second
        gather_latency = start_seconds + round_seconds
        reduce_latency = start_seconds + 2 * round_seconds
        # The one more is the broadcast that begins an iteration, which is too small for its bytes to count.
        self._fixed_seconds = len(reduced) * reduce_latency + (len(gathered) + 1) * gather_latency
        self._token_seconds = (2 * sum(reduced) + sum(gathered)) * value_seconds
        self._logits_latency = gather_latency
        self._sample_seconds = 2 * shape.vocab_size * value_seconds  # Logits have 32 bits.

    def seconds(self, plan: Plan) -> float:
        seconds = self._fixed_seconds + plan.tokens * self._token_seconds
        if plan.sampling:
            seconds += self._logits_latency + len(plan.sampling) * self._sample_seconds
        return seconds


def _mlp_width(layer: ModelConfig) -> int:
    experts = layer.experts
    if not experts:
        return layer.intermediate_size
    return experts.top_k * experts.intermediate_size + (layer.intermediate_size if experts.shared else 0)
