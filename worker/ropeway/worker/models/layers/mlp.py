"""The dense feed-forward network."""

from torch import Tensor

from ropeway.kernels.interface import Kernels, LoraRows
from ropeway.worker.loading.loader import Loader, Modules
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.layers.projection import Heads, Layout, Shard


class DenseMLP:
    """An `MLP`. If it has a gate, that and the up projection are one matrix."""

    def __init__(self, config: ModelConfig, loader: Loader, shard: Shard) -> None:
        self._config, self._shard = config, shard
        names, hidden, inner = config.names, config.hidden_size, config.intermediate_size
        widths = [inner] * (2 if config.gated else 1)
        up = Modules.of(names.up, widths, hidden, bias=config.mlp_bias)
        self._up = shard.load(loader, Layout(up, tuple(map(Heads, widths))))
        self._down = shard.load(loader, shard.row_parallel(Modules((names.down,), (hidden,), inner, config.mlp_bias)))

    def __call__(self, x: Tensor, lora: LoraRows | None) -> Tensor:
        return self._shard.block_outputs(self.own_part(x, lora))

    def own_part(self, x: Tensor, lora: LoraRows | None) -> Tensor:
        """Return this rank's result, before it is joined to the others'."""
        activated = activate(self._config, self._shard.kernels, self._up(x, lora))
        return self._down(self._shard.block_inputs(activated), lora)


def activate(config: ModelConfig, kernels: Kernels, x: Tensor) -> Tensor:
    if not config.gated:
        return kernels.activate(x, "gelu")
    width = x.shape[1] // 2
    if config.swiglu_clamp:
        return kernels.clamped_swiglu(x[:, width:], x[:, :width], *config.swiglu_clamp)
    return kernels.gated(x[:, width:], x[:, :width], config.gate_activation)
