"""Launches a published model's kernels, as its kernel check would and as serving would, on tensors with no data."""

from dataclasses import replace
from unittest.mock import patch

import torch
from empty_kernels import META, EmptyKernels
from real_models import MODELS

from ropeway.kernels.interface import BLOCK_TOKENS, LoraRows, SampleBatch
from ropeway.kernels.lora import TILE_WORDS
from ropeway.kernels.sampling import SamplingTable, mask_words
from ropeway.worker.execution.cache_memory import plain_caches
from ropeway.worker.loading.weights import RandomWeights
from ropeway.worker.models.config import parse_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.startup.kernel_check import traced_calls

_LIMITS = Limits(256, 4096, blocks=0, block_tokens=BLOCK_TOKENS, max_loras=1, added_tokens=1024, max_draft_rows=256)


class _EmptyWeights(RandomWeights):
    def read(self, name, *shape, dtypes=()):
        if shape == (1,):  # Such a factor is read on the host.
            return torch.ones(1)
        return torch.empty(shape, dtype=torch.bfloat16, device=META)


class RealShape:
    """16-bit weights are built for `--exact`, since they otherwise go to cuBLAS."""

    def __init__(self, gpu, name, format):
        kernels = EmptyKernels(gpu, format, exact=format == "bf16")
        self._model = Decoder(parse_config(MODELS[name]), _EmptyWeights(torch.device("cpu")), kernels)
        self._caches = plain_caches(self._model.config, kernels, blocks=9, state_rows=9)

    def check(self):
        """Launch what the kernel check does."""
        on_host = torch.Generator()
        with patch("torch.Generator", lambda *device: on_host):  # The meta device has none.
            for call in traced_calls(self._model, _LIMITS):
                for case in call.cases():
                    case.run(getattr(self._model.kernels, call.method))

    def serve(self, batch):
        model, rows, vocab = self._model, batch.sample_rows, self._model.config.vocab_size
        lora = LoraRows(batch.slots.new_empty(64, dtype=torch.bfloat16), batch.slots.new_empty(9, TILE_WORDS))
        hidden_states = model.forward(replace(batch, lora=lora, sample_lora=lora), self._caches)[: len(rows)]
        vocab += _LIMITS.added_tokens
        table, masks = SamplingTable.allocate(256, vocab, META), rows.new_empty(256, mask_words(vocab))
        for heads in (None, lora):
            logits = model.logits(hidden_states, heads, _LIMITS.added_tokens)
            model.kernels.sample(logits, table, SampleBatch(rows, rows))
            model.kernels.sample(logits, table, SampleBatch(rows, rows, mask_numbers=rows, masks=masks))
            model.kernels.score(logits, table, rows, rows)
