"""A worker's fingerprint changes with whatever decides the tokens, and with nothing else."""

import inspect
import json
import re
from dataclasses import fields, replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from ropeway.kernels import ARITHMETIC_VERSIONS
from ropeway.kernels.cuda import assembler
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.loading.weights import RandomWeights, Safetensors
from ropeway.worker.models import architecture
from ropeway.worker.models.config import parse_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.startup import fingerprint
from ropeway.worker.startup.fingerprint import worker_fingerprint

CPU = torch.device("cpu")
SETTINGS = {
    "model_type": "mistral",
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "sliding_window": 16,
    "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "attention_factor": 1.25},
}
CONFIG = parse_config(SETTINGS)
TENSORS = {"a": torch.arange(6.0).reshape(2, 3).bfloat16(), "b": torch.ones(2, 3).bfloat16()}


def kernels(**changes):
    usual = {"name": "cpu", "device": CPU, "exact": True, "quantize": None, "kv_dtype": torch.float16}
    return SimpleNamespace(**usual | changes)


def fingerprint_of(config):
    return worker_fingerprint(config, "weights", kernels())


def digest_of(folder, tensors, order="ab"):
    save_file(tensors, folder / "model.safetensors")
    weights = Safetensors(folder)
    for name in order:
        weights.read(name, *tensors[name].shape)
    return weights.digest()


