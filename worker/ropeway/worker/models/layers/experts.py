"""A mixture of experts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ropeway.kernels.interface import Linear, LoraRows, Norm, RoutingOptions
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
        router = Modules(tuple(routers), tuple(routers.values()), hidden, experts.bias)
        projection = shard.load(loader, Layout(router), quantize=False)
        # Sigmoid scores lie close together, so such a model chooses in float32.
        self._router = projection.logits if config.names.choice_bias else projection
        self._options = _routing_options(config, experts, loader)

        order = torch.arange(2 * inner).view(inner, 2).T.flatten() if names.interleaved else None
        up = Layout(Modules.of(names.up, [inner] * 2, hidden, bias=experts.bias), (Heads(inner),) * 2, order=order)
        down = shard.row_parallel(Modules((names.down,), (hidden,), inner, experts.bias))
        stacks = loader.within("", transposed=names.transposed)
        self._up = _load(stacks, shard, up, experts.count)
        self._down = _load(stacks, shard, down, experts.count)
        self._shared = DenseMLP(_shared_expert(config), loader, shard) if experts.shared else None

    def __call__(self, x: Tensor, lora: LoraRows | None, router_input: Tensor | None = None) -> Tensor:
        shard, kernels, experts = self._shard, self._shard.kernels, self._experts
        logits = self._router(x if router_input is None else router_input, lora)
        routing = kernels.route(logits[:, : experts.count], experts.top_k, experts.renormalize, self._options)
        rows = kernels.expert_linear(x, self._up, routing, by_token=True)
        rows = kernels.expert_linear(shard.block_inputs(activate(self._config, kernels, rows)), self._down, routing)
        gate = logits[:, experts.count :] if self._config.names.shared_gate else None
        shared = self._shared.own_part(x, lora) if self._shared else None
        return shard.block_outputs(kernels.combine(rows, routing, shared, gate))


class ExpertsBesideMLP:
    """An `MLP` with Gemma 4's tensor names. It takes the residual stream, since each part has its own norms."""

    def __init__(
        self, config: ModelConfig, experts: Experts, loader: Loader, shard: Shard, norm: Callable[[str], Norm]
    ) -> None:
        self._kernels = shard.kernels
        self._dense = DenseMLP(config, loader, shard)
        self._dense_norm = norm("pre_feedforward_layernorm")
        self._dense_out_norm = norm("post_feedforward_layernorm_1")
        self._experts = MixtureOfExperts(config, replace(experts, shared=False), loader, shard)
        self._experts_norm = norm("pre_feedforward_layernorm_2")
        self._experts_out_norm = norm("post_feedforward_layernorm_2")
        gain = loader.floats("router.scale", config.hidden_size) * config.hidden_size**-0.5
        self._router_norm = replace(self._experts_norm, weight=gain)

    def __call__(self, x: Tensor, lora: LoraRows | None) -> Tensor:
        normalize = self._kernels.normalize
        dense = self._dense(normalize(x, self._dense_norm), lora)
        routed = self._experts(normalize(x, self._experts_norm), lora, normalize(x, self._router_norm))
        return self._kernels.add(normalize(dense, self._dense_out_norm), normalize(routed, self._experts_out_norm))


def _routing_options(config: ModelConfig, experts: Experts, loader: Loader) -> RoutingOptions:
    names = config.names
    scales = None
    if names.expert_scales:
        scales = loader.floats(names.expert_scales, experts.count) * experts.scale
    elif experts.scale != 1:
        scales = torch.full([experts.count], experts.scale, device=loader.kernels.device)
    bias = loader.floats(names.choice_bias, experts.count) if names.choice_bias else None
    return RoutingOptions(sigmoid_bias=bias, groups=experts.groups, top_groups=experts.top_groups, scales=scales)


def _shared_expert(config: ModelConfig) -> ModelConfig:
    """Return the layer with the shared expert's names as those of its dense MLP."""
    own = config.names.shared_expert
    return replace(config, names=replace(config.names, up=own[:2], down=own[2])) if own else config


def _stored_names(config: ModelConfig, loader: Loader) -> ExpertNames:
    """If the checkpoint has none of the family's layouts, the error names a tensor of the usual one."""
    layouts = config.names.experts
    stored = (each for each in layouts if loader.has_experts(each.down) or loader.has(each.down.format(0)))
    return next(stored, layouts[0])


def _load(loader: Loader, shard: Shard, layout: Layout, count: int) -> Linear:
    """Load the rank's part of every expert. `layout` has the names that `ExpertNames` has."""
    matrices = (shard.matrix(layout, partial(_read, each, layout)) for each in _readers(loader, layout.modules, count))
    biases = None
    if layout.modules.bias:
        stored = loader.tensor(f"{layout.modules.names[0]}_bias", count, sum(layout.modules.widths))
        if not layout.splits_inputs or shard.ranks.rank == 0:  # The ranks' sum must have them once.
            biases = layout.stored(layout.part_of(shard.ranks)).of_rows(stored.T).T.contiguous()
    return shard.kernels.pack_experts(matrices, count, biases)


def _read(reader: Callable[[Part], Matrix], layout: Layout, part: Part) -> Matrix:
    return reader(layout.stored(part))


def _readers(loader: Loader, modules: Modules, count: int) -> Iterator[Callable[[Part], Matrix]]:
    if "{}" not in modules.names[0]:
        yield from loader.experts(modules.names[0], count, sum(modules.widths), modules.inputs)
        return
    for expert in range(count):
        yield partial(loader.stacked, replace(modules, names=tuple(name.format(expert) for name in modules.names)))
