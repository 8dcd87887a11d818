"""Granite 3 with experts, and with a shared one beside them."""

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import granitemoe
from ropeway.worker.models.values import Settings, size

ARCHITECTURE = "GraniteMoeSharedForCausalLM"
DEFAULTS = granitemoe.DEFAULTS


def read(settings: Settings) -> ModelConfig:
    return granitemoe.read(settings, size(settings, "shared_intermediate_size", 0, minimum=0))
