"""OLMo 3: OLMo 2 with windowed layers, whose rope is not scaled."""

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import olmo2
from ropeway.worker.models.values import Settings, table
from ropeway.worker.models.windows import FULL, SLIDING, in_turns, with_ropes, with_window, without_rope

ARCHITECTURE = "Olmo3ForCausalLM"
DEFAULTS = olmo2.DEFAULTS | {"sliding_window": 4096, "rope_theta": 500_000}


def read(settings: Settings) -> ModelConfig:
    config = olmo2.read(without_rope(settings))
    kinds = settings.get("layer_types", in_turns(config.layers, 4))
    ropes = table(settings, "rope_parameters")
    # Some versions of transformers saved one set of parameters, which holds the scaling of the layers that see all.
    scaling = {key: value for key, value in ropes.items() if key not in (FULL, SLIDING)}
    base = {"rope_theta": scaling.get("rope_theta", settings.get("rope_theta"))}
    full = base | scaling | table(ropes, FULL) | table(settings, "rope_scaling")
    return with_ropes(
        with_window(config, {**settings, "layer_types": kinds}), kinds, full, base | table(ropes, SLIDING)
    )
