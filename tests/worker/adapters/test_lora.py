"""Adapters against PEFT, and their bits alone and among others. Every family is in `parallel/test_split.py`."""

import json
import os
import random
import shutil
import warnings
from functools import partial
from importlib.metadata import version

import pytest
import quantizers
import torch
from adapters import save_adapter
from checkpoints import edit_json, save_llama, save_model
from fake_model import run_to_end
from kernel_backends import backend
from model_oracle import engine_of, largest_gap, load
from peft import PeftModel
from safetensors.torch import load_file, save_file
from same_rounding import float_bound, gap_beyond_rounding
from transformers import AutoModelForCausalLM

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.interface import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.worker.adapters.packing import load_adapter
from ropeway.worker.adapters.peft_config import KNOWN_PEFT
from ropeway.worker.adapters.tables import BaseRows
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.sequence import Key, Request, Sampling, Scoring

KINDS = {
    "default": {"target_modules": None},
    "every layer": {"r": 16, "lora_alpha": 32},
    "rslora": {"r": 40, "lora_alpha": 5, "use_rslora": True},
    "patterns": {
        "r": 3,
        "rank_pattern": {"k_proj": 1, r"layers\.1\..*up_proj": 70, "up_proj": 20, "_proj": 9},
        "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 1.5, "down_proj": 20},
    },
    "one layer": {
        "target_modules": ["gate_proj", "o_proj"],
        "layers_to_transform": [1],
        "init_lora_weights": "gaussian",
    },
}
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The model's folder, which has a folder for each kind of adapter, and PEFT's model of each."""
    folder = tmp_path_factory.mktemp("model")
    model = save_llama(folder)
    return folder, {kind: save_adapter(folder / kind, model, n, **KINDS[kind]) for n, kind in enumerate(KINDS)}


@pytest.fixture
def copied(saved, tmp_path):
    """An adapter to damage, and a function that loads it."""
    folder = shutil.copytree(saved[0] / "default", tmp_path / "adapter")
    model = Decoder(read_config(saved[0]), Safetensors(saved[0]), CpuKernels(1))
    return folder, lambda: load_adapter(folder, model, BaseRows(model, Safetensors(saved[0])))


def gap(folder, adapter, oracle, kernels, **options):
    engine = engine_of(folder, kernels, budget=33, adapters=[adapter])
    return largest_gap(engine, oracle, adapter=engine.adapters[0], **options)


def edit_tensors(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "adapter_model.safetensors").items()}
    save_file(edit(tensors), folder / "adapter_model.safetensors")


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_matches_peft(saved, kind):
    folder, oracle = saved[0], saved[1][kind]

    assert gap(folder, folder / kind, oracle, ReferenceKernels()) <= 2e-5
    assert gap(folder, folder / kind, oracle, CpuKernels(2)) <= 5e-3
    assert largest_gap(engine_of(folder, ReferenceKernels()), oracle) > 0.1, "the adapter matters"


def test_triton_matches_peft(saved):
    kernels = backend("triton-fast")

    worst = gap(saved[0], saved[0] / "patterns", saved[1]["patterns"], kernels, prompt=18, steps=2)

    assert worst <= 16 * torch.finfo(kernels.dtype).eps


@pytest.mark.parametrize("format", ["gptq, desc_act", "fp8, blocks", "modelopt, nvfp4"])
def test_an_adapter_on_a_quantised_base_matches_peft_on_the_same_weights_in_floats(tmp_path, format):
    """A CPU keeps adapters in float16, so it and the reference are given one that is rounded already."""
    save_llama(tmp_path, hidden_size=128, intermediate_size=160)
    quantizers.quantize_checkpoint(tmp_path, tmp_path / "floats", *quantizers.FORMATS[format](), ())
    floats = AutoModelForCausalLM.from_pretrained(tmp_path / "floats", dtype=torch.float32)
    oracle = save_adapter(tmp_path / "adapter", floats, spread=0.3)
    engine_on, kernels = partial(engine_of, tmp_path, adapters=[tmp_path / "adapter"]), CpuKernels(1)

    assert gap(tmp_path, tmp_path / "adapter", oracle, ReferenceKernels()) <= 5e-5
    edit_tensors(tmp_path / "adapter", lambda tensors: {name: each.half() for name, each in tensors.items()})
    assert gap_beyond_rounding(engine_on, kernels) <= float_bound(kernels)


def test_an_adapter_follows_the_rescaling_of_keys_for_an_int8_cache(tmp_path):
    model = save_model(tmp_path, "qwen2", dtype=torch.float32)
    model.model.layers[0].self_attn.k_proj.bias.data[7] = 60
    model.save_pretrained(tmp_path)
    oracle = save_adapter(tmp_path / "adapter", model)
    kernels = ReferenceKernels(kv_dtype=torch.int8)
    decoder = Decoder(read_config(tmp_path), Safetensors(tmp_path), kernels)
    kernels.kv_dtype = torch.float32  # The weights are rescaled, and nothing else is rounded.
    assert decoder.shard.layouts[0][1].gains.max() > 4

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("model_oracle.Decoder", lambda *_, **__: decoder)
        assert gap(tmp_path, tmp_path / "adapter", oracle, kernels) <= 1e-4


@pytest.mark.parametrize("room", [None, 2])
def test_company_chunks_cache_hits_preemption_and_paging_change_no_bit(saved, room):
    """The prompts share their start, so a block that crossed from one adapter to another would show."""
    folder, draw = saved[0], random.Random(0)
    folders = [folder / kind for kind in KINDS]
    alone = engine_of(folder, CpuKernels(1), budget=64, adapters=folders, prefix_cache=False)
    crowd = engine_of(folder, CpuKernels(2), 12, 41, blocks=16, swap=100 if room else 0, adapters=folders, room=room)
    requests = [
        Request(
            Key(b"", n),
            (*range(draw.randrange(17, 50)), n),
            draw.randrange(10, 50),
            Sampling(258, seed=n, temperature=1.0, top_logprobs=3),
            scoring=Scoring(15) if n % 5 == 0 else None,
            adapter=draw.choice([None, *alone.adapters]),
        )
        for n in range(30)
    ]

    wanted, got = run_to_end(alone, requests), run_to_end(crowd, requests)

    assert got.preempted
    assert max(got.cached.values()) >= 16
    assert (crowd.runner.adapters.page_ins > len(folders)) == bool(room)
    assert (got.outputs, got.logprobs, got.scores) == (wanted.outputs, wanted.logprobs, wanted.scores)


def test_drafts_change_no_bit_and_max_loras_is_kept(saved):
    folder = saved[0]
    settings = {"lora": tuple(f"a{n}={folder / kind}" for n, kind in enumerate(KINDS)), "max_loras": 2}
    plain, drafting = load(folder, speculation="off", **settings), load(folder, draft_model=str(folder), **settings)
    requests = [
        Request(
            Key(b"", n),
            (1, 2),
            30,
            Sampling(258, n, 1.0, top_logprobs=1),
            speculate=True,
            adapter=plain.adapters.take(Key(b"", n), digest),
        )
        for n, digest in enumerate(sorted(plain.adapters.take_news().adapters.digests.values()))
    ]

    wanted, got = run_to_end(plain.engine, requests), run_to_end(drafting.engine, requests)

    assert drafting.engine.totals.accepted_tokens
    assert (got.outputs, got.logprobs) == (wanted.outputs, wanted.logprobs)
    assert max(sum(step in each for each in wanted.iterations.values()) for step in range(wanted.count)) == 2


def test_a_batch_without_adapters_launches_nothing_for_them(saved, monkeypatch):
    engine = engine_of(saved[0], CpuKernels(1), adapters=[saved[0] / "default"])
    monkeypatch.delattr(CpuKernels, "add_lora")
    monkeypatch.delattr(CpuKernels.__base__, "add_lora")

    assert run_to_end(engine, [Request(Key(b"", 0), (1, 2), 3, Sampling(258))]).outputs[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, r"use_dora true \(DoRA\)"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "experts"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"next_years_config": {"on": True}, "peft_version": "1.0.0"}, "next_years_config.* newer PEFT"),
        ({"feedforward_modules": ["a"], "peft_type": "IA3"}, "IA3"),
        ({"r": 4}, r"lora_A of \[8, 64\].* the rank 4"),
        ({"lora_alpha": "16"}, "no number"),
        ({"lora_alpha": 1e12}, "overflow 16 bits"),
        ({"rank_pattern": {"(": 8}}, "rank_pattern must map"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(copied, settings, message):
    folder, load_it = copied
    edit_json(folder / "adapter_config.json", **settings)

    with pytest.raises(UnsupportedError, match=message):
        load_it()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda all: {name.replace("layers.1", "layers.2"): each for name, each in all.items()}, "layers.2.* no layer"),
        (lambda all: all | {"base_model.model.model.norm.weight": torch.ones(64)}, "norm.weight is not a LoRA matrix"),
        (lambda all: all | {f"{Q_PROJ}.lora_B.weight": torch.ones(96, 8)}, r"\[96, 64\].* another model"),
        (lambda all: all | {f"{Q_PROJ}.lora_B.weight": torch.full((64, 8), torch.nan)}, "finite floats"),
        (lambda all: {name: each for name, each in all.items() if "lora_A" in name}, "only one of"),
        (lambda all: {}, "no tensors"),
    ],
)
def test_tensors_that_match_no_layer_are_an_error(copied, edit, message):
    folder, load_it = copied
    edit_tensors(folder, edit)

    with pytest.raises(UnsupportedError, match=message):
        load_it()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modules_to_save": ["o_proj"]}, "o_proj is saved whole"),
        ({"modules_to_save": ["input_layernorm"]}, "input_layernorm.weight is not"),
        ({"bias": "all"}, r"_proj\.(base_layer\.)?bias is not"),
        ({"lora_bias": True}, "lora_B.bias is not"),
    ],
    ids=str,
)
def test_other_trained_tensors_are_refused_by_name_with_what_to_do(tmp_path, settings, message):
    model = save_llama(tmp_path, attention_bias="bias" in settings)
    save_adapter(tmp_path / "adapter", model, target_modules=["q_proj"], **settings)

    with pytest.raises(UnsupportedError, match=f"{message}.*merge_and_unload"):
        engine_of(tmp_path, ReferenceKernels(), adapters=[tmp_path / "adapter"])


@pytest.mark.parametrize(
    "labels",
    [
        {"unsloth_training_method": "lora", "unsloth_fixed": True},
        {"unsloth_training_method": "qlora", "peft_version": "1.2.0.dev0", "use_rslora": False},
        {"use_gradient_checkpointing": "unsloth", "trainer_config": {"steps": 9}},
        {"bias": "all", "modules_to_save": ["classifier", "score"]},  # The model has none of these.
        {"init_lora_weights": "mica"},
    ],
    ids=str,
)
def test_a_key_that_changes_nothing_in_peft_changes_nothing_here(saved, copied, labels):
    folder, load_it = copied
    digest, tokens = load_it().digest, torch.arange(9)[None]
    edit_json(folder / "adapter_config.json", **labels)

    with warnings.catch_warnings(action="ignore"):
        relabelled = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(saved[0], dtype="float32"), folder)

    assert torch.equal(relabelled(tokens).logits, saved[1]["default"](tokens).logits)
    assert load_it().digest == digest


def test_the_variants_are_known_for_the_version_of_peft_that_is_the_oracle():
    assert tuple(map(int, version("peft").split(".")[:2])) <= KNOWN_PEFT, "list the new version's variants of LoRA"


def test_a_file_that_is_cut_short_or_pickled_is_named(copied):
    folder, load_it = copied
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UnsupportedError, match=r"cannot read .*adapter_model.safetensors"):
        load_it()

    path.rename(path.with_suffix(".bin"))
    with pytest.raises(UnsupportedError, match=r"\.bin file is not read"):
        load_it()


def test_the_digest_follows_what_the_adapter_computes_and_not_how_it_was_saved(copied):
    folder, load_it = copied
    config, first = folder / "adapter_config.json", load_it().digest

    config.write_text(json.dumps({"peft_type": "LORA", "lora_dropout": 0.5, "modules_to_save": []}))
    edit_tensors(folder, lambda all: {name.replace("model.model.", "model."): each for name, each in all.items()})
    assert load_it().digest == first

    edit_json(config, lora_alpha=9)
    assert load_it().digest != first


def test_a_tokenizer_that_is_not_whole_or_is_too_large_is_named(copied):
    folder, load_it = copied
    (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(UnsupportedError, match=r"tokenizer\.json is not a whole JSON object"):
        load_it()

    os.truncate(folder / "tokenizer.json", 1 << 26)
    with pytest.raises(UnsupportedError, match="bytes, but the most is"):
        load_it()
