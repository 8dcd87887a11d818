"""Cases for the sampler and the scorer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.check.batches import ints
from ropeway.kernels.check.case import Bench, Case, Function, Strides, difference, worst
from ropeway.kernels.interface import SampleBatch
from ropeway.kernels.sampling import NO_MASK, FloatParam, IntParam, Sampled, SamplingTable, mask_words

_ALTERNATIVES = 5
_NEUTRAL = {FloatParam.TOP_P: 1.0, FloatParam.REPETITION_PENALTY: 1.0}
_PENALTIES = {FloatParam.REPETITION_PENALTY: 1.3, FloatParam.PRESENCE_PENALTY: 0.5, FloatParam.FREQUENCY_PENALTY: 0.5}
# A row for each path through the sampler. Only the first two have log-probabilities, for which the reference sorts.
_ROWS: tuple[tuple[dict[FloatParam, float], dict[IntParam, int]], ...] = (
    ({}, {IntParam.TOP_LOGPROBS: _ALTERNATIVES}),
    ({FloatParam.TEMPERATURE: 0.8} | _PENALTIES, {IntParam.TOP_LOGPROBS: _ALTERNATIVES, IntParam.ADJUSTED: 1}),
    ({FloatParam.TEMPERATURE: 2.0, FloatParam.TOP_P: 0.7}, {}),
    ({FloatParam.TEMPERATURE: 3.0, FloatParam.TOP_P: 0.9, FloatParam.MIN_P: 0.05}, {IntParam.TOP_K: 50}),
)
_SCORED_ROWS = 2


class _Inputs:
    """They are drawn on the host, so that they have no near tie on one device that they lack on another."""

    def __init__(self, bench: Bench, strides: Strides, table_width: int) -> None:
        self._bench, self._strides, vocab = bench, strides, strides.width
        draw, device = torch.Generator().manual_seed(0), bench.device
        logits = 4 * torch.randn(len(_ROWS), vocab, generator=draw)
        token_stats = torch.randint(12, (len(_ROWS), vocab), generator=draw, dtype=torch.int32)
        masks = torch.randint(2**32, (2, mask_words(vocab)), generator=draw)
        # Every mask rules out the greedy row's best token, which is the last. Nothing rules out the first.
        logits[0, -1], token_stats[:, 0] = logits[0].max() + 1, 0
        masks[:, -1] &= ~(1 << (vocab - 1) % 32)
        masks[:, 0] |= 1
        self._logits = logits.to(device)
        self.masks = _widened(masks.int(), mask_words(table_width)).to(device)
        defaults = {IntParam.VOCAB_SIZE: vocab, IntParam.TOP_LOGPROBS: -1, IntParam.MIN_TOKENS: 1000}
        float_params = [[(_NEUTRAL | own).get(column, 0.0) for column in FloatParam] for own, _ in _ROWS]
        int_params = [[(defaults | own).get(column, 0) for column in IntParam] for _, own in _ROWS]
        self._table = SamplingTable(
            float_params=torch.tensor(float_params, device=device),
            int_params=torch.tensor(int_params, device=device),
            token_stats=_widened(token_stats, table_width).to(device),
            bias=_widened(torch.randn(len(_ROWS), vocab, generator=draw), table_width).to(device),
            last_tokens=ints([0] * len(_ROWS), device),
        )
        self.slots = ints(range(len(_ROWS)), device)

    def logits(self) -> Tensor:
        return self._strides.copy_of(self._logits)

    def table(self) -> SamplingTable:
        table = self._table
        return replace(table, token_stats=table.token_stats.clone(), last_tokens=table.last_tokens.clone())

    def logprob_results(self, sampled: Sampled) -> list[Tensor]:
        top = slice(_SCORED_ROWS), slice(min(_ALTERNATIVES, self._strides.width))
        return [torch.cat([sampled.logprobs[:_SCORED_ROWS, None], sampled.top_logprobs[top]], 1), sampled.top_ids[top]]

    def error(self, outs: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
        """A log-probability has the rounding of a float32 sum over the vocabulary. All else is whole numbers."""
        tolerance = self._strides.width**0.5 * torch.finfo(torch.float32).eps
        return worst(self._bench.error(outs[0], expected[0], tolerance), *map(difference, outs[1:], expected[1:]))


def _widened(x: Tensor, width: int) -> Tensor:
    """The table also has room for the tokens that adapters add, which most batches' logits lack."""
    return functional.pad(x, (0, width - x.shape[1]))


def sample(bench: Bench, strides: Strides, table_width: int) -> Iterator[Case]:
    inputs = _Inputs(bench, strides, table_width)

    def case(size: str, batch: SampleBatch) -> Case:
        def run(function: Function) -> list[Tensor]:
            table = inputs.table()
            sampled = function(inputs.logits(), table, batch)
            return [*inputs.logprob_results(sampled), sampled.tokens, table.last_tokens, table.token_stats]

        return Case(size, run, lambda outs: inputs.error(outs, run(bench.reference.sample)))

    plain = SampleBatch(inputs.slots, ints([11, 22, 33, 44], bench.device))
    yield case("rows with no mask", plain)
    numbers = ints([1, 0, NO_MASK, 1], bench.device)
    yield case("rows with masks", replace(plain, mask_numbers=numbers, masks=inputs.masks))


def score(bench: Bench, strides: Strides, table_width: int) -> Iterator[Case]:
    inputs = _Inputs(bench, strides, table_width)
    slots, tokens = ints([0] * _SCORED_ROWS, bench.device), ints([0, strides.width - 1], bench.device)

    def run(function: Function) -> list[Tensor]:
        return inputs.logprob_results(function(inputs.logits()[:_SCORED_ROWS], inputs.table(), slots, tokens))

    yield Case(f"{_SCORED_ROWS} rows", run, lambda outs: inputs.error(outs, run(bench.reference.score)))
