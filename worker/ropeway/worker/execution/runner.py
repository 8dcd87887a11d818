"""Runs plans on a model."""

from ropeway.kernels.interface import Batch
from ropeway.kernels.sampling import Sampled, SamplingTable
from ropeway.worker.execution import kv_cache
from ropeway.worker.execution.batch import BatchBuilder
from ropeway.worker.execution.sampler import Result, take_seats
from ropeway.worker.models.llama import Llama
from ropeway.worker.scheduling.plan import Chunk, Plan
from ropeway.worker.scheduling.scheduler import Limits
from ropeway.worker.scheduling.sequence import Request, Sampling


class Runner:
    def __init__(self, model: Llama, limits: Limits) -> None:
        config, kernels = model.config, model.kernels
        self._config = config
        self.caches = caches = kv_cache.allocate(config, kernels, limits.blocks)
        self._table = table = SamplingTable.allocate(limits.max_num_seqs, config.vocab_size, kernels.device)
        self._batches = BatchBuilder(
            limits.max_num_seqs, limits.max_num_batched_tokens, config.positions, kernels.device
        )

        def step(batch: Batch) -> Sampled:
            return kernels.sample(model.logits(batch, caches), table, batch)

        self._step = kernels.compile(step)

    def launch(self, plan: Plan) -> Result:
        """Start an iteration. A GPU is still at it when this returns."""
        if plan.seated:
            take_seats(self._table, plan.seated)
        return Result(self._step(self._batches.build(plan, self._table.last_tokens)), len(plan.sampling))

    def rehearse(self, decodes: int, chunks: list[int]) -> None:
        """Run a batch of the given shape, to compile its kernels or measure its memory. It scribbles on block 0."""
        request = Request(key=(b"", 0), prompt=(0,), max_tokens=1, sampling=Sampling(self._config.vocab_size))
        plan = Plan(
            seated=tuple((seat, request) for seat in range(decodes + len(chunks))),
            decode_seats=tuple(range(decodes)),
            decode_positions=(0,) * decodes,
            chunks=tuple(Chunk(seat, 0, (0,) * tokens, samples=True) for seat, tokens in enumerate(chunks, decodes)),
        )
        self.launch(plan).tokens()
