"""Runs the scheduler's plans on a model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from torch import Tensor

from ropeway.kernels.interface import Batch, SampleBatch
from ropeway.kernels.sampling import Sampled, SamplingTable
from ropeway.worker.cache_specs import cache_groups
from ropeway.worker.execution.adapter_pool import AdapterPool
from ropeway.worker.execution.batch import BatchBuilder
from ropeway.worker.execution.branch_blocks import BranchBlocks
from ropeway.worker.execution.buckets import prefill_buckets
from ropeway.worker.execution.cache_memory import CacheMemory
from ropeway.worker.execution.draft_replay import DraftReplay
from ropeway.worker.execution.draft_slots import DraftSlots
from ropeway.worker.execution.head_runner import HeadRunner
from ropeway.worker.execution.masks import MaskBuffer
from ropeway.worker.execution.rotary_rows import rotary_rows_for
from ropeway.worker.execution.sampler import Result, load_sampling_settings, make_greedy
from ropeway.worker.execution.scorer import ScoredRows, Scorer
from ropeway.worker.execution.tower_runner import TowerRunner
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.vision.tower import Tower
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan, ScoredTokens
from ropeway.worker.scheduling.transfers import Transfer


class Mover(Protocol):
    def start(self, transfers: Sequence[Transfer]) -> None:
        """Start transfers after all that the device has been given so far."""


class _Launched(NamedTuple):
    """What the last forward pass left for sampling."""

    plan: Plan
    batch: Batch  # It has no adapters and no images.
    samples: SampleBatch
    scored: ScoredRows | None


class ModelRunner:
    """Runs an iteration as two compiled steps: `forward` leaves hidden states in a buffer, and `sample` reads them.

    The vocabulary's head belongs to `sample`, so that no graph of the forward pass has to keep its own logits. A
    multi-token head runs after both.

    With `decode_buckets`, batches are padded for CUDA graphs. Padding has a slot and a block of its own, one past those
    that the scheduler hands out.
    """

    def __init__(
        self, model: Decoder, limits: Limits, decode_buckets: tuple[int, ...] = (), tower: Tower | None = None
    ) -> None:
        config, kernels = model.config, model.kernels
        self.limits = limits
        self.max_positions = model.max_positions
        self.shares_keys = model.shares_keys
        self.decode_buckets = decode_buckets
        self.prefill_buckets = prefill_buckets(limits) if decode_buckets else ()
        rotary_rows = rotary_rows_for(model, limits, tower.config if tower else None)
        self._batches = BatchBuilder(
            limits,
            config.positions,
            decode_buckets,
            self.prefill_buckets,
            kernels.device,
            rotary_rows,
            model.shares_keys,
        )
        groups = cache_groups(config.cache_specs)
        assert len(groups) == len(limits.groups), "the scheduler must have a manager for each of the model's groups"
        self.memory = CacheMemory(groups, limits, kernels, self._batches.tables)
        self.caches = caches = self.memory.caches
        self._branch_blocks = [BranchBlocks(*paged, limits, pool) for pool, paged in enumerate(self.memory.paged)]
        self.draft_replay = None
        if limits.max_draft_rows and self.memory.replays_drafts:
            self.draft_replay = DraftReplay(model, caches, limits, self._batches.tables[0], graphs=bool(decode_buckets))
        most_tokens = config.vocab_size + limits.added_tokens
        self._table = table = SamplingTable.allocate(limits.spare_slots.stop, most_tokens, kernels.device)
        self._draft_slots = DraftSlots(table, limits.spare_slots) if limits.max_draft_rows else None
        self._masks = MaskBuffer(limits.max_samples, most_tokens, kernels.device)
        self.adapters = AdapterPool(kernels, limits) if limits.max_loras else None
        self.tower = TowerRunner(tower, limits) if tower else None
        self._scorer = Scorer(model, table, self.adapters, limits.added_tokens)
        self.head = HeadRunner(model, caches[-1], limits, table) if model.head else None
        every_row = self.head.hidden_states if self.head else None
        self._launched: _Launched | None = None  # A plan that has only the tower's steps leaves nothing.
        rows = max(limits.max_num_seqs, limits.max_num_batched_tokens)  # Those that sample, then those that score.
        self.hidden_states = hidden_states = kernels.allocate((rows, config.hidden_size), kernels.dtype)

        make_greedy(table, limits.max_num_seqs + 1, config.vocab_size)

        def forward(batch: Batch) -> None:
            model.forward(batch, caches, hidden_states[: len(batch.sample_rows)], every_row)

        def sample(samples: SampleBatch) -> Sampled:
            logits = model.logits(hidden_states[: len(samples.slots)], samples.lora, limits.added_tokens)
            sampled = kernels.sample(logits, table, samples)
            model.shard.take_from_rank_0(table.last_tokens)
            return sampled

        self._eager_steps = forward, sample
        self.forward = kernels.compile(forward)
        self.sample = kernels.compile(sample)
        self._compiled_steps = self.forward, self.sample
        self.stopped_replaying = False
        self.mover: Mover | None = None  # With tiers, it is set once the warm-up is over.

    def launch(self, plan: Plan) -> Result:
        """Start an iteration. On a GPU it is still running when this returns."""
        self.launch_forward(plan)
        return self.launch_sampling({})

    def launch_forward(self, plan: Plan) -> None:
        """Start an iteration's forward pass, which needs no mask. `launch_sampling` must follow before the next."""
        if self.tower and plan.tower_steps:
            self.tower.launch(plan.tower_steps)
            if not plan.tokens:
                self._apply(plan)
                self._launched = None
                return
        plain_batch, samples = self._prepare(plan, self._table.last_tokens)
        batch = self.tower.attach(plain_batch, plan) if self.tower and plan.image_spans else plain_batch
        if self.adapters:
            batch, samples = self.adapters.attach(batch, samples, plan)
        self.forward(batch)
        scored = self.score(plan.scored, first_row=sum(plan.samples)) if plan.scored else None
        self._launched = _Launched(plan, plain_batch, samples, scored)

    def launch_sampling(self, masks: Mapping[int, bytes]) -> Result:
        """Start the rest of the iteration. Each row that has a mask samples among the tokens that it allows."""
        if self._launched is None:
            return Result(Sampled.allocate(0, self.hidden_states.device), rows=0)
        plan, batch, samples, scored = self._launched
        if masks:
            samples = self._masks.attach(samples, masks)
        result = Result(self.sample(samples), sum(plan.samples), scored)
        if self.head:
            self.head.launch_after_sampling(plan, batch, samples)
        return result

    def launch_transfers(self, plan: Plan) -> None:
        """Apply the changes of a plan that has no tokens, and start its transfers."""
        self._apply(plan)

    def launch_guess(self, plan: Plan, first: bool) -> Result:
        """Start a step of the multi-token head, between two iterations. See `HeadRunner.launch_guess`."""
        assert self.head is not None
        batch, samples = self._prepare(plan, self.head.table.last_tokens)
        return self.head.launch_guess(plan, batch, samples, first)

    def score(self, spans: tuple[ScoredTokens, ...], first_row: int) -> ScoredRows:
        """Start scoring the spans, from the hidden states that the last forward pass left."""
        return self._scorer.launch(spans, self.hidden_states[first_row:])

    def stop_replaying(self) -> None:
        """Run the steps eagerly for good. The graphs are kept, since freeing one can free cuBLAS's workspace."""
        self.stopped_replaying = True
        self.forward, self.sample = self._eager_steps
        self._set_other_steps(eager=True)

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        """Run the steps without compiling them, as each is run once before its graph is captured."""
        compiled = self.forward, self.sample
        self.forward, self.sample = self._eager_steps
        self._set_other_steps(eager=True)
        try:
            yield
        finally:
            self.forward, self.sample = compiled
            self._set_other_steps(eager=self.stopped_replaying)

    def _set_other_steps(self, eager: bool) -> None:
        for owner in (self.draft_replay, self.head):
            if owner:
                owner.eager = eager

    def _apply(self, plan: Plan) -> None:
        """Apply a plan's changes to the caches and the slots."""
        if self.draft_replay and plan.accepted:
            self.draft_replay.launch(plan.accepted)
        if plan.accepted:
            for blocks in self._branch_blocks:
                blocks.copy_back(plan.accepted)
        for copy in plan.copies:
            self.memory.copy(copy)
        if self.mover and plan.transfers:
            self.mover.start(plan.transfers)
        if self._draft_slots:
            self._draft_slots.prepare(plan)
        if self.head:
            self.head.prepare(plan)
        if plan.admitted:
            load_sampling_settings(self._table, plan.admitted)

    def _prepare(self, plan: Plan, last_tokens: Tensor) -> tuple[Batch, SampleBatch]:
        """Apply a plan's changes, and lay out its batch."""
        self._apply(plan)
        batch, samples = self._batches.build(plan, last_tokens)
        if plan.branches:
            for blocks in self._branch_blocks:
                blocks.copy_out(plan.branches)
        return batch, samples
