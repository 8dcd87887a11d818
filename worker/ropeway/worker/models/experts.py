"""The settings that every family with experts has."""

from collections.abc import Iterable

from ropeway.worker.models.architecture import ExpertNames, Experts
from ropeway.worker.models.values import Settings, size

MAX_EXPERTS = 1024
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_EXPERT = "mlp.experts.{}."
USUAL_LAYOUTS = (
    ExpertNames("mlp.gate", (f"{_EXPERT}gate_proj", f"{_EXPERT}up_proj"), f"{_EXPERT}down_proj"),
    ExpertNames("mlp.gate", ("mlp.experts.gate_up_proj",), "mlp.experts.down_proj"),
)


def read_experts(
    settings: Settings, size_key: str, layers: Iterable[int], *, renormalize: bool = True, shared: bool = False
) -> Experts:
    """transformers takes several names for their number."""
    count = size(settings, next((key for key in _COUNTS if key in settings), "num_local_experts"), maximum=MAX_EXPERTS)
    top_k = size(settings, "num_experts_per_tok", maximum=count)
    return Experts(count, top_k, size(settings, size_key), tuple(layers), renormalize, shared)
