"""The families other than Llama: against transformers on each back end, and as steady as Llama on a CPU."""

import json
import random
import re
import shutil
from copy import deepcopy
from dataclasses import replace
from functools import partial

import fake_model
import pytest
import torch
from checkpoints import edit_json, edit_weights, save_model
from fake_model import run_to_end
from families import (
    DELTA_NET,
    DENSE,
    EXPERTS,
    GEMMA4,
    GEMMA4_SMALL,
    GLM,
    MULTIPLIERS,
    PHI,
    QWEN_EXPERTS,
    QWEN_WINDOW,
    SHARED_KEYS,
    SLIDING_FIRST,
    TYPICAL,
    WINDOW,
    YARN,
    stored_weights,
)
from kernel_backends import backend
from model_oracle import assert_matches, engine_of, largest_gap, limits_of, load, runner_of
from same_rounding import float_bound, gap_beyond_rounding
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.interface import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.simulator.shapes import shape_of
from ropeway.router.text.model_folder import read_model_folder
from ropeway.worker.execution.warm_up import warm_up_every_size
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import FAMILIES, parse_config, read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.layers.mlp import DenseMLP
from ropeway.worker.scheduling.sequence import Request, Sampling

SMALL = "wpe|conv1d|shared_expert_gate|_bias"  # The simulator leaves these out.
_UNEQUAL_MSCALES = {"mscale": 0.7, "mscale_all_dim": 1.2, "llama_4_scaling_beta": 0.0}


