"""Checkpoints as training leaves them, and the length of the rotary table."""

import json
import math
import shutil

import pytest
import torch
from checkpoints import edit_json, edit_weights, save_model
from fake_model import run_to_end
from families import TYPICAL
from model_oracle import load
from safetensors.torch import load_file, save_file

from ropeway.kernels.interface import UnsupportedError
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models import rotary_tables
from ropeway.worker.models.config import read_config
from ropeway.worker.models.rope import Rope
from ropeway.worker.models.rotary import rotary_table
from ropeway.worker.scheduling.sequence import Request, Sampling

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="module")
def fingerprint(tiny):
    return load(tiny).fingerprint


def shard(folder):
    """Save the weights again in two shards, beside the whole file."""
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def rename(folder, change):
    edit_weights(folder, lambda tensors: tensors.update({change(name): tensors.pop(name) for name in list(tensors)}))


@pytest.mark.parametrize("gone", ["0", "01"])
def test_an_index_whose_shards_are_gone_gives_way_to_the_whole_file(folder, fingerprint, gone):
    shard(folder)
    for number in gone:
        (folder / f"{number}.safetensors").unlink()

    assert load(folder).fingerprint == fingerprint


def test_shards_beside_a_whole_file_are_served_with_a_warning(folder, fingerprint, caplog):
    shard(folder)
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"].add_(1))

    assert load(folder).fingerprint == fingerprint
    assert "transformers would load model.safetensors" in caplog.text


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "change",
    [lambda name: "_orig_mod." + name, lambda name: name.replace("layers.1.", "layers.1._orig_mod.")],
    ids=["the model", "a layer"],
)
def test_a_model_that_was_saved_after_torch_compile_is_the_same_model(folder, fingerprint, change, sharded):
    rename(folder, change)
    if sharded:
        shard(folder)
        (folder / "model.safetensors").unlink()

    assert load(folder).fingerprint == fingerprint


@pytest.mark.parametrize(
    ("part", "value", "settings"),
    [
        ("", math.nan, {}),
        ("layers.0.self_attn.q_proj", math.nan, {}),
        ("layers.1.mlp.up_proj", math.inf, {}),
        ("lm_head", math.nan, {}),
        ("proj", math.nan, {"quantize": "int8", "kv_dtype": "int8"}),
    ],
    ids=str,
)
def test_weights_that_are_not_finite_fail_the_warm_up(folder, part, value, settings):
    edit_weights(folder, lambda tensors: [tensor.fill_(value) for name, tensor in tensors.items() if part in name])

    with pytest.raises(UnsupportedError, match=r"warm-up failed.*NaN"):
        load(folder, **settings)


def test_yarns_attn_factor_multiplies_the_usual_amplitude(folder):
    def fingerprint(**keys):
        edit_json(folder / "config.json", rope_parameters=YARN | keys)
        return load(folder).fingerprint

    usual = 1 + 0.1 * math.log(4)

    assert fingerprint(attn_factor=0.5) == fingerprint(attention_factor=usual / 2) != fingerprint()
    assert fingerprint(attn_factor=1) == fingerprint()
    assert fingerprint(attn_factor=0.5, attention_factor=2) == fingerprint(attention_factor=2)


@pytest.mark.parametrize("head_dim", [16, 80])
def test_the_rotary_tables_values_do_not_depend_on_its_length(head_dim):
    rope = Rope("linear", 1e6, 4096, factor=2.0, amplitude=1.1)
    frequencies = 1 / (1e6 ** (torch.arange(0, head_dim, 2).float() / head_dim).double()).float() / 2
    angles = torch.outer(torch.arange(9000).float(), frequencies).double()
    at_once = torch.cat([angles.cos(), angles.sin()], dim=1).float() * 1.1

    for length in 1, 7, 1024, 1025, 9000:
        assert torch.equal(rotary_table(rope, length, head_dim), at_once[:length])


