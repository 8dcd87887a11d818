"""Reads config.json, and refuses by name whatever the forward pass would get wrong."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ropeway.kernels.errors import UnsupportedError
from ropeway.protos.pipeline import ENCODERS
from ropeway.worker.loading.checkpoint_files import tensor_formats
from ropeway.worker.loading.json_file import read_json
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.families import (
    gemma3,
    gemma4,
    gemma4_unified,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    granitemoe,
    granitemoehybrid,
    granitemoeshared,
    idefics3,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from ropeway.worker.models.quantization import (
    UnsupportedFormat,
    are_plain_floats,
    read_quantization,
    with_modelopt_config,
)
from ropeway.worker.models.unserved import refuse_unserved_kind
from ropeway.worker.models.values import Settings, listed, refuse, require, table

_log = logging.getLogger(__name__)
_OTHER_TASKS = re.compile("Classification|QuestionAnswering|MultipleChoice|MaskedLM|Reward")

Config = TypeVar("Config")


class Family(Protocol):
    ARCHITECTURE: str
    DEFAULTS: dict[str, Any]  # For keys that are left out, as transformers has them. A null is not left out.

    def read(self, settings: Settings) -> ModelConfig: ...


FAMILIES: dict[str, Family] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gpt2": gpt2,
    "granite": granite,
    "granitemoe": granitemoe,
    "granitemoeshared": granitemoeshared,
    "granitemoehybrid": granitemoehybrid,
    "mixtral": mixtral,
    "qwen3_moe": qwen3_moe,
    "gemma3_text": gemma3,
    "phi3": phi3,
    "smollm3": smollm3,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": qwen3_5_moe,
    "gemma4_text": gemma4,
    "gemma4_unified_text": gemma4_unified,
    "gpt_oss": gpt_oss,
    "ministral3": ministral3,
    "olmo2": olmo2,
    "olmo3": olmo3,
    "glm4_moe": glm4_moe,
}
# Each has a vision tower, and in `text_config` a model of one of these families. The first is the usual one.
WITH_VISION: dict[str, tuple[str, ...]] = {
    **{name: (f"{name}_text",) for name in ("gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe")},
    "mistral3": ("mistral", "ministral3"),
    **dict.fromkeys(idefics3.MODEL_TYPES, ("llama", "mistral", "qwen2", "qwen3")),
}


def read_config(folder: Path, formats: Iterable[tuple[str, str]] | None = None) -> ModelConfig:
    """`formats` stands in for the `tensor_formats` of weights that are not in the folder. It is read only if needed."""
    return read_with(parse_config, folder, formats)


def read_with(parse: Callable[[Settings], Config], folder: Path, formats: Iterable[tuple[str, str]] | None) -> Config:
    given = read_json(folder / "config.json")
    try:
        return parse(with_modelopt_config(given, folder))
    except UnsupportedFormat:
        if not are_plain_floats(formats or tensor_formats(folder)):
            raise
    _log.info("The weights are all floats, so config.json's quantization_config is ignored")
    return parse(given | {"quantization_config": {}})


def parse_config(given: Settings) -> ModelConfig:
    if "model_type" not in given:
        raise UnsupportedError("config.json has no model_type")
    known = [*FAMILIES, *WITH_VISION, *ENCODERS]
    if given["model_type"] not in known:
        refuse_unserved_kind(given)
    require(given, model_type=known)
    if given["model_type"] in ENCODERS:
        raise UnsupportedError(f"config.json: model_type is {given['model_type']}, which does not generate text")
    if given["model_type"] in WITH_VISION:
        text = replace(parse_config(_text_model(given)), has_vision_tower=True)
        return idefics3.with_names(text) if given["model_type"] in idefics3.MODEL_TYPES else text
    family = FAMILIES[given["model_type"]]
    settings = {key: value for key, value in {**family.DEFAULTS, **given}.items() if value is not None}
    _check_classes(settings, family)
    require(settings, is_causal=[True])
    return replace(family.read(settings), quantization=read_quantization(settings))


def _check_classes(settings: Settings, family: Family) -> None:
    """`architectures` is whatever class saved the model, such as a trainer's wrapper. `model_type` decides.

    Only a class that is known to compute something else is refused.
    """
    names = [str(name) for name in listed(settings, "architectures")]
    if family.ARCHITECTURE in names:
        return
    with_code = {str(path).rpartition(".")[2] for path in table(settings, "auto_map").values()}
    for name in names:
        if _OTHER_TASKS.search(name):
            raise UnsupportedError(f"config.json: architectures has {name}, which does not generate text")
        if name in with_code or any(name == other.ARCHITECTURE for other in FAMILIES.values()):
            problem = "has code of its own, which is never run" if name in with_code else "is of another model_type"
            raise UnsupportedError(
                f"config.json: architectures has {name}, which {problem}. "
                f'If the model computes what {family.ARCHITECTURE} does, set architectures to ["{family.ARCHITECTURE}"]'
            )


def _text_model(given: Settings) -> Settings:
    """The nulls of `text_config` stay, or they would give way to the family's defaults, as Mistral's window would."""
    outer = {key: value for key, value in given.items() if value is not None}
    if not isinstance(text := outer.get("text_config", {}), dict):
        refuse("text_config", text, "an object")
    families = WITH_VISION[outer["model_type"]]
    model_type = families[0] if len(families) == 1 else text.get("model_type") or families[0]
    if model_type not in families:
        refuse_unserved_kind(text)
        require(text, model_type=list(families))
    keys = "architectures", "auto_map", "tie_word_embeddings", "quantization_config", *gemma4.PLACEHOLDER_KEYS
    return text | {key: outer[key] for key in keys if key in outer} | {"model_type": model_type}