@pytest.fixture(scope="module", params=[name for name in FAMILIES if name != "llama"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_model(folder, request.param, **deepcopy(TYPICAL[request.param]))


@pytest.fixture
def without_choice(saved, tmp_path):
    """Every token takes every expert, since with fewer bits a near tie can go another way."""
    if not (experts := read_config(saved[0]).experts):
        return saved
    folder = shutil.copytree(saved[0], tmp_path / "model")
    edit_json(folder / "config.json", num_experts_per_tok=experts.count, top_k_experts=experts.count)
    return folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def test_the_reference_matches_transformers(saved):
    folder, oracle = saved

    assert largest_gap(engine_of(folder, ReferenceKernels()), oracle) <= 2e-5


def test_the_cpu_matches_transformers_at_far_positions(saved):
    assert_matches(*saved, prompt_tokens=3000)


def test_triton_matches_transformers_past_the_window(without_choice):
    (folder, oracle), kernels = without_choice, backend("triton-fast")

    gap = largest_gap(engine_of(folder, kernels, budget=24), oracle, prompt=24, steps=2)

    assert gap <= 16 * torch.finfo(kernels.dtype).eps


def test_int8_weights_give_what_the_same_rounded_weights_give_in_floats(without_choice):
    kernels = backend("cpu", quantize="int8")

    assert gap_beyond_rounding(partial(engine_of, without_choice[0]), kernels) <= float_bound(kernels)


def test_the_eight_bit_formats_stay_close(without_choice):
    folder, oracle = without_choice

    assert 5e-3 < largest_gap(load(folder, quantize="int8", kv_dtype="int8").engine, oracle) < 0.2


@pytest.mark.parametrize("formats", [{}, {"kv_dtype": torch.int8, "quantize": "int8"}], ids=["16 bits", "8 bits"])
def test_company_chunks_cache_hits_and_swaps_change_no_bit(saved, formats):
    draw, sampling = random.Random(0), Sampling(258, temperature=1.0, top_logprobs=5)
    prompts = [(*range(7 * number), *draw.choices(range(256), k=5)) for number in range(9)]
    requests = [Request((b"", n), prompt, 50, replace(sampling, seed=n)) for n, prompt in enumerate(prompts)]

    alone = run_to_end(engine_of(saved[0], CpuKernels(1, **formats), budget=64, prefix_cache=False), requests)
    for swap in (0,) if read_config(saved[0]).delta_net else (0, 100):
        engine = engine_of(saved[0], CpuKernels(2, **formats), slots=9, budget=13, blocks=10, swap=swap)
        squeezed = run_to_end(engine, requests)

        assert squeezed.preempted
        assert max(squeezed.cached.values()) > WINDOW["sliding_window"]
        assert (squeezed.outputs, squeezed.logprobs) == (alone.outputs, alone.logprobs)


def test_a_stream_goes_on_with_the_same_bits_in_another_worker_in_int4(saved):
    request = Request((b"", 0), tuple(range(30)), 40, Sampling(258, temperature=1.0, top_logprobs=2))
    whole = run_to_end(load(saved[0], quantize="int4").engine, [request])

    moved = replace(request, output=tuple(whole.outputs[0][:25]))
    rest = run_to_end(load(saved[0], quantize="int4", max_num_batched_tokens=7).engine, [moved])

    assert (rest.outputs, rest.logprobs[0]) == (whole.outputs, whole.logprobs[0][25:])


def test_the_router_and_the_simulator_read_the_same_model(saved):
    folder, oracle = saved
    matrices = [
        each.numel() for name, each in oracle.named_parameters() if each.ndim > 1 and not re.search(SMALL, name)
    ]

    assert read_model_folder(folder).positions == shape_of(str(folder)).positions == 4096
    assert stored_weights(shape_of(str(folder))) == sum(matrices)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(
            (family, {**TYPICAL[family], "dtype": dtype})
            for family in ("qwen2", "gpt2", "granitemoe", "qwen3_5_text")
            for dtype in (torch.float16, torch.float32)
        ),
        ("mistral", {"sliding_window": None, "head_dim": 32}),
        ("qwen2", WINDOW | {"max_window_layers": 0}),
        ("qwen2", QWEN_WINDOW | {"max_window_layers": 0}),
        ("qwen2", QWEN_WINDOW | SLIDING_FIRST),
        ("qwen3", QWEN_WINDOW | {"max_window_layers": 1, "attention_bias": True}),
        ("gpt2", {"n_inner": 100, "layer_norm_epsilon": 0.1, "tie_word_embeddings": False}),
        ("gpt2", {"activation_function": "gelu_fast", "reorder_and_upcast_attn": True, "max_shard_size": "200KB"}),
        ("granite", MULTIPLIERS | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
        ("granitemoehybrid", MULTIPLIERS | DENSE | {"attention_bias": True}),
        ("granitemoehybrid", MULTIPLIERS | DENSE | EXPERTS),
        ("qwen3_moe", QWEN_EXPERTS | QWEN_WINDOW | {"norm_topk_prob": True}),
        ("phi3", PHI),
        ("gemma3_text", WINDOW | {"head_dim": 16, "num_hidden_layers": 7}),
        ("qwen3_5_text", DELTA_NET | {"attention_bias": True, "layer_types": ["full_attention", "linear_attention"]}),
        ("gemma4_text", GEMMA4 | GEMMA4_SMALL | SHARED_KEYS | {"attention_bias": True, "num_kv_shared_layers": 1}),
        ("ministral3", {"head_dim": 16, "rope_parameters": YARN | _UNEQUAL_MSCALES}),
        ("glm4_moe", GLM | {"n_group": 3, "topk_group": 2, "norm_topk_prob": False, "n_shared_experts": 2}),
    ],
    ids=str,
)
def test_a_checkpoint_matches_transformers(tmp_path, family, settings):
    assert_matches(tmp_path, save_model(tmp_path, family, **settings))


@pytest.mark.parametrize(
    ("family", "edits"),
    [
        ("qwen2", {"layer_types": ..., "use_sliding_window": False, "max_window_layers": 0}),
        ("qwen2", {"layer_types": ...}),
        ("mistral", SLIDING_FIRST | {"head_dim": 16}),
        ("granitemoehybrid", {"layer_types": ["attention"] * 2, "rope_parameters": ..., "rope_theta": 1e7}),
        ("granitemoehybrid", {"layer_types": ..., "layers_block_type": ["attention"] * 2}),
        ("granitemoehybrid", {"position_embedding_type": "nope"}),
        ("gemma4_unified_text", {"per_layer_config": ..., "global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("olmo3", {"rope_parameters": ..., "rope_theta": 500_000, "rope_scaling": YARN | {"attention_factor": 1.2}}),
    ],
    ids=str,
)
def test_a_config_written_another_way_matches_transformers(tmp_path, family, edits):
    save_model(tmp_path, family, **TYPICAL[family])
    edit_json(tmp_path / "config.json", **edits)

    assert_matches(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_that_is_left_out_has_the_value_that_transformers_gives_it(family):
    sizes = {"vocab_size": 9, "hidden_size": 1024, "num_attention_heads": 64, "num_hidden_layers": 30}
    given = sizes | {"intermediate_size": 9, "use_sliding_window": True}
    if family == "granitemoehybrid":
        given |= {"layer_types": ["attention"] * 30, "num_local_experts": 0}

    assert parse_config(given | {"model_type": family}) == parse_config(AutoConfig.for_model(family, **given).to_dict())


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_the_text_model_of_a_checkpoint_with_a_vision_tower_is_served(tmp_path, family, original_format, caplog):
    text = save_model(tmp_path, f"{family}_text", **TYPICAL[f"{family}_text"])
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"depth": 1, "num_heads": 2, "image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model(family, text_config=text.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path, save_original_format=original_format)

    with caplog.at_level("INFO"):
        assert_matches(tmp_path, text)

    assert "Serving text alone" in caplog.text
    assert read_model_folder(tmp_path).positions == 4096


@pytest.mark.parametrize(
    ("family", "settings"), [("mistral", {"sliding_window": None}), ("ministral3", TYPICAL["ministral3"])], ids=str
)
def test_the_text_model_of_mistral_3_is_served(tmp_path, family, settings):
    text = save_model(tmp_path, family, **settings | {"max_position_embeddings": 8192})
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "mistral3", text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=False
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)

    assert_matches(tmp_path, text)
    assert read_config(tmp_path).window == settings["sliding_window"], "a null is not the default of 4,096"


def test_gpt2_loads_without_the_prefix_of_its_names(tmp_path):
    oracle = save_model(tmp_path, "gpt2")
    edit_weights(tmp_path, lambda t: t.update({name.removeprefix("transformer."): t.pop(name) for name in list(t)}))

    assert_matches(tmp_path, oracle)


def test_huge_key_biases_spoil_neither_the_float16_cache_nor_the_int8_one(tmp_path):
    """As in Qwen2.5, they lie in the channels that rotate slowest."""
    save_model(tmp_path, "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})

    def enlarge(tensors):
        at = "model.layers.0.self_attn"
        tensors[f"{at}.k_proj.bias"][[7, 30]] = torch.tensor([300.0, -120.0]).bfloat16()
        tensors[f"{at}.q_proj.weight"].view(8, 8, -1)[:, 6:] /= 64

    edit_weights(tmp_path, enlarge)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)

    assert largest_gap(load(tmp_path).engine, oracle) < 0.02
    assert largest_gap(load(tmp_path, kv_dtype="int8").engine, oracle) < 0.3, "it is over 2 unless keys are balanced"


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "qwen3_5_text", "olmo2"])
def test_huge_gains_of_a_key_norm_do_not_spoil_an_int8_cache(tmp_path, family):
    """The queries' gains undo them, so the model is the same. Only a model that has them gets a new fingerprint."""
    oracle = save_model(tmp_path, family, dtype=torch.float32, **TYPICAL[family])
    offset = read_config(tmp_path).norm_offset
    head_dim = read_config(tmp_path).head_dim
    pair = [1, 1 + read_config(tmp_path).rope.width(head_dim) // 2]

    def enlarge(tensors):
        for name, factor in ("k_norm", 60), ("q_norm", 1 / 60):
            gains = tensors[f"model.layers.1.self_attn.{name}.weight"].view(-1, head_dim)
            gains[:, pair] = (gains[:, pair] + offset) * factor - offset

    def is_balanced():
        weights = [Safetensors(tmp_path), Safetensors(tmp_path)]
        for each, kv_dtype in zip(weights, (torch.int8, torch.float16), strict=True):
            Decoder(read_config(tmp_path), each, ReferenceKernels(kv_dtype=kv_dtype))
        return weights[0].digest() != weights[1].digest()

    usual = largest_gap(load(tmp_path, kv_dtype="int8").engine, oracle)
    assert not is_balanced()
    edit_weights(tmp_path, enlarge)

    assert largest_gap(load(tmp_path, kv_dtype="int8").engine, oracle) < 2 * usual
    assert is_balanced()


def test_layers_that_read_balanced_keys_balance_their_queries_too(tmp_path):
    oracle = save_model(tmp_path, "gemma4_text", dtype=torch.float32, **GEMMA4 | GEMMA4_SMALL | SHARED_KEYS)
    usual = largest_gap(load(tmp_path, kv_dtype="int8").engine, oracle)

    def enlarge(tensors):
        for layer, name, factor in (1, "k_norm", 60), (1, "q_norm", 1 / 60), (3, "q_norm", 1 / 60):
            tensors[f"model.layers.{layer}.self_attn.{name}.weight"][[1, 17]] *= factor

    edit_weights(tmp_path, enlarge)

    assert largest_gap(load(tmp_path, kv_dtype="int8").engine, oracle) < 2 * usual


@pytest.mark.parametrize("padded", [False, True])
def test_layers_that_store_no_keys_run_only_for_the_rows_that_sample(tmp_path, monkeypatch, padded):
    oracle = save_model(tmp_path, "gemma4_text", **GEMMA4 | GEMMA4_SMALL | SHARED_KEYS)
    model = Decoder(read_config(tmp_path), Safetensors(tmp_path), ReferenceKernels())
    limits = limits_of(model.config, slots=2, budget=32)
    rows, run = [], DenseMLP.__call__
    monkeypatch.setattr(DenseMLP, "__call__", lambda mlp, x, lora: rows.append(len(x)) or run(mlp, x, lora))

    gap = largest_gap(fake_model.engine_of(limits, runner_of(model, limits, padded)), oracle, prompt=50, steps=1)

    assert gap <= 2e-5
    assert sum(count >= 18 for count in rows) == 2  # In each of two chunks, only the first layer has every row.


def test_the_warm_up_gives_layers_that_store_no_keys_every_size_that_scoring_can(tmp_path, monkeypatch):
    save_model(tmp_path, "gemma4_text", **GEMMA4 | GEMMA4_SMALL | SHARED_KEYS)
    model = Decoder(read_config(tmp_path), Safetensors(tmp_path), ReferenceKernels())
    rows, run = {}, DenseMLP.__call__
    monkeypatch.setattr(
        DenseMLP, "__call__", lambda mlp, x, lora: rows.setdefault(id(mlp), set()).add(len(x)) or run(mlp, x, lora)
    )

    warm_up_every_size(runner_of(model, limits_of(model.config, slots=2, budget=16)))

    assert list(rows.values()) == [{1, 2, 4, 8, 16}] * 4


def test_float32_weights_are_not_rounded_on_a_cpu(tmp_path):
    """Any 16-bit format would hold both embeddings as the same numbers."""
    save_model(tmp_path, "gpt2", dtype=torch.float32)
    table = "transformer.wte.weight"
    edit_weights(tmp_path, lambda t: t[table].copy_(t[table].bfloat16()))
    request = Request((b"", 0), (1, 2, 3), 1, Sampling(258, top_logprobs=5))
    before = run_to_end(load(tmp_path).engine, [request])
    edit_weights(tmp_path, lambda t: t[table].mul_(1 + 2**-14))

    assert run_to_end(load(tmp_path).engine, [request]).logprobs != before.logprobs


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("mistral", {"architectures": ["MixtralForCausalLM"]}, "MixtralForCausalLM"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 32}, "the model has no sliding window"),
        ("qwen2", {"layer_types": ["full_attention"]}, "for each of 32 layers"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen3", {"layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ("qwen3", {"model_type": "qwen3_next"}, "qwen3_next"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
        ("gemma3_text", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.01}}, "partial_rotary_factor"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "linear_num_key_heads is 5"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 7}, "n_head is 7"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier is 0"),
        ("granite", {"logits_scaling": 1e30}, "logits_scaling"),
        ("granitemoehybrid", {"layer_types": None}, "32 of 32 layers are Mamba"),
        ("granitemoehybrid", {"layer_types": ["attention"] * 31 + ["mamba"]}, "1 of 32 layers are Mamba"),
        ("granitemoehybrid", {"layer_types": ["attention"]}, "for each of 32 layers"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 26}, "num_kv_shared_layers is 26"),
        ("gemma4_text", {"per_layer_config": {"05": {"sliding_window": 9}}}, "per_layer_config"),
        ("gemma4_text", {"rope_parameters": {"rope_theta": 9}}, "for each type of layer"),
        ("glm4_moe", {"head_dim": 128, "n_group": 5}, "n_group is 5"),
        ("glm4_moe", {"head_dim": 128, "n_group": 32, "topk_group": 1}, "topk_group is 1"),
        *((family, {}, "with latent attention") for family in ("deepseek_v3", "glm4_moe_lite", "minicpm3")),
        ("mistral3", {"text_config": {"model_type": "mistral4", "kv_lora_rank": 256}}, "mistral4, .*latent attention"),
        *((family, {}, "with Mamba layers") for family in ("mamba2", "jamba", "falcon_h1", "nemotron_h")),
        *((family, {}, "with audio") for family in ("whisper", "voxtral", "qwen2_5_omni")),
        *((family, {}, "with video") for family in ("videomae", "llava_next_video")),
        ("qwen2_5_vl", {}, 'model_type is "qwen2_5_vl"; supported'),
    ],
)
def test_an_unsupported_config_fails_by_name(tmp_path, family, change, named):
    (tmp_path / "config.json").write_text(json.dumps(AutoConfig.for_model(family).to_dict() | change))

    with pytest.raises(UnsupportedError, match=named):
        load(tmp_path)
