"""A mixture of experts."""

from collections.abc import Iterator

from torch import Tensor

from ropeway.worker.loading.loader import Loader, Matrix
from ropeway.worker.models.architecture import ExpertNames, Experts, ModelConfig
from ropeway.worker.models.layers.mlp import DenseMLP, activate


class MixtureOfExperts:
    """An `MLP`. Each token's experts are added in the order of their scores, so the batch changes no bit."""

    def __init__(self, config: ModelConfig, experts: Experts, loader: Loader) -> None:
        self._config, self._experts, self._kernels = config, experts, loader.kernels
        hidden, inner = config.hidden_size, experts.intermediate_size
        names = _stored_names(config, loader)
        routers = {names.router: experts.count}
        if config.names.shared_gate:  # It is one more column of the router's logits.
            routers[config.names.shared_gate] = 1
        self._router = loader.unquantized_linear(tuple(routers), list(routers.values()), hidden)
        ups = _matrices(loader, names.up, experts.count, [inner] * 2, hidden)
        self._up = self._kernels.pack_experts(ups, experts.count)
        downs = _matrices(loader, (names.down,), experts.count, [hidden], inner)
        self._down = self._kernels.pack_experts(downs, experts.count)
        self._shared = DenseMLP(config, loader) if experts.shared else None

    def __call__(self, x: Tensor) -> Tensor:
        kernels, experts = self._kernels, self._experts
        logits = kernels.linear(x, self._router)
        routing = kernels.route(logits[:, : experts.count], experts.top_k, experts.renormalize)
        rows = kernels.expert_linear(kernels.take(x, routing.tokens), self._up, routing)
        rows = kernels.expert_linear(activate(self._config, kernels, rows), self._down, routing)
        gate = logits[:, experts.count :] if self._config.names.shared_gate else None
        return kernels.combine(rows, routing, self._shared(x) if self._shared else None, gate)


def _stored_names(config: ModelConfig, loader: Loader) -> ExpertNames:
    """If the checkpoint has none of the family's layouts, the error names a tensor of the usual one."""
    layouts = config.names.experts
    stored = (each for each in layouts if loader.has_tensor(each.down) or loader.has(each.down.format(0)))
    return next(stored, layouts[0])


def _matrices(loader: Loader, names: tuple[str, ...], count: int, widths: list[int], inputs: int) -> Iterator[Matrix]:
    if "{}" not in names[0]:
        yield from loader.tensor(names[0], count, sum(widths), inputs)
        return
    for expert in range(count):
        yield loader.stacked(tuple(name.format(expert) for name in names), widths, inputs)[0]
