"""Published models' shapes, on a GPU back end whose tensors hold no data. Each has one layer of each of its kinds."""

from dataclasses import replace
from unittest.mock import patch

import torch

from ropeway.kernels.cuda.backend import CudaKernels
from ropeway.kernels.interface import BLOCK_TOKENS, LoraRows, SampleBatch
from ropeway.kernels.lora import TILE_WORDS
from ropeway.kernels.sampling import SamplingTable, mask_words
from ropeway.kernels.weight import Weight
from ropeway.worker.execution.kv_cache import KVMemory
from ropeway.worker.kernel_check import traced_calls
from ropeway.worker.loading.weights import RandomWeights
from ropeway.worker.models.config import parse_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.limits import Limits

META = torch.device("meta")
FORMATS = ("bf16", "int8", "int4", "int4 in groups of 128", "fp8")
_LIMITS = Limits(256, 4096, blocks=0, block_tokens=BLOCK_TOKENS, max_loras=1)
_KEYS = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"


def _model(family, *sizes, **rest):
    common = {"num_hidden_layers": 2, "max_position_embeddings": 8192, "tie_word_embeddings": False}
    return {"model_type": family} | dict(zip(_KEYS, sizes, strict=True)) | common | rest


def _experts(count, top_k, size):
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": size}


def _delta_net(value_heads):
    return {"full_attention_interval": 2, "linear_num_key_heads": 16, "linear_num_value_heads": value_heads}


MODELS = {
    "Llama-3.1-70B": _model("llama", 8192, 28672, 64, 8, 128, 128256),
    "Mixtral-8x7B": _model("mixtral", 4096, 14336, 32, 8, 128, 32000, num_local_experts=8, num_experts_per_tok=2),
    "Qwen3-30B-A3B": _model("qwen3_moe", 2048, 6144, 32, 4, 128, 151936, **_experts(128, 8, 768)),
    "Qwen3-32B": _model("qwen3", 5120, 25600, 64, 8, 128, 151936),
    "Qwen3.5-27B": _model("qwen3_5_text", 5120, 17408, 24, 4, 256, 248320, **_delta_net(48)),
    "Qwen3.5-35B-A3B": _model("qwen3_5_moe_text", 2048, 512, 16, 2, 256, 248320, **_delta_net(32))
    | _experts(256, 8, 512)
    | {"shared_expert_intermediate_size": 512},
    "gemma-3-1b": _model("gemma3_text", 1152, 6912, 4, 1, 256, 262144, sliding_window=512, sliding_window_pattern=2),
    "gemma-3-27b": _model("gemma3_text", 5376, 21504, 32, 16, 128, 262208, sliding_window=1024, sliding_window_pattern=2),
    "phi-4": _model("phi3", 5120, 17920, 40, 10, 128, 100352),
}


def empty_weight(format, outputs, inputs):
    """Groups of 128 and fp8 are as checkpoints have them, and int4 is as `--quantize` makes it."""

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=META)

    if format == "bf16":
        return Weight(empty(outputs, inputs, dtype=torch.bfloat16))
    group = {"int8": inputs, "int4": 64, "int4 in groups of 32": 32}.get(format, 128)
    scales = empty(outputs, -(-inputs // group))
    if format in ("int8", "fp8"):
        dtype = torch.int8 if format == "int8" else torch.float8_e4m3fn
        return Weight(empty(outputs, inputs, dtype=dtype), scales, group=group)
    input_scales = empty(inputs) if format == "int4" else None
    return Weight(empty(outputs, inputs, dtype=torch.uint8), scales, scales, group, input_scales=input_scales)


class EmptyKernels(CudaKernels):
    """Packs every matrix in one format, with none of the work of quantising it."""

    def __init__(self, gpu, format, **options):
        super().__init__(META, quantize=None if format == "bf16" else format[:4].strip(), **options)
        self.gpu, self._format = gpu, format

    def pack(self, weight, bias=None):
        return super().pack(weight if isinstance(weight, Weight) else empty_weight(self._format, *weight.shape), bias)

    def pack_experts(self, weights, count):
        one = self.pack(next(iter(weights)))
        parts = {name: getattr(one, name) for name in ("weight", "scales", "order", "input_scales")}
        return replace(one, **{name: x.new_empty(count, *x.shape) for name, x in parts.items() if x is not None})


class _EmptyWeights(RandomWeights):
    def read(self, name, *shape, dtypes=()):
        return torch.empty(shape, dtype=torch.bfloat16, device=META)


class RealShape:
    """16-bit weights are built for `--exact`, since they otherwise go to cuBLAS."""

    def __init__(self, gpu, name, format):
        kernels = EmptyKernels(gpu, format, exact=format == "bf16")
        self._model = Decoder(parse_config(MODELS[name]), _EmptyWeights(torch.device("cpu")), kernels)
        self._caches = KVMemory(self._model.config, kernels, blocks=9, state_rows=9).layers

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
        logits = model.logits(model.forward(replace(batch, lora=lora, sample_lora=lora), self._caches)[: len(rows)])
        table, masks = SamplingTable.allocate(256, vocab, META), rows.new_empty(256, mask_words(vocab))
        model.kernels.sample(logits, table, SampleBatch(rows, rows))
        model.kernels.sample(logits, table, SampleBatch(rows, rows, mask_numbers=rows, masks=masks))
        model.kernels.score(logits, table, rows, rows)
