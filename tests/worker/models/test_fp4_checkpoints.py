"""gpt-oss's MXFP4 experts and ModelOpt's checkpoints, against transformers on the floats that their libraries read."""

import json
import shutil
from functools import partial

import pytest
import quantizers
import torch
from checkpoints import edit_json, edit_weights, save_model
from families import TYPICAL
from kernel_backends import backend
from model_oracle import engine_of, largest_gap, load
from published import published
from safetensors.torch import load_file
from same_rounding import float_bound, gap_beyond_rounding, highest_logprobs
from thread_ranks import on_ranks
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.simulator.shapes import shape_of
from ropeway.loadtest.simulator.weight_bytes import model_bytes, weight_bytes
from ropeway.worker.models.config import read_config

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}


def oracle_of(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def stored_bytes(folder):
    return sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())


def write_modelopt_config(folder, **quantization):
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """Like the real one's, its widths are no multiple of 128. Every token takes every expert, so none is near a tie."""
    folder, floats = tmp_path_factory.mktemp("mxfp4"), tmp_path_factory.mktemp("floats")
    settings = TYPICAL["gpt_oss"] | {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 1}
    save_model(folder, "gpt_oss", **settings | {"num_experts_per_tok": 5, "layer_types": ["sliding_attention"]})
    shutil.copytree(folder, floats, dirs_exist_ok=True)
    restored = {}

    def pack(tensors):
        for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            restored[name] = convert_moe_packed_tensors(blocks, scales)

    edit_weights(folder, pack)
    edit_weights(floats, lambda tensors: tensors.update(restored))
    edit_json(folder / "config.json", quantization_config=MXFP4)
    return folder, oracle_of(floats)


def test_mxfp4_experts_match_the_same_weights_in_floats_on_every_back_end(gpt_oss):
    folder, oracle = gpt_oss

    assert largest_gap(engine_of(folder, ReferenceKernels()), oracle) <= 5e-5
    for kernels in backend("cpu"), backend("triton-fast"):
        gap = gap_beyond_rounding(partial(engine_of, folder), kernels, prompt_tokens=5, steps=1)
        assert gap <= float_bound(kernels)


def test_mxfp4_experts_pass_the_kernel_check_and_are_split_in_both_forms(gpt_oss):
    folder, oracle = gpt_oss

    def summed(ranks):
        return largest_gap(engine_of(folder, ReferenceKernels(), ranks=ranks), oracle)

    def gathered(ranks):
        return highest_logprobs(engine_of(folder, CpuKernels(1), ranks=ranks))

    assert max(on_ranks(2, summed, one_at_a_time=True)) <= 2e-4
    assert torch.equal(on_ranks(2, gathered)[0], highest_logprobs(load(folder).engine))


def test_an_mxfp4_scale_that_is_nan_is_named(gpt_oss, tmp_path):
    shutil.copytree(gpt_oss[0], tmp_path, dirs_exist_ok=True)
    edit_weights(tmp_path, lambda tensors: tensors["model.layers.0.mlp.experts.down_proj_scales"][1, 2].fill_(255))

    with pytest.raises(UnsupportedError, match="down_proj_scales holds NaN"):
        engine_of(tmp_path, ReferenceKernels())


def test_the_estimate_of_gpt_oss_s_memory_counts_only_its_experts_as_packed(gpt_oss):
    folder, _ = gpt_oss

    assert model_bytes(shape_of(str(folder)), None) == pytest.approx(stored_bytes(folder), rel=0.03)


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8"])
def test_a_checkpoint_that_only_modelopt_s_own_file_describes_is_served_and_sized(tmp_path, algorithm):
    folder, floats = tmp_path / "quantized", tmp_path / "floats"
    save_model(folder, "llama", hidden_size=128, intermediate_size=160)
    skipped = ["layers.0.self_attn", "layers.1.mlp"]
    quantizers.quantize_checkpoint(folder, floats, quantizers.modelopt(algorithm)[0], None, skipped)
    excluded = ["lm_head", "model.layers.0.self_attn*", "model.layers.1.mlp.down_proj", "model.layers.1.mlp.*_proj"]
    write_modelopt_config(folder, quant_algo=algorithm, kv_cache_quant_algo="FP8", exclude_modules=excluded)

    assert largest_gap(engine_of(folder, ReferenceKernels()), oracle_of(floats)) <= 5e-5
    assert model_bytes(shape_of(str(folder)), None) == pytest.approx(stored_bytes(folder), rel=0.02)


