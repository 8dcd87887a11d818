"""Configs of full-sized models: transformers' defaults, and copies of published files where they are at hand."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig

DATA = Path(__file__).parents[3] / "shared/data"
# A model's files have one name in each folder: configs for config.json, and indexes for model.safetensors.index.json.
CONFIGS = sorted(path.stem for path in DATA.glob("configs/*.json"))
INDEXES = sorted(path.stem for path in DATA.glob("indexes/*.json"))
DEFAULTS = {
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {},
    "gpt_oss": {},
    "mistral3": {},
    "ministral3": {},
    "olmo2": {},
    "olmo3": {},
    "glm4_moe": {"head_dim": 128},
}


def published(folder, name):
    path = DATA / folder / f"{name}.json"
    if not path.exists():
        pytest.skip(f"needs a copy of {folder}/{path.name}")
    return json.loads(path.read_text())


def full_sized_config(name):
    if name not in DEFAULTS:
        return published("configs", name)
    return json.loads(AutoConfig.for_model(name, **DEFAULTS[name]).to_json_string(use_diff=False))
