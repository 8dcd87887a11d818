"""A worker's part of the fingerprint: a hash of everything that decides which token ids follow which.

No stream moves between workers whose fingerprints differ, so a needless change slows an upgrade. The keys
below are therefore a stored format, and do not follow the names in the code. A key whose value is None is left out,
so a key for a new feature changes nothing for the models that lack the feature.
"""

import json
from importlib import metadata
from typing import Any

import torch
import xxhash

from ropeway.kernels import ARITHMETIC_VERSIONS
from ropeway.kernels.interface import Kernels
from ropeway.worker.models.architecture import LayerShape, ModelConfig
from ropeway.worker.models.encoder_architecture import EncoderConfig
from ropeway.worker.models.pooling import PoolingModel
from ropeway.worker.models.rope import Rope
from ropeway.worker.models.vision.architecture import TowerConfig


def worker_fingerprint(
    config: ModelConfig, weights_digest: str, kernels: Kernels, tower: TowerConfig | None = None
) -> str:
    entries = {"weights": weights_digest} | _decoder(config) | _arithmetic(kernels)
    entries["vision tower"] = tower and _tower(tower)
    # The version decides which tokens a schema allows. The self-test runs on machines that lack the package.
    entries["llguidance version"] = next((each.version for each in metadata.distributions(name="llguidance")), None)
    return _hash(entries)


def pooling_fingerprint(model: PoolingModel) -> str:
    """Hash everything that decides the result for some token ids. The router adds what decides those."""
    body = model.config.body
    entries: dict[str, Any] = {"weights": model.weights_digests, "classifier padding": model.config.padding_id}
    entries |= _encoder(body) if isinstance(body, EncoderConfig) else _decoder(body)
    return _hash(entries | model.pipeline.head.settings() | _arithmetic(model.kernels))


def _hash(entries: dict[str, Any]) -> str:
    present = {key: value for key, value in entries.items() if value is not None}
    return xxhash.xxh3_128_hexdigest(json.dumps(present, sort_keys=True).encode())


def _decoder(config: ModelConfig) -> dict[str, Any]:
    return _architecture(config) | _parts(config) | _ropes(config.rope, config.other_rope)


def _encoder(config: EncoderConfig) -> dict[str, Any]:
    """The tensors' names and shapes say the rest."""
    stored = config.quantization
    return _ropes(config.rope, config.local_rope) | {
        "query head count": config.heads,
        "norm epsilon": config.norm_eps,
        "activation": config.activation,
        "token types": config.token_types,
        "padding position": config.padding_id,
        "local attention": [[layer, config.reach] for layer in config.local_layers] or None,
        "classifier": [config.classifier.pooling, config.classifier.activation],
        "checkpoint quantization": stored and [stored.method, stored.groups, stored.fp8_block],
    }


def _tower(config: TowerConfig) -> dict[str, Any]:
    """The tensors' names and shapes say the rest. The largest crop changes no answer."""
    return {
        "head count": config.heads,
        "norm epsilon": config.norm_eps,
        "activation": config.activation,
        "merged patches": config.merge,
        "pixel scales": config.pixel_scales,
        "pixel offsets": config.pixel_offsets,
        "rope base": config.rope and config.rope.theta,
        "bidirectional layers": config.bidirectional,
        "position axes": config.position_axes,
    }


