"""The SigLIP tower, with the two connectors that follow it: that of Idefics3 and SmolVLM, and Gemma 3's."""

from torch import Tensor

from ropeway.worker.loading.loader import Loader, Modules
from ropeway.worker.models.vision.architecture import CHANNELS, TowerConfig
from ropeway.worker.models.vision.parts import (
    LayerNames,
    Patches,
    PlainLayer,
    cell_means,
    float_linear,
    layer_norm,
    pack_floats,
    within_any,
)

_NAMES = LayerNames(
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.out_proj",
    mlp_norm="layer_norm2",
    up="mlp.fc1",
    down="mlp.fc2",
)
_FINAL_NORM = "post_layernorm"


class _Siglip:
    def __init__(self, config: TowerConfig, root: Loader, prefixes: tuple[str, ...]) -> None:
        self._config, self._kernels = config, root.kernels
        body = within_any(root, prefixes, f"{_FINAL_NORM}.weight")
        width, side = config.hidden_size, config.patch_size
        filters = body.tensor("embeddings.patch_embedding.weight", width, CHANNELS, side, side)
        bias = body.tensor("embeddings.patch_embedding.bias", width)
        self._patches = pack_floats(body, filters.permute(0, 2, 3, 1).flatten(1), bias)
        self._positions = float_linear(body, Modules(("embeddings.position_embedding",), (config.positions**2,), width))
        self.layers = [PlainLayer(config, body.within(f"encoder.layers.{i}."), _NAMES) for i in range(config.layers)]
        self._final_norm = layer_norm(config, body, _FINAL_NORM)

    def embed(self, patches: Patches) -> tuple[Tensor, Tensor]:
        places = patches.rows * patches.width + patches.columns
        return self._kernels.linear(patches.values, self._patches), self._kernels.embed(places, self._positions)


class Idefics3(_Siglip):
    """Projects a cell's patches, side by side."""

    def __init__(self, config: TowerConfig, root: Loader) -> None:
        super().__init__(config, root, ("model.vision_model.", "vision_model."))
        name = "connector.modality_projection.proj"
        connector = root if root.has(name) and not root.has(f"model.{name}") else root.within("model.")
        cell = config.merge**2 * config.hidden_size
        self._projection = float_linear(connector, Modules((name,), (config.out_size,), cell))

    def connect(self, x: Tensor, update: Tensor) -> Tensor:
        x = self._kernels.normalize(x, self._final_norm, update)
        return self._kernels.linear(x.reshape(-1, self._projection.inputs), self._projection)


class Gemma3(_Siglip):
    """Normalises the mean of a cell's patches, and projects it."""

    def __init__(self, config: TowerConfig, root: Loader) -> None:
        towers = ("vision_tower.vision_model.", "vision_tower.")
        super().__init__(config, root, (*towers, *(f"model.{prefix}" for prefix in towers)))
        prefixes = "multi_modal_projector.", "model.multi_modal_projector."
        connector = within_any(root, prefixes, "mm_soft_emb_norm.weight")
        self._norm = connector.norm("mm_soft_emb_norm", config.hidden_size, config.norm_eps, offset=1)
        matrix = connector.tensor("mm_input_projection_weight", config.hidden_size, config.out_size)
        self._projection = pack_floats(connector, matrix.T)

    def connect(self, x: Tensor, update: Tensor) -> Tensor:
        kernels = self._kernels
        means = cell_means(self._config, kernels, kernels.normalize(x, self._final_norm, update))
        return kernels.linear(kernels.normalize(means, self._norm), self._projection)