@pytest.mark.parametrize(
    ("model", "own_file", "layers", "experts"),
    [
        ("gpt-oss-20b", None, 16, 4.25),
        ("Gemma-4-31B-IT-NVFP4", None, pytest.approx(7.9, abs=0.1), 0),  # Its attention, 29% of a layer, is in floats.
        ("Gemma-4-26B-A4B-NVFP4", None, 16, 4.5),
        ("Llama-3.1-70B-Instruct", "Llama-3.1-70B-Instruct-FP8", 8.25, 0),
    ],
)
def test_published_configs_give_the_bits_of_each_weight(tmp_path, model, own_file, layers, experts):
    (tmp_path / "config.json").write_text(json.dumps(published("configs", model)))
    if own_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(published("modelopt", own_file)))

    assert [8 * each for each in weight_bytes(shape_of(str(tmp_path)), None)] == [layers, experts, 16]


def test_gemma_4_s_experts_are_not_sized_as_part_of_an_mlp_that_is_left_in_floats(tmp_path):
    AutoConfig.for_model("gemma4_text", **TYPICAL["gemma4_text"]).save_pretrained(tmp_path)
    write_modelopt_config(tmp_path, quant_algo="NVFP4", exclude_modules=["*.mlp*", "*.self_attn*"])

    assert weight_bytes(shape_of(str(tmp_path)), None) == (2, 4.5 / 8, 2)


def test_each_module_of_mixed_precision_is_sized_in_its_own_format(tmp_path):
    save_model(tmp_path, "qwen3_moe", **TYPICAL["qwen3_moe"])
    experts = {f"model.layers.{layer}.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16} for layer in range(9)}
    write_modelopt_config(tmp_path, quant_algo="MIXED_PRECISION", quantized_layers=experts)

    assert weight_bytes(shape_of(str(tmp_path)), None) == (2, 4.5 / 8, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"quantization": {"quant_algo": "W4A8_AWQ"}}', '^hf_quant_config.json has quant_algo "W4A8_AWQ"'),
        (
            '{"quantization": {"quant_algo": "FP8", "exclude_modules": 1}}',
            "^hf_quant_config.json: exclude_modules is 1",
        ),
        ('{"quantization": ', "cannot read .*hf_quant_config.json"),
    ],
)
def test_a_fault_in_modelopt_s_own_file_is_named(tiny, tmp_path, text, message):
    shutil.copy(tiny / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(text)

    with pytest.raises(UnsupportedError, match=message):
        read_config(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "recipe", ["FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "NVFP4_DEFAULT"]
)
def test_what_modelopt_itself_exports_matches_the_floats_that_it_reads(tmp_path, recipe):
    """It runs only where nvidia-modelopt is installed."""
    library = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    floats, folder = tmp_path / "floats", tmp_path / "exported"
    save_model(floats, "llama", hidden_size=256, intermediate_size=384, dtype=torch.float32)
    model = library.quantize(
        oracle_of(floats), getattr(library, f"{recipe}_CFG"), lambda model: model(torch.arange(64)[None])
    )
    export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(folder / "model.safetensors")

    def restore(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            packed, scale = (tensors[name].shape, torch.float32, stored[name]), stored[f"{name}_scale"]
            if "NVFP4" in recipe:
                scales = {"scale": scale, "double_scale": stored[f"{name}_scale_2"], "block_sizes": {-1: 16}}
                tensors[name] = NVFP4QTensor(*packed).dequantize(**scales)
            elif "BLOCKWISE" in recipe:
                scale = scale.view(len(scale), -1)
                tensors[name] = FP8QTensor(*packed).dequantize(scale=scale, block_sizes={-1: 128, -2: 128})
            else:
                tensors[name] = FP8QTensor(*packed).dequantize(scale=scale.view(-1, 1))

    edit_weights(floats, restore)

    assert largest_gap(engine_of(folder, ReferenceKernels()), oracle_of(floats)) <= 5e-5
    described_twice = read_config(folder)
    edit_json(folder / "config.json", quantization_config=None)
    assert read_config(folder) == described_twice
