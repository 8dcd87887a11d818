"""Those of Granite 4's models in which every layer is attention. The shared MLP may have experts beside it."""

from dataclasses import replace

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import granite, granitemoe
from ropeway.worker.models.values import Settings, refuse, require, size

ARCHITECTURE = "GraniteMoeHybridForCausalLM"
DEFAULTS = granitemoe.DEFAULTS | {"shared_intermediate_size": 1024}
# transformers has renamed both kinds of layer. The second names are the older ones.
_ATTENTION = ("full_attention", "attention")
_MAMBA = ("linear_attention", "mamba")


def read(settings: Settings) -> ModelConfig:
    shared_size = size(settings, "shared_intermediate_size")
    if size(settings, "num_local_experts", 0, minimum=0):
        config = granitemoe.read(settings, shared_size)
    else:
        config = granite.read({**settings, "intermediate_size": shared_size})
    _require_only_attention(settings, config.layers)
    require(settings, position_embedding_type=["rope", "nope"])
    rope = config.rope if settings.get("position_embedding_type") == "rope" else None
    return replace(config, names=granitemoe.NAMES, rope=rope, mlp_bias=False)


def _require_only_attention(settings: Settings, layers: int) -> None:
    key = "layers_block_type" if "layers_block_type" in settings else "layer_types"
    kinds = settings.get(key, [_MAMBA[0]] * layers)
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in _ATTENTION + _MAMBA for kind in kinds):
        refuse(key, kinds, f"{_ATTENTION[0]} for each of {layers} layers")
    if mamba_layers := sum(kind in _MAMBA for kind in kinds):
        raise UnsupportedError(
            f"config.json: by {key}, {mamba_layers} of {layers} layers are Mamba layers, which are not supported"
        )
