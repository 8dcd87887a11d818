"""The layers that turn an input's pooled states into its vector or its scores. They are small, and never quantized."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ropeway.kernels.interface import Activation, Kernels, Linear, Norm
from ropeway.kernels.weight import Weight
from ropeway.protos.pipeline_modules import Dense, LayerNorm
from ropeway.worker.loading.loader import Loader, as_floats
from ropeway.worker.loading.part import Part
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.encoder import layer_norm
from ropeway.worker.models.encoder_architecture import EncoderConfig

# A layer finds its kernels when it is called, since the kernel check may have replaced one.
HeadLayer = Callable[[Tensor], Tensor]

_TORCH_NORM_EPS = 1e-5
_ACTIVATIONS: dict[str, Activation | None] = {  # By the names of torch's classes.
    "identity": None,
    "tanh": "tanh",
    "relu": "relu",
    "gelu": "gelu_erf",
    "silu": "silu",
    "sigmoid": "sigmoid",
}


@dataclass(frozen=True)
class _DenseLayer:
    kernels: Kernels
    linear: Linear
    activation: Activation | None = None
    adds_input: bool = False
    input_linear: Linear | None = None  # It brings the input to the output's width.

    def __call__(self, x: Tensor) -> Tensor:
        kernels = self.kernels
        out = kernels.linear(x, self.linear)
        if self.activation:
            out = kernels.activate(out, self.activation)
        if not self.adds_input:
            return out
        return kernels.add(out, kernels.linear(x, self.input_linear) if self.input_linear else x)


def module_layer(step: Dense | LayerNorm, loader: Loader) -> HeadLayer:
    """Load one of sentence-transformers' modules, with the `loader` of its own folder."""
    if isinstance(step, LayerNorm):
        return _normalizer(loader.kernels, loader.norm("norm", step.width, _TORCH_NORM_EPS, bias=True))
    linear = _linear(loader, "linear", step.outputs, step.inputs, step.bias)
    projects = step.residual and step.inputs != step.outputs
    input_linear = _linear(loader, "residual", step.outputs, step.inputs, bias=False) if projects else None
    return _DenseLayer(loader.kernels, linear, _ACTIVATIONS[step.activation], step.residual, input_linear)


def encoder_classifier(config: EncoderConfig, root: Loader, labels: int) -> list[HeadLayer]:
    head, width, kernels = config.classifier, config.hidden_size, root.kernels
    bare_name = head.dense.removeprefix(config.names.prefix)
    dense = _linear(root, bare_name if root.has(bare_name) else head.dense, width, width, head.dense_bias)
    layers: list[HeadLayer] = [_DenseLayer(kernels, dense, head.activation)]
    if head.norm:
        layers.append(_normalizer(kernels, layer_norm(config, root, head.norm)))
    return [*layers, _scorer(kernels, _linear(root, head.out, labels, width, bias=True))]


def decoder_classifier(config: ModelConfig, root: Loader, labels: int) -> HeadLayer:
    return _scorer(root.kernels, _linear(root, "score", labels, config.hidden_size, bias=False))


def token_scorer(config: ModelConfig, root: Loader, stored_head: str, tokens: tuple[int, ...]) -> HeadLayer:
    """The difference of two logits is the product with the difference of their rows, so no other row is loaded."""
    part = Part(torch.tensor(tokens))
    true, *false = as_floats(root.matrix(stored_head, config.vocab_size, config.hidden_size, part)).float().split(1)
    return _scorer(root.kernels, root.kernels.pack(Weight(true - false[0] if false else true)))


def _normalizer(kernels: Kernels, norm: Norm) -> HeadLayer:
    return lambda x: kernels.normalize(x, norm)


def _scorer(kernels: Kernels, head: Linear) -> HeadLayer:
    return lambda x: kernels.logits(x, head)


def _linear(loader: Loader, name: str, outputs: int, inputs: int, bias: bool) -> Linear:
    matrix = Weight(as_floats(loader.matrix(name, outputs, inputs)))
    return loader.kernels.pack(matrix, loader.tensor(f"{name}.bias", outputs) if bias else None)