def another(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1
    if isinstance(value, tuple):
        return value[1:] or (1,)
    return f"{value}x"


def test_the_fingerprint_of_a_known_model_stays_the_same(tmp_path, monkeypatch):
    """A new value here splits every fleet during its next upgrade, and needs a note in the manual."""
    monkeypatch.setitem(ARITHMETIC_VERSIONS, "cpu", 1)
    weights = digest_of(tmp_path, TENSORS)
    with_llguidance = worker_fingerprint(CONFIG, weights, kernels())
    monkeypatch.setattr(fingerprint.metadata, "distributions", lambda name: [])

    assert worker_fingerprint(CONFIG, weights, kernels()) == "ece623b843ed1ebf3d296da45b358101" != with_llguidance


def test_renaming_the_config_class_and_a_field_and_adding_a_field_change_nothing():
    """Runs a copy of the source in which those edits have been made."""

    def edited(module):
        source = re.sub(r"from ropeway.worker.models.architecture import .*", "", inspect.getsource(module))
        source = re.sub(r"\bkv_heads\b", "num_kv_heads", source).replace("ModelConfig", "Architecture")
        return source.replace("    window: ", "    adapters: int = 0\n    window: ")

    copy = {"__name__": __name__}
    exec(edited(architecture), copy)
    exec(edited(fingerprint), copy)
    values = dict(vars(CONFIG))
    values["num_kv_heads"] = values.pop("kv_heads")
    config = copy["Architecture"](**values, adapters=0)

    assert copy["worker_fingerprint"](config, "weights", kernels()) == fingerprint_of(CONFIG)


def test_every_field_of_the_config_changes_the_fingerprint():
    """Fails for a new field until `fingerprint.py` has an entry for it. Skip here one that cannot change an answer."""
    variants = {"transposed": replace(CONFIG, names=replace(CONFIG.names, transposed=True))}
    parts = {
        "other_rope": CONFIG.rope,
        "experts": architecture.Experts(4, 2, 8, (0,)),
        "delta_net": architecture.DeltaNet(1, 1, 8, 8, 4, (0,)),
        "quantization": Quantization("gptq", "int4", (128,)),
        "layer_shapes": (architecture.LayerShape(1, 16, 48, key_source=0),) * 2,
        "layer_embeddings": architecture.LayerEmbeddings(8, 32),
    }
    variants |= {name: replace(CONFIG, **{name: part}) for name, part in parts.items()}
    for field in fields(CONFIG):
        if field.name not in ("rope", "names", "has_vision_tower", "head_layers", *parts):
            variants[field.name] = replace(CONFIG, **{field.name: another(getattr(CONFIG, field.name))})
    for field in fields(CONFIG.rope):
        rope = replace(CONFIG.rope, **{field.name: another(getattr(CONFIG.rope, field.name))})
        variants[f"rope.{field.name}"] = replace(CONFIG, rope=rope)
    variants["rope"] = replace(CONFIG, rope=None)
    routed = [replace(parts["experts"], **change) for change in ({}, {"scale": 2.0}, {"groups": 2})]

    assert [name for name, config in variants.items() if fingerprint_of(config) == fingerprint_of(CONFIG)] == []
    assert len({fingerprint_of(replace(CONFIG, experts=each)) for each in routed}) == len(routed)


def test_every_tensor_name_of_a_family_changes_the_fingerprint_even_with_random_weights():
    def loaded(**changes):
        config = replace(CONFIG, names=replace(CONFIG.names, **changes))
        weights = RandomWeights(CPU)
        Decoder(config, weights, ReferenceKernels())
        return worker_fingerprint(config, weights.digest(), kernels())

    changes = {field.name: another(getattr(CONFIG.names, field.name)) for field in fields(CONFIG.names)}
    changes |= {"qkv": ("fused",), "qk_norms": ("q_norm", "k_norm")}
    of_experts = "experts", "shared_gate", "shared_expert", "choice_bias", "expert_scales"
    for unread_here in ("other_prefixes", "multi_token_head", *of_experts):
        del changes[unread_here]
    unchanged = loaded()

    assert [name for name, value in changes.items() if loaded(**{name: value}) == unchanged] == []


def test_key_order_unread_keys_and_explicit_defaults_in_config_json_change_nothing():
    settings = dict(reversed(SETTINGS.items())) | {"use_cache": False, "rope_theta": 10_000, "head_dim": 16.0}

    assert fingerprint_of(parse_config(settings)) == fingerprint_of(CONFIG)


@pytest.mark.parametrize(
    "change", [{"name": "cuda"}, {"exact": False}, {"quantize": "int8"}, {"kv_dtype": torch.int8}], ids=str
)
def test_other_arithmetic_changes_the_fingerprint(change):
    assert worker_fingerprint(CONFIG, "weights", kernels(**change)) != fingerprint_of(CONFIG)


def test_a_new_version_of_the_arithmetic_changes_the_fingerprint(monkeypatch):
    before = fingerprint_of(CONFIG)
    monkeypatch.setitem(ARITHMETIC_VERSIONS, "cpu", ARITHMETIC_VERSIONS["cpu"] + 1)

    assert fingerprint_of(CONFIG) != before


@pytest.mark.parametrize("exact", [True, False])
def test_the_gpu_generation_counts_only_with_exact(monkeypatch, exact):
    def on_chip(capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        return worker_fingerprint(CONFIG, "weights", kernels(name="cuda", device=torch.device("cuda"), exact=exact))

    assert (on_chip((8, 0)) != on_chip((9, 0))) == exact


@pytest.mark.parametrize("exact", [True, False])
def test_the_assembler_counts_only_with_exact(monkeypatch, exact):
    def with_assembler(*version):
        monkeypatch.setattr(assembler, "use_best_assembler", lambda capability: assembler.Assembler("", version))
        return worker_fingerprint(CONFIG, "weights", kernels(name="cuda", device=torch.device("cuda"), exact=exact))

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))

    assert (with_assembler(13, 3, 33) != with_assembler(13, 3, 73)) == exact


def test_the_order_of_reading_a_repeated_read_and_the_sharding_change_nothing(tmp_path):
    digest = digest_of(tmp_path, TENSORS)
    assert digest_of(tmp_path, TENSORS, order="bab") == digest

    for name, tensor in TENSORS.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in TENSORS}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert digest_of(tmp_path, TENSORS) == digest


@pytest.mark.parametrize(
    "change",
    [
        {"b": TENSORS["b"] * 2},
        {"a": TENSORS["b"], "b": TENSORS["a"]},
        {"a": TENSORS["a"].view(torch.float16)},
        {"a": TENSORS["a"].view(3, 2)},
    ],
    ids=["values", "swapped", "format", "shape"],
)
def test_other_weights_change_the_digest(tmp_path, change):
    assert digest_of(tmp_path, TENSORS | change) != digest_of(tmp_path, TENSORS)
