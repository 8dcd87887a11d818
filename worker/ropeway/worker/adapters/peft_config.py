"""Reads adapter_config.json, and refuses the settings with which PEFT computes something other than a plain LoRA."""

import json
import math
import re
from pathlib import Path

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.loading.checkpoint_files import ADAPTER_CONFIG
from ropeway.worker.loading.json_file import read_json

MERGE_INSTEAD = "Merge the adapter into its base with PEFT's merge_and_unload(), and serve that as a model"
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeated layers",
    "target_parameters": "LoRA on experts",
}
# With the other initialisations, PEFT changes the base model's weights as it loads the adapter.
_PLAIN_INITIALISATIONS = ("true", "gaussian", "eva", "orthogonal", "mica", "nora")
# The lists here are complete up to this version of PEFT. A later one may add a variant, and names nearly all like this.
KNOWN_PEFT = (0, 22)
_LIKE_A_VARIANT = re.compile(r"use_\w+|\w+_config")
_NO_VARIANTS = {
    *("use_rslora", "runtime_config", "megatron_config", "velora_config", "monteclora_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}


class PeftConfig:
    """Any other key is a label, and is ignored as PEFT ignores it. What else was trained shows in the tensors."""

    def __init__(self, folder: Path) -> None:
        self._values = values = read_json(folder / ADAPTER_CONFIG)
        if str(values.get("peft_type") or "lora").lower() != "lora":
            raise self._refusal("peft_type")
        if str(values.get("init_lora_weights") or True).lower() not in _PLAIN_INITIALISATIONS:
            raise self._refusal("init_lora_weights")
        version = tuple(map(int, re.findall(r"\d{1,9}", str(values.get("peft_version")))[:2]))
        for key in filter(values.get, values):
            if key in _VARIANTS:
                raise self._refusal(key, f" ({_VARIANTS[key]})")
            if version > KNOWN_PEFT and _LIKE_A_VARIANT.fullmatch(key) and key not in _NO_VARIANTS:
                raise self._refusal(key, " (it may be a newer PEFT's variant of LoRA: remove it if it is only a label)")

    def rank(self, module: str) -> float:
        return self._setting("r", "rank_pattern", module)

    def scaling(self, module: str) -> float:
        rank = self.rank(module)
        alpha = self._setting("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def copies(self, module: str) -> bool:
        """Return whether PEFT trains a copy of the module, which no other module is then tied to."""
        return any(module.endswith(str(name)) for name in self._values.get("modules_to_save") or ())

    def trained_tokens(self, module: str) -> list[int]:
        """Return the tokens whose rows in the module were trained one by one."""
        tokens = self._values.get("trainable_token_indices")
        if isinstance(tokens, dict):  # A tied head may go by the embedding's.
            own = (each for name, each in tokens.items() if module.endswith(name))
            tokens = next(own, next(iter(tokens.values()), None))
        if not isinstance(tokens, list) or not all(isinstance(token, int) and 0 <= token < 2**31 for token in tokens):
            raise UnsupportedError(f"{ADAPTER_CONFIG}: trainable_token_indices must list the token ids of {module}")
        return tokens

    def _setting(self, key: str, pattern_key: str, module: str) -> float:
        """Return the value of the first pattern that matches the end of the module's name, or else the general one."""
        try:
            patterns = dict(self._values.get(pattern_key) or {})
            matching = (value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module))
            value = next(matching, self._values.get(key, 8))  # PEFT's default, for both.
        except (TypeError, ValueError, re.error) as error:
            raise UnsupportedError(f"{ADAPTER_CONFIG}: {pattern_key} must map patterns to numbers: {error}") from None
        if not isinstance(value, int | float):
            raise UnsupportedError(
                f"{ADAPTER_CONFIG}: the {key} of {module} is {json.dumps(value)}, which is no number"
            )
        return value

    def _refusal(self, key: str, meaning: str = "") -> UnsupportedError:
        setting = f"{key[:80]} {json.dumps(self._values[key])[:80]}{meaning}"
        return UnsupportedError(f"{ADAPTER_CONFIG} has {setting}, which is not supported. {MERGE_INSTEAD}")
