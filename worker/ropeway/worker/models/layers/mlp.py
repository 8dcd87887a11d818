"""The dense feed-forward network."""

from torch import Tensor

from ropeway.kernels.interface import Kernels
from ropeway.worker.loading.loader import Loader
from ropeway.worker.models.architecture import ModelConfig


class DenseMLP:
    """An `MLP`. If it has a gate, that and the up projection are one matrix."""

    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        self._config, self._kernels = config, loader.kernels
        up_widths = [config.intermediate_size] * (2 if config.gated else 1)
        self._up = loader.linear(config.names.up, up_widths, config.hidden_size, bias=config.mlp_bias)
        self._down = loader.linear(
            (config.names.down,), [config.hidden_size], config.intermediate_size, bias=config.mlp_bias
        )

    def __call__(self, x: Tensor) -> Tensor:
        kernels = self._kernels
        return kernels.linear(activate(self._config, kernels, kernels.linear(x, self._up)), self._down)


def activate(config: ModelConfig, kernels: Kernels, x: Tensor) -> Tensor:
    if not config.gated:
        return kernels.gelu(x)
    width = x.shape[1] // 2
    return kernels.gated(x[:, width:], x[:, :width], config.gate_activation)