@pytest.mark.parametrize(
    ("settings", "context"), [({"max_context_tokens": 300}, 300), ({"kv_cache_tokens": 290}, 304)], ids=str
)
def test_a_shorter_context_has_a_shorter_table_and_the_same_answers(tiny, monkeypatch, settings, context):
    lengths = []
    monkeypatch.setattr(rotary_tables, "rotary_table", lambda *given: lengths.append(given[1]) or rotary_table(*given))
    request = Request((b"", 0), tuple(range(250)), context - 250, Sampling(258, top_logprobs=2))

    short, long = load(tiny, **settings), load(tiny)

    assert lengths == [context, 4096]
    assert (short.max_context_tokens, short.fingerprint) == (context, long.fingerprint)
    assert run_to_end(short.engine, [request]).logprobs == run_to_end(long.engine, [request]).logprobs


def test_a_context_beyond_the_models_positions_is_refused(tiny):
    with pytest.raises(UnsupportedError, match="--max-context-tokens is 4097, but the model has 4096 positions"):
        load(tiny, max_context_tokens=4097)


def test_a_file_of_many_small_tensors_is_not_opened_for_each(tmp_path, monkeypatch):
    save_file({f"expert.{n}": torch.full([8], float(n)) for n in range(500)}, tmp_path / "model.safetensors")
    weights, opened = Safetensors(tmp_path), []
    monkeypatch.setattr(weights, "_open", lambda file, real=weights._open: opened.append(file) or real(file))

    assert [int(weights.read(f"expert.{n}", 8)[0]) for n in range(500)] == list(range(500))
    assert len(opened) == 1


@pytest.mark.parametrize("names", [["FSDPLlamaForCausalLM"], ["LLaMAForCausalLM"], ["PeftModel", "LlamaModel"], []])
def test_the_class_that_a_trainer_recorded_is_only_a_label(folder, fingerprint, names):
    edit_json(folder / "config.json", architectures=names)

    assert load(folder).fingerprint == fingerprint


def test_a_class_with_code_of_its_own_is_refused_with_what_to_do(folder):
    edit_json(folder / "config.json", architectures=["Own"], auto_map={"AutoModelForCausalLM": "org/a--modeling.Own"})

    with pytest.raises(UnsupportedError, match=r"Own.*code.*set architectures to"):
        load(folder)


STALE = [
    {"quant_method": "bitsandbytes", "load_in_4bit": True},
    {"load_in_8bit": True},
    {"quant_method": "gptq", "bits": 8},
]


@pytest.mark.parametrize("config", [*STALE, {"quant_method": "awq"}, {"quant_method": "fp8"}], ids=str)
def test_float_weights_load_under_a_stale_quantization_config(tiny, folder, config):
    request = Request((b"", 0), (1, 2, 3), 4, Sampling(258, top_logprobs=5))
    edit_json(folder / "config.json", quantization_config=config)

    assert run_to_end(load(folder).engine, [request]).logprobs == run_to_end(load(tiny).engine, [request]).logprobs


def test_a_model_s_own_scales_do_not_pass_for_a_quantiser_s(tmp_path):
    save_model(tmp_path, "gemma4_text", **TYPICAL["gemma4_text"])
    edit_weights(tmp_path, lambda tensors: tensors.update({"model.vision_tower.std_scale": torch.ones(16)}))
    edit_json(tmp_path / "config.json", quantization_config=STALE[0])

    assert read_config(tmp_path).quantization is None


@pytest.mark.parametrize(
    "tensors", [{"weight": torch.zeros(64, 64, dtype=torch.int8)}, {"pre_quant_scale": torch.ones(64)}]
)
def test_a_quantization_config_is_not_stale_if_any_tensor_is_quantised(folder, tensors):
    edit_json(folder / "config.json", quantization_config=STALE[0])
    edit_weights(
        folder, lambda all: all.update({f"model.layers.1.self_attn.o_proj.{k}": v for k, v in tensors.items()})
    )

    with pytest.raises(UnsupportedError, match="bitsandbytes, which is not supported"):
        load(folder)
