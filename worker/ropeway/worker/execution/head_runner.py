"""Runs a model's multi-token head: after every iteration to keep its cache whole, and again for each guess."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ropeway.kernels.interface import Batch, SampleBatch
from ropeway.kernels.sampling import Sampled, SamplingTable
from ropeway.worker.execution.sampler import Result, load_sampling_settings, make_greedy
from ropeway.worker.execution.transfer import upload, upload_into
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.layers.decoder_layer import Cache
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.sequence import Request, Sampling


class _Steps(NamedTuple):
    forward: Callable[[Batch], Tensor]
    sample: Callable[[SampleBatch], Sampled]


class HeadRunner:
    """Keeps the head's last output for each sampling slot, from which the slot's next guess is drawn.

    The head's entry at a position depends on the token after it, so the last entry of a cached block may have been
    written for another continuation. That can only make a guess worse.
    """

    def __init__(self, model: Decoder, cache: Cache, limits: Limits, table: SamplingTable) -> None:
        head, kernels = model.head, model.kernels
        assert head is not None
        self.eager = False  # Whether the steps run without being compiled.
        self._kernels = kernels
        self._limits = limits
        self._vocab_size = model.config.vocab_size
        self._sampled_tokens = table.last_tokens
        self._requests: dict[int, Request] = {}  # By slot, for as long as their prefill has chunks left.
        width = model.config.hidden_size
        # The model leaves every row's final hidden state here, and the head's outputs then take their place.
        self.hidden_states = hidden_states = kernels.allocate((limits.max_num_batched_tokens, width), kernels.dtype)
        self._outputs = outputs = kernels.allocate((limits.spare_slots.stop, width), kernels.dtype).zero_()
        # Guesses have settings and last tokens of their own. No slot is adjusted, so the wide rows are never touched.
        self.table = guess_table = replace(
            table,
            float_params=torch.zeros_like(table.float_params),
            int_params=torch.zeros_like(table.int_params),
            last_tokens=torch.zeros_like(table.last_tokens),
        )
        make_greedy(guess_table, limits.max_num_seqs + 1, self._vocab_size)

        def forward(batch: Batch) -> Tensor:
            inputs = hidden_states[: len(batch.token_ids)]
            return head.forward(batch, inputs, cache, out=hidden_states[: len(batch.sample_rows)])

        def sample(samples: SampleBatch) -> Sampled:
            sampled = kernels.sample(model.logits(kernels.take(outputs, samples.slots)), guess_table, samples)
            model.shard.take_from_rank_0(guess_table.last_tokens)
            return sampled

        self._eager_steps = _Steps(forward, sample)
        self._compiled_steps = _Steps(kernels.compile(forward), kernels.compile(sample))

    @property
    def _steps(self) -> _Steps:
        return self._eager_steps if self.eager else self._compiled_steps

    def prepare(self, plan: Plan) -> None:
        """Go on from each sequence's last accepted draft, and take note of the requests that are admitted."""
        if plan.accepted:
            pairs = [(each.slot, self._limits.spare_slots[each.rows[-1]]) for each in plan.accepted]
            slots, spare_slots = upload(list(zip(*pairs, strict=True)), torch.int64, self._kernels.device)
            self._outputs[slots] = self._outputs[spare_slots]
        if plan.admitted:
            self._requests.update(plan.admitted)
            load_sampling_settings(self.table, [(slot, self._for_guessing(each)) for slot, each in plan.admitted])

    def launch_after_sampling(self, plan: Plan, batch: Batch, samples: SampleBatch) -> None:
        """Run the head on the batch that has just sampled, whose tokens are replaced by those that follow them."""
        token_ids = batch.token_ids
        if plan.chunks:
            upload_into(token_ids[plan.decode_rows : plan.tokens], self._tokens_after_chunks(plan))
        count = sum(plan.samples)
        token_ids[batch.sample_rows[:count]] = self._sampled_tokens[samples.slots[:count]]
        if self._limits.added_tokens:
            token_ids.clamp_(max=self._vocab_size - 1)  # Only their adapter has embeddings for added tokens.
        self._forward(batch, samples.slots[:count])

    def launch_guess(self, plan: Plan, batch: Batch, samples: SampleBatch, first: bool) -> Result:
        """Draw a guess for each decode. The first needs no forward pass, since the last iteration ended with one."""
        if not first:
            self._kernels.take(self._outputs, samples.slots, out=self.hidden_states[: len(samples.slots)])
            self._forward(batch, samples.slots[: plan.decodes])
        return Result(self._steps.sample(samples), plan.decodes)

    def _forward(self, batch: Batch, slots: Tensor) -> None:
        self._outputs[slots] = self._steps.forward(batch)[: len(slots)]

    def _tokens_after_chunks(self, plan: Plan) -> list[int]:
        """Return the token that follows each row of the chunks, or 0 where it is sampled. A warm-up has no requests."""
        tokens: list[int] = []
        for chunk in plan.chunks:
            following = 0
            if chunk.samples:
                self._requests.pop(chunk.slot, None)
            elif request := self._requests.get(chunk.slot):
                end = chunk.start + len(chunk.token_ids)
                prompt = request.prompt
                following = prompt[end] if end < len(prompt) else request.output[end - len(prompt)]
            tokens += (*chunk.token_ids[1:], following)
        return tokens

    def _for_guessing(self, request: Request) -> Request:
        """Keep the seed and the filters, and ask for each guess's probability.

        The head's text starts at the second token. With the prompt cut to match, a guess gets the noise of its index.
        """
        own = request.sampling
        vocab_size = min(own.vocab_size, self._vocab_size)
        sampling = Sampling(vocab_size, own.seed, own.temperature, own.top_p, own.top_k, own.min_p, top_logprobs=0)
        return Request(request.key, request.prompt[1:], request.max_tokens, sampling)
