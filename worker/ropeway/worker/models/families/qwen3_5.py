"""Qwen3.5: most layers are Gated DeltaNet, and the rest are Qwen3's attention with a gate and a partial rotation."""

from dataclasses import replace

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.models.architecture import DeltaNet, ModelConfig
from ropeway.worker.models.families import llama, qwen3
from ropeway.worker.models.values import Settings, refuse, require, size, table
from ropeway.worker.models.windows import FULL

ARCHITECTURE = "Qwen3_5ForCausalLM"
DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
NAMES = replace(qwen3.NAMES, other_prefixes=("model.language_model.", "language_model.model."), multi_token_head="mtp.")
_LINEAR = "linear_attention"
_MAX_KEY_DIM = 256
_MAX_TAPS = 16


def read(settings: Settings) -> ModelConfig:
    require(settings, attn_output_gate=[True], mlp_bias=[False])
    # Its rope has three positions for each token, which for text are all the same.
    ropes = {
        key: {name: value for name, value in table(settings, key).items() if name != "mrope_section"}
        for key in ("rope_parameters", "rope_scaling")
    }
    config = llama.read({**settings, **ropes}, partial_rotary=True)
    return replace(
        config, names=NAMES, norm_offset=1.0, attention_gate=True, delta_net=_delta_net(settings, config.layers)
    )


def _delta_net(settings: Settings, layers: int) -> DeltaNet:
    period = size(settings, "full_attention_interval", 4)
    kinds = settings.get("layer_types", [_LINEAR if (index + 1) % period else FULL for index in range(layers)])
    valid = isinstance(kinds, list) and len(kinds) == layers and all(kind in (_LINEAR, FULL) for kind in kinds)
    if not valid or _LINEAR not in kinds or FULL not in kinds:
        refuse("layer_types", kinds, f"{_LINEAR} or {FULL} for each of {layers} layers, with some of both")
    key_heads, value_heads = size(settings, "linear_num_key_heads", 16), size(settings, "linear_num_value_heads", 32)
    if value_heads % key_heads:
        raise UnsupportedError(
            f"config.json: linear_num_key_heads is {key_heads}, which does not divide {value_heads} value heads"
        )
    return DeltaNet(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=size(settings, "linear_key_head_dim", 128, maximum=_MAX_KEY_DIM),
        value_dim=size(settings, "linear_value_head_dim", 128),
        taps=size(settings, "linear_conv_kernel_dim", 4, minimum=2, maximum=_MAX_TAPS),
        layers=tuple(index for index, kind in enumerate(kinds) if kind == _LINEAR),
    )
