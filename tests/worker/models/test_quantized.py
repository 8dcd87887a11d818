"""Checkpoints that are quantised already, against transformers on the floats that the format's library reads."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import quantizers
import torch
from checkpoints import edit_json, edit_weights, save_model
from families import GEMMA4, GEMMA4_EXPERTS, GEMMA4_SMALL
from kernel_backends import backend
from model_oracle import engine_of, largest_gap, load
from quantizers import FORMATS, INT8, compressed_tensors, gptq, modelopt
from same_rounding import float_bound, gap_beyond_rounding, highest_logprobs
from transformers import AutoModelForCausalLM

from ropeway.hub.download import model_folder
from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.worker.models.config import parse_config

SIZES = {"hidden_size": 128, "intermediate_size": 160}  # The second is no multiple of most groups.
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128, "head_dim": 32}


def quantized(tmp_path, format, family="llama", skip=(), **settings):
    """Returns the checkpoint's folder, and transformers' model of the same weights in floats."""
    folder, floats = tmp_path / "quantized", tmp_path / "floats"
    save_model(folder, family, **SIZES | settings)
    convert, config = FORMATS[format]() if isinstance(format, str) else format
    quantizers.quantize_checkpoint(folder, floats, convert, config, skip)
    return folder, AutoModelForCausalLM.from_pretrained(floats, dtype=torch.float32)


class BalancedButUnrounded(ReferenceKernels):
    """Has a model rescale its keys for an int8 cache, and then keeps them as floats, so that only a fault shows."""

    def __init__(self):
        super().__init__(kv_dtype=torch.int8)

    def allocate(self, shape, dtype):
        return super().allocate(shape, torch.float32 if dtype == torch.int8 else dtype)

    def self_attention(self, qkv, rotary, cache, *rest):
        return super().self_attention(qkv, rotary, replace(cache, key_scales=None, value_scales=None), *rest)


def reference_gap(folder, oracle):
    return largest_gap(engine_of(folder, ReferenceKernels()), oracle)


@pytest.mark.parametrize("format", FORMATS)
def test_a_checkpoint_matches_the_same_weights_in_floats(tmp_path, format):
    folder, oracle = quantized(tmp_path, format)
    kernels = backend("cpu")

    assert reference_gap(folder, oracle) <= 5e-5
    assert gap_beyond_rounding(partial(engine_of, folder), kernels) <= float_bound(kernels)
    assert torch.equal(highest_logprobs(load(folder).engine), highest_logprobs(engine_of(folder, kernels)))


def ministral_fp8():
    """Each matrix has one scale in bfloat16, of no dimensions, and another for its inputs."""

    def convert(matrix):
        scale = (matrix.abs().max() / 440).bfloat16()
        values = (matrix / scale).to(torch.float8_e4m3fn)
        return {"weight": values, "weight_scale_inv": scale, "activation_scale": scale * 9}, values.float() * scale

    return convert, {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}


@pytest.mark.parametrize(
    "format",
    [
        lambda: gptq(-1, sym=True, bits=8),
        lambda: compressed_tensors("int-quantized", **INT8, strategy="tensor", symmetric=False),
        lambda: compressed_tensors("pack-quantized", **INT8, strategy="channel", symmetric=False),
        lambda: modelopt("FP8"),
        ministral_fp8,
    ],
    ids=["symmetric rows", "one scale", "packed zeros", "modelopt's fp8", "ministral's fp8"],
)
def test_other_forms_of_8_bits_match_on_the_reference(tmp_path, format):
    assert reference_gap(*quantized(tmp_path, format(), num_hidden_layers=1)) <= 5e-5


@pytest.mark.parametrize("format", ["gptq, desc_act", "fp8, blocks", "modelopt, nvfp4"])
def test_quantised_experts_match_on_the_reference_and_in_triton(tmp_path, format):
    folder, oracle = quantized(tmp_path, format, "qwen3_moe", **EXPERTS, num_hidden_layers=1)
    kernels = backend("triton-fast")

    assert reference_gap(folder, oracle) <= 5e-5
    assert gap_beyond_rounding(partial(engine_of, folder), kernels, prompt_tokens=5, steps=1) <= float_bound(kernels)


def gemma_with_experts(tmp_path, store):
    """`store` gives the tensors that stand for one of all the experts' matrices, and the floats that they hold."""
    folder, floats = tmp_path / "quantized", tmp_path / "floats"
    settings = GEMMA4 | GEMMA4_SMALL | GEMMA4_EXPERTS | {"moe_intermediate_size": 128, "top_k_experts": 5}
    save_model(folder, "gemma4_text", **settings, hidden_size=256, num_hidden_layers=1)
    shutil.copytree(folder, floats)
    restored = {}

    def edit(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            stored, restored[name] = store(name, tensors.pop(name).float())
            tensors.update(stored)

    edit_weights(folder, edit)
    edit_weights(floats, lambda tensors: tensors.update(restored))
    return folder, AutoModelForCausalLM.from_pretrained(floats, dtype=torch.float32)


@pytest.mark.parametrize("module", ["experts", "moe.experts"])
def test_gemma_4_s_experts_are_found_where_each_tool_puts_them(tmp_path, module):
    convert, config = modelopt("NVFP4")

    def store(name, experts):
        layer, _, fused = name.partition("experts.")
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        stored = {}
        for number, expert in enumerate(experts):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors, matrix[:] = convert(matrix)
                stored |= {f"{layer}{module}.{number}.{part}.{key}": each for key, each in tensors.items()}
        return stored, experts

    folder, oracle = gemma_with_experts(tmp_path, store)
    edit_json(folder / "config.json", quantization_config=config)

    assert reference_gap(folder, oracle) <= 5e-5


def test_fp8_experts_may_be_in_one_tensor_as_transformers_quantises_them(tmp_path):
    convert, config = quantizers.fp8_blocks(128, 128)

    def store(name, experts):
        tensors, floats = convert(experts)
        return {name: tensors["weight"], f"{name}_scale_inv": tensors["weight_scale_inv"]}, floats

    folder, oracle = gemma_with_experts(tmp_path, store)
    edit_json(folder / "config.json", quantization_config=config)

    assert reference_gap(folder, oracle) <= 5e-5


@pytest.mark.parametrize(("name", "format", "factor"), [("cpu", "gptq", 1.002), ("triton-fast", "fp8, blocks", 1.02)])
def test_scales_that_are_off_by_less_than_the_rounding_of_activations_are_noticed(tmp_path, name, format, factor):
    """The first factor is what keeping the scales in bfloat16 could do. The second is a third of an fp8 rounding."""
    folder, _ = quantized(tmp_path, format, num_hidden_layers=1)
    kernels = backend(name)
    pack = kernels.pack

    def pack_wrongly(weight, bias=None):
        if getattr(weight, "scales", None) is not None:
            weight = replace(weight, scales=weight.scales * factor)
        return pack(weight, bias)

    kernels.pack = pack_wrongly

    assert gap_beyond_rounding(partial(engine_of, folder), kernels, prompt_tokens=5, steps=1) > float_bound(kernels)


def test_layers_and_parts_of_a_stack_may_be_left_in_floats(tmp_path, caplog):
    folder, oracle = quantized(tmp_path, "gptq", skip=["layers.0.mlp", "layers.1.self_attn.k_proj"])

    assert reference_gap(folder, oracle) <= 5e-5
    assert caplog.text.count("differ in format, so they are kept as floats") == 1


@pytest.mark.parametrize("format", ["fp8, channels", "nvfp4"])
@pytest.mark.parametrize(
    ("family", "settings"), [("phi3", {"pad_token_id": 0, "partial_rotary_factor": 0.5}), ("qwen2", {})]
)
def test_quantised_rows_can_be_reordered_and_rescaled(tmp_path, format, family, settings):
    """A partial rotation reorders them, and key biases rescale them for an int8 cache."""
    folder, oracle = quantized(tmp_path, format, family, **settings)

    assert reference_gap(folder, oracle) <= 5e-5
    assert largest_gap(engine_of(folder, BalancedButUnrounded()), oracle) <= 5e-5


def test_the_older_status_of_a_compressed_checkpoint_is_accepted(tiny):
    config = FORMATS["fp8, tensors"]()[1] | {"format": "naive-quantized", "quantization_status": "frozen"}
    settings = json.loads((tiny / "config.json").read_text()) | {"quantization_config": config}

    assert parse_config(settings).quantization.format == "fp8"


def test_the_convention_for_zero_points_is_part_of_the_fingerprint(tmp_path):
    folder, _ = quantized(tmp_path, "gptq v2")
    before = load(folder).fingerprint
    edit_json(folder / "config.json", quantization_config=gptq(128)[1])

    assert load(folder).fingerprint != before


@pytest.mark.parametrize(("stored", "label"), [(7, "gptq"), (8, "gptq"), (7, "gptq_v2"), (8, "gptq_v2")])
def test_a_symmetric_zero_point_is_8_whatever_is_stored(tmp_path, stored, label):
    """Only a checkpoint whose zeros contradict its label has other answers with `sym`, and so another fingerprint."""
    convert, config = gptq(64, sym=True, v2=stored == 8)
    config = {key: value for key, value in config.items() if key != "checkpoint_format"} | {"format": label}
    folder, oracle = quantized(tmp_path, (convert, config))

    assert reference_gap(folder, oracle) <= 5e-5
    symmetric = load(folder).fingerprint
    edit_json(folder / "config.json", quantization_config=config | {"sym": False})
    assert (load(folder).fingerprint == symmetric) == ((stored == 8) == (label == "gptq_v2"))


@pytest.mark.parametrize(("key", "modules"), [("dynamic", "+:.*down_proj"), ("extra_config", ".*down_proj")])
def test_some_modules_may_have_their_own_symmetry_and_groups(tmp_path, key, modules):
    """GPTQModel lists them under `dynamic`, and AutoRound under `extra_config`."""
    (usual, config), (own, _) = gptq(64, sym=True), gptq(32)
    rules = {key: {modules: {"sym": False, "group_size": 32}}}

    def convert(matrix):
        return (own if matrix.shape[1] == SIZES["intermediate_size"] else usual)(matrix)

    assert reference_gap(*quantized(tmp_path, (convert, config | rules))) <= 5e-5


@pytest.mark.parametrize(
    ("format", "tensor", "damage", "message"),
    [
        ("gptq", "g_idx", lambda tensor: tensor.zero_(), "g_idx does not put the inputs into groups of 64"),
        ("gptq", "scales", lambda tensor: tensor[:1], r"scales has the shape \[1, 128\]"),
        ("nvfp4", "weight_scale", lambda tensor: (-tensor.float()).to(tensor.dtype), "NaN or a negative number"),
        ("awq", "qweight", lambda tensor: tensor.float(), "qweight is torch.float32"),
        ("fp8, channels", "weight", lambda tensor: (tensor.float() / 0).mul(0).to(tensor.dtype), "weight holds NaN"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, format, tensor, damage, message):
    folder, _ = quantized(tmp_path, format)
    name = f"model.layers.0.self_attn.q_proj.{tensor}"
    edit_weights(folder, lambda tensors: tensors.update({name: damage(tensors[name])}))

    with pytest.raises(UnsupportedError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "gptq", "bits": 3}, "3-bit GPTQ"),
        ({"quant_method": "gptq", "group_size": 16}, "group_size of 16"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, r"\[32, 32\]"),
        ({"quant_method": "awq", "bits": 8}, "8-bit AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "MXFP8"),
        (compressed_tensors("mxfp8-quantized")[1], "mxfp8-quantized"),
        (compressed_tensors("pack-quantized", num_bits=6)[1], "6-bit int weights"),
        (compressed_tensors("pack-quantized")[1] | {"transform_config": {"config_groups": {"u": {}}}}, "transform"),
    ],
    ids=str,
)
def test_another_format_is_refused_by_name_with_what_to_use(tiny, config, named):
    settings = json.loads((tiny / "config.json").read_text()) | {"quantization_config": config}

    with pytest.raises(UnsupportedError, match=f"{named}.* Use a GPTQ"):
        parse_config(settings)


@pytest.mark.parametrize("given", ["model.GGUF", "."])
def test_gguf_is_refused_by_name_with_what_to_use(tmp_path, given):
    (tmp_path / "model.GGUF").touch()

    with pytest.raises(Exception, match=r"GGUF is not supported.*--quantize int4"):
        model_folder(str(tmp_path / given), text=True, weights=True)
