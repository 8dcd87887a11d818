"""The sizes of a model, which are all that the roofline needs."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path

from ropeway.kernels.errors import UnsupportedError
from ropeway.loadtest.simulator.errors import SimulationError
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.models.architecture import DeltaNet, Experts, LayerEmbeddings, LayerShape, ModelConfig
from ropeway.worker.models.config import parse_config
from ropeway.worker.models.families import llama
from ropeway.worker.models.quantization import with_modelopt_config
from ropeway.worker.models.split import rank_config
from ropeway.worker.models.values import Settings
from ropeway.worker.models.vision.architecture import TowerConfig
from ropeway.worker.models.vision.config import parse_tower_config


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    positions: int
    tied_embeddings: bool = False
    gated: bool = True
    attention_gate: bool = False
    window: int | None = None
    windowed_layers: tuple[int, ...] = ()
    experts: Experts | None = None
    delta_net: DeltaNet | None = None
    quantization: Quantization | None = None
    layer_shapes: tuple[LayerShape, ...] = ()
    layer_embeddings: LayerEmbeddings | None = None
    tower: TowerConfig | None = None

    @property
    def layer_weights(self) -> int:
        """The number of weights in the layers' matrices that every token uses."""
        config = self.to_config()
        layers = enumerate(config.each_layer)
        return self.hidden_size * sum(_width(layer, config.shape_of(index)) for index, layer in layers)

    @property
    def expert_weights(self) -> int:
        experts = self.experts
        return len(experts.layers) * experts.count * 3 * self.hidden_size * experts.intermediate_size if experts else 0

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def weights(self) -> int:
        return self.layer_weights + self.expert_weights + self.table_weights

    @property
    def table_weights(self) -> int:
        """The number of weights in the head and the embeddings."""
        own = self.layer_embeddings
        of_layers = self.layers * own.width * own.vocab_size if own else 0
        return self.head_weights * (1 if self.tied_embeddings else 2) + of_layers

    def to_config(self) -> ModelConfig:
        """Return a model of these sizes, for the worker's rules on how one is split. The rest of it is arbitrary."""
        return ModelConfig(
            **{name: getattr(self, name) for name in _DECODER_FIELDS}, norm_eps=0, rope=None, names=llama.NAMES
        )

    def of_rank(self, ranks: int) -> "Shape":
        """Return the part of the model that each of that many ranks holds."""
        config = rank_config(self.to_config(), ranks)
        experts = self.experts
        shapes = (replace(each, intermediate_size=each.intermediate_size // ranks) for each in config.layer_shapes)
        return replace(
            self,
            heads=config.heads,
            kv_heads=config.kv_heads,
            layer_shapes=tuple(shapes),
            delta_net=config.delta_net,
            intermediate_size=self.intermediate_size // ranks,
            experts=experts and replace(experts, intermediate_size=experts.intermediate_size // ranks),
            vocab_size=-(-self.vocab_size // ranks),
        )


_DECODER_FIELDS = [field.name for field in fields(Shape) if field.name != "tower"]


def _width(layer: ModelConfig, shape: LayerShape) -> int:
    """Return a layer's weights for each channel of the residual stream. Keys that double as values are held twice."""
    if net := layer.delta_net:
        width = net.channels + 2 * net.value_heads * (net.value_dim + 1)
    else:
        kv_heads = layer.kv_heads if shape.key_source is None else 0
        width = ((2 + layer.attention_gate) * layer.heads + 2 * kv_heads) * layer.head_dim
    if not layer.experts or layer.experts.shared:
        width += (3 if layer.gated else 2) * layer.intermediate_size
    if layer.experts:
        width += layer.experts.count
    if layer.layer_embeddings:
        width += 3 * layer.layer_embeddings.width
    return width


SHAPES = {
    "135m": Shape(30, 576, 1536, 9, 3, 64, 49_152, 8192, tied_embeddings=True),  # SmolLM2
    "1b": Shape(16, 2048, 8192, 32, 8, 64, 128_256, 131_072, tied_embeddings=True),  # Llama 3.2
    "3b": Shape(28, 3072, 8192, 24, 8, 128, 128_256, 131_072, tied_embeddings=True),  # Llama 3.2
    "8b": Shape(32, 4096, 14_336, 32, 8, 128, 128_256, 131_072),  # Llama 3.1
    "70b": Shape(80, 8192, 28_672, 64, 8, 128, 128_256, 131_072),  # Llama 3.1
}


def shape_of(model: str) -> Shape:
    """Find the shape of `model`, which is the name of a shape, a config.json, or a folder that holds one."""
    if shape := SHAPES.get(model.lower()):
        return shape
    path = Path(model)
    try:
        path = path / "config.json" if path.is_dir() else path
        config = json.loads(path.read_bytes())
    except OSError as error:
        advice = f"give a hub id, a config.json, or one of {', '.join(SHAPES)}"
        raise SimulationError(f"cannot read {path}: {error.strerror}; {advice}") from None
    except (ValueError, RecursionError) as error:
        raise SimulationError(f"{path} is not JSON: {error}") from None
    try:
        given = config if isinstance(config, dict) else {}
        parsed = parse_config(with_modelopt_config(given, path.parent) if path.name == "config.json" else given)
    except UnsupportedError as error:
        raise SimulationError(f"{path}: {str(error).removeprefix('config.json: ')}") from None
    return replace(shape_of_config(parsed), tower=_tower_of(config, parsed))


def _tower_of(given: Settings, text: ModelConfig) -> TowerConfig | None:
    """A tower that a worker would refuse leaves a model that can still be served without it."""
    try:
        return parse_tower_config(given, text)
    except UnsupportedError:
        return None


def shape_of_config(config: ModelConfig) -> Shape:
    return Shape(**{name: getattr(config, name) for name in _DECODER_FIELDS})