def _architecture(config: ModelConfig) -> dict[str, Any]:
    """The tensors' names are not here, because the weights' digest has the name of every tensor that was read."""
    return {
        "vocabulary size": config.vocab_size,
        "hidden size": config.hidden_size,
        "intermediate size": config.intermediate_size,
        "layer count": config.layers,
        "query head count": config.heads,
        "key-value head count": config.kv_heads,
        "head size": config.head_dim,
        "context length": config.positions,
        "norm type": "layer" if config.layer_norm else "rms",
        "norm epsilon": config.norm_eps,
        "mlp type": "gelu" if not config.gated else "swiglu" if config.gate_activation == "silu" else "geglu",
        "tied embeddings": config.tied_embeddings,
        "qkv bias": config.qkv_bias,
        "attention output bias": config.attention_out_bias,
        "mlp bias": config.mlp_bias,
        "transposed matrices": config.names.transposed,
        "sliding windows": [[layer, config.window] for layer in config.windowed_layers] or None,
        "embedding multiplier": None if config.embedding_multiplier == 1 else config.embedding_multiplier,
        "residual multiplier": None if config.residual_multiplier == 1 else config.residual_multiplier,
        "attention multiplier": config.attention_multiplier,
        "logits divisor": None if config.logits_divisor == 1 else config.logits_divisor,
        "norm offset": config.norm_offset or None,
        "layers with the other rope": config.other_rope_layers or None,
        "attention gate": config.attention_gate or None,
        "query growth": config.query_growth or None,
        "query growth step": config.rope.original_positions if config.rope and config.query_growth else None,
        "swiglu clamp": config.swiglu_clamp,
        "logits cap": config.logits_cap,
        "norms span heads": config.norms_span_heads or None,
        "value norm": config.value_norm or None,
        "layer shapes": [_layer_shape(shape) for shape in config.layer_shapes] or None,
        "no vocabulary head": not config.has_head or None,
    }


def _layer_shape(shape: LayerShape) -> list[object]:
    return [shape.kv_heads, shape.head_dim, shape.keys_are_values, shape.key_source, shape.always_causal]


def _parts(config: ModelConfig) -> dict[str, Any]:
    """The tensors' names and shapes say the rest about these."""
    experts, delta_net, stored = config.experts, config.delta_net, config.quantization
    embeddings = config.layer_embeddings
    return {
        "experts for each token": experts and experts.top_k,
        "expert weights renormalized": experts and experts.renormalize,
        "expert weight scale": experts.scale if experts and experts.scale != 1 else None,
        "expert groups": [experts.groups, experts.top_groups] if experts and experts.groups > 1 else None,
        "layer embedding padding": embeddings and [embeddings.padding_id, embeddings.placeholder_ids],
        "delta net key size": delta_net and delta_net.key_dim,
        "checkpoint quantization": stored and [stored.method, stored.groups, stored.fp8_block],
    }


def _ropes(rope: Rope | None, other: Rope | None) -> dict[str, Any]:
    entries = _rope(rope) if rope else {}
    return entries | ({f"other {key}": value for key, value in _rope(other).items()} if other else {})


def _rope(rope: Rope) -> dict[str, Any]:
    return {
        "rope type": rope.kind,
        "rope base": rope.theta,
        "rope scale": rope.factor,
        "rope original context": None if rope.kind in ("default", "linear") else rope.original_positions,
        "rope ramp": [rope.low_turns, rope.high_turns],
        "rope ramp rounded": rope.truncate,
        "rope attention scale": rope.amplitude,
        "rope share": None if rope.share == 1 else rope.share,
        "rope pair factors": rope.pair_factors or None,
        "rope short factors": rope.short_factors if rope.has_two_tables else None,
    }


def _arithmetic(kernels: Kernels) -> dict[str, Any]:
    entries = {
        "back end": kernels.name,
        "back end version": ARITHMETIC_VERSIONS[kernels.name],
        "batch invariant": kernels.exact,
        "weight quantization": kernels.quantize,
        "kv cache format": str(kernels.kv_dtype).removeprefix("torch."),
    }
    # Without --exact a GPU does not promise equal tokens, so one fleet may mix chips, compilers and fallbacks.
    if kernels.device.type == "cuda" and kernels.exact:
        import triton

        from ropeway.kernels.cuda.assembler import use_best_assembler

        capability = torch.cuda.get_device_capability()
        entries["compute capability"] = capability
        entries["triton version"] = triton.__version__
        entries["ptxas version"] = str(use_best_assembler(capability))
    return entries
