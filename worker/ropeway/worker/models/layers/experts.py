"""A mixture of experts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from ropeway.kernels.interface import LoraRows
from ropeway.worker.loading.loader import Loader, Matrix, Modules
from ropeway.worker.loading.part import Part
from ropeway.worker.models.architecture import ExpertNames, Experts, ModelConfig
from ropeway.worker.models.layers.mlp import DenseMLP, activate
from ropeway.worker.models.layers.projection import Heads, Layout, Shard


class MixtureOfExperts:
    """An `MLP`. Each token's experts are added in the order of their scores, so the batch changes no bit.

    Every rank has a part of every expert, so the ranks' loads are equal wherever the tokens go.
    """

    def __init__(self, config: ModelConfig, experts: Experts, loader: Loader, shard: Shard) -> None:
        self._config, self._experts, self._shard = config, experts, shard
        hidden, inner = config.hidden_size, experts.intermediate_size
        names = _stored_names(config, loader)
        routers = {names.router: experts.count}
        if config.names.shared_gate:  # It is one more column of the router's logits.
            routers[config.names.shared_gate] = 1
        router = Modules(tuple(routers), tuple(routers.values()), hidden)
        self._router = shard.load(loader, Layout(router), quantize=False)
        up = Layout(Modules.of(names.up, [inner] * 2, hidden), (Heads(inner),) * 2)
        self._up = shard.kernels.pack_experts(_matrices(loader, shard, up, experts.count), experts.count)
        down = shard.row_parallel(Modules((names.down,), (hidden,), inner))
        self._down = shard.kernels.pack_experts(_matrices(loader, shard, down, experts.count), experts.count)
        self._shared = DenseMLP(config, loader, shard) if experts.shared else None

    def __call__(self, x: Tensor, lora: LoraRows | None) -> Tensor:
        shard, kernels, experts = self._shard, self._shard.kernels, self._experts
        logits = self._router(x, lora)
        routing = kernels.route(logits[:, : experts.count], experts.top_k, experts.renormalize)
        rows = kernels.expert_linear(x, self._up, routing, by_token=True)
        rows = kernels.expert_linear(shard.block_inputs(activate(self._config, kernels, rows)), self._down, routing)
        gate = logits[:, experts.count :] if self._config.names.shared_gate else None
        shared = self._shared.own_part(x, lora) if self._shared else None
        return shard.block_outputs(kernels.combine(rows, routing, shared, gate))


def _stored_names(config: ModelConfig, loader: Loader) -> ExpertNames:
    """If the checkpoint has none of the family's layouts, the error names a tensor of the usual one."""
    layouts = config.names.experts
    stored = (each for each in layouts if loader.has_tensor(each.down) or loader.has(each.down.format(0)))
    return next(stored, layouts[0])


def _matrices(loader: Loader, shard: Shard, layout: Layout, count: int) -> Iterator[Matrix]:
    """`layout` has the names that `ExpertNames` has."""
    modules = layout.modules
    if "{}" not in modules.names[0]:
        for matrix in loader.tensor(modules.names[0], count, sum(modules.widths), modules.inputs):
            yield shard.matrix(layout, partial(Part.of, matrix=matrix))
        return
    for expert in range(count):
        own_modules = replace(modules, names=tuple(name.format(expert) for name in modules.names))
        yield shard.matrix(layout, partial(loader.stacked, own_modules))
