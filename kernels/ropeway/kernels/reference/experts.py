"""The choice of each token's experts."""

import torch
from torch import Tensor

from ropeway.kernels.interface import MIN_SCORE_TOTAL, Routing, RoutingOptions


def route(logits: Tensor, top_k: int, renormalize: bool, options: RoutingOptions) -> Routing:
    if options.sigmoid_bias is None:
        chosen = _best(logits, top_k)
        weights = logits.gather(1, chosen).softmax(1) if renormalize else logits.softmax(1).gather(1, chosen)
    else:
        chosen = _best(_within_best_groups(logits.sigmoid() + options.sigmoid_bias, options), top_k)
        weights = logits.gather(1, chosen).sigmoid()
        if renormalize:
            weights /= weights.sum(1, keepdim=True) + MIN_SCORE_TOTAL
    if options.scales is not None:
        weights *= options.scales[chosen]
    experts, pairs = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(experts, torch.arange(logits.shape[1] + 1, device=logits.device))
    rows = pairs.argsort().view(-1, top_k)
    return Routing(weights, rows.int(), (pairs // top_k).int(), experts.int(), starts.int())


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


def _within_best_groups(scores: Tensor, options: RoutingOptions) -> Tensor:
    """Return the scores, with -inf for the experts of the other groups."""
    if options.top_groups == options.groups:
        return scores
    grouped: Tensor = scores.unflatten(1, (options.groups, -1))
    ranks = grouped.topk(2).values.sum(2)
    is_kept = torch.zeros_like(ranks, dtype=torch.bool).scatter(1, _best(ranks, options.top_groups), True)
    return grouped.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)
