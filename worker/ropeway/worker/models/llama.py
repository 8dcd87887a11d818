"""The Llama family's forward pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ropeway.kernels.interface import Batch, Kernels, KVCache, Linear, Norm
from ropeway.worker.models.config import ModelConfig
from ropeway.worker.models.weights import Weights

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True)
class _Layer:
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels) -> None:
        kernels.check_attention(config.heads, config.kv_heads, config.head_dim)
        self.config, self.kernels = config, kernels
        hidden, inner = config.hidden_size, config.intermediate_size
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def norm(name: str) -> Norm:
            return Norm(
                weights.read(f"{name}.weight", hidden).to(kernels.device, torch.float32, copy=True), config.norm_eps
            )

        def linear(prefix: str, parts: dict[str, int], inputs: int, bias: bool = False) -> Linear:
            """The named matrices, stacked so that one product serves them all."""
            matrices = [weights.read(f"{prefix}{name}.weight", outputs, inputs) for name, outputs in parts.items()]
            biases = [weights.read(f"{prefix}{name}.bias", outputs) for name, outputs in parts.items() if bias]
            stacked = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
            return kernels.pack(stacked, torch.cat(biases) if bias else None)

        def layer(at: str) -> _Layer:
            attention, mlp = f"{at}.self_attn.", f"{at}.mlp."
            return _Layer(
                attention_norm=norm(f"{at}.input_layernorm"),
                qkv=linear(attention, {"q_proj": q, "k_proj": kv, "v_proj": kv}, hidden, config.attention_bias),
                attention_out=linear(attention, {"o_proj": hidden}, q, config.attention_bias),
                mlp_norm=norm(f"{at}.post_attention_layernorm"),
                gate_up=linear(mlp, {"gate_proj": inner, "up_proj": inner}, hidden, config.mlp_bias),
                down=linear(mlp, {"down_proj": hidden}, inner, config.mlp_bias),
            )

        def vocabulary(name: str) -> Linear:
            return linear("", {name: config.vocab_size}, hidden)

        self._layers = [layer(f"model.layers.{index}") for index in range(config.layers)]
        self._final_norm = norm("model.norm")
        stored = [name for name in (_HEAD, _EMBEDDING) if f"{name}.weight" in weights] or [_EMBEDDING]
        copies = (weights.read(f"{name}.weight", config.vocab_size, hidden) for name in stored)
        # A fine-tune may have trained its head and kept the flag. Then the stored head counts, as in transformers.
        if config.tied_embeddings and (len(stored) == 1 or torch.equal(*copies)):
            self._head = self._embedding = vocabulary(stored[0])
        else:
            self._head, self._embedding = vocabulary(_HEAD), vocabulary(_EMBEDDING)
        self._rotary = config.rope.table(config.positions, config.head_dim).to(kernels.device)

    def logits(self, batch: Batch, caches: list[KVCache]) -> Tensor:
        """[samples, vocab], for `batch.sample_rows`."""
        k = self.kernels
        x, update = k.embed(batch.token_ids, self._embedding), None
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = k.linear(k.rms_norm(x, layer.attention_norm, update), layer.qkv)
            attended = k.attention(k.rope_and_store(qkv, self._rotary, cache, batch), cache, batch)
            if layer is self._layers[-1] and batch.longest_chunk:
                # The last keys and values are stored: only the rows that sample have anything left to give.
                x, attended = k.take(x, batch.sample_rows), k.take(attended, batch.sample_rows)
            normed = k.rms_norm(x, layer.mlp_norm, k.linear(attended, layer.attention_out))
            update = k.linear(k.silu_mul(k.linear(normed, layer.gate_up)), layer.down)
        return k.linear(k.rms_norm(x, self._final_norm, update), self._head)
