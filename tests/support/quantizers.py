"""Turns a saved model into a quantised checkpoint with the format's own library, which also says what it then holds."""

import importlib.util
import sys
from functools import cache

import torch
from checkpoints import edit_json, edit_weights
from programs import format_libraries
from safetensors.torch import save_file


def quantize_checkpoint(folder, floats_folder, convert, config, skip=()):
    """`convert` gives a matrix's tensors by suffix, and the floats that they stand for, which go to `floats_folder`."""
    floats = {}

    def edit(tensors):
        floats.update({name: tensor.float() for name, tensor in tensors.items()})
        for name in [name for name in tensors if "_proj.weight" in name and not any(part in name for part in skip)]:
            stored, floats[name] = convert(tensors.pop(name).float() / 2)
            tensors.update({name.replace(".weight", f".{key}"): each.contiguous() for key, each in stored.items()})

    floats_folder.mkdir()
    (floats_folder / "config.json").write_bytes((folder / "config.json").read_bytes())
    edit_weights(folder, edit)
    edit_json(folder / "config.json", quantization_config=config)
    save_file({name: tensor.contiguous() for name, tensor in floats.items()}, floats_folder / "model.safetensors")


def gptq(group, *, desc_act=False, v2=False, sym=False, bits=4):
    """AutoGPTQ packs the matrix, and multiplies the identity by it."""

    def convert(matrix):
        outputs, inputs = matrix.shape
        size = inputs if group < 0 else group
        order = (
            torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
            if desc_act
            else torch.arange(inputs)
        )
        count, middle = -(-inputs // size), 2 ** (bits - 1)
        scales, zeros = (
            (0.01 + 0.01 * torch.rand(outputs, count)).half().float() * 8 / middle,
            middle + (not sym) * torch.randint(-2, 2, (outputs, count)),
        )
        linear, index = torch.nn.Linear(inputs, outputs, bias=False), (order // size).int()
        linear.weight.data = (torch.randint(2 * middle, matrix.shape) - zeros[:, index]) * scales[:, index]
        layer = _module("auto_gptq/nn_modules/qlinear/qlinear_cuda.py").QuantLinear(bits, group, inputs, outputs, False)
        layer.pack(linear, scales, zeros.float(), index)
        stored = {"qweight": layer.qweight, "scales": layer.scales.half(), "g_idx": layer.g_idx}
        # AutoGPTQ knows only the first convention. In the second, each zero point is stored as it is.
        return stored | {"qzeros": layer.qzeros + v2 * 0x11111111}, layer(torch.eye(inputs)).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act, "sym": sym}
    return convert, config | ({"checkpoint_format": "gptq_v2"} if v2 else {})


def awq(group):
    """AutoAWQ reads random words."""

    def convert(matrix):
        outputs, inputs = matrix.shape
        words, zeros = (
            torch.randint(-(2**31), 2**31, (n, outputs // 8), dtype=torch.int32) for n in (inputs, inputs // group)
        )
        scales = (0.01 + 0.01 * torch.rand(inputs // group, outputs)).half()
        floats = _module("awq/utils/packing_utils.py").dequantize_gemm(words, zeros, scales.float(), 4, group)
        return {"qweight": words, "qzeros": zeros, "scales": scales}, floats.T

    return convert, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}


def compressed_tensors(format, **weights):
    """The library compresses the matrix, and decompresses it again."""

    def convert(matrix):
        if (path := str(format_libraries())) not in sys.path:
            sys.path.append(path)
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        (outputs, inputs), (height, width) = (
            matrix.shape,
            weights.get("block_structure", (1, weights.get("group_size"))),
        )
        shapes = {"tensor": (1,), "channel": (outputs, 1)}
        shape = shapes.get(weights["strategy"]) or (-(-outputs // height), -(-inputs // width))
        state = {
            "weight": matrix,
            "weight_scale": (1 + torch.rand(shape)).half().float() / (32 if weights["num_bits"] == 4 else 512),
        }
        if format == "nvfp4-pack-quantized":
            state["weight_scale"] = (100 + 300 * torch.rand(shape)).to(torch.float8_e4m3fn).float()
            state["weight_global_scale"] = 2.0 ** torch.randint(11, 14, [1])
        if not weights.get("symmetric", True):
            state["weight_zero_point"] = torch.randint(-2, 3, shape, dtype=torch.int8)
        compressor, scheme = (
            BaseCompressor.get_value_from_registry(format),
            QuantizationScheme(targets=["Linear"], weights=weights),
        )
        stored = compressor.compress(state, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"].float()

    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return convert, {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def modelopt(algorithm, **settings):
    """ModelOpt is too heavy for every run. Its bytes are compressed-tensors', so these only get its names."""
    convert, _ = FORMATS["nvfp4" if algorithm == "NVFP4" else "fp8, tensors"]()

    def renamed(matrix):
        stored, floats = convert(matrix)
        if algorithm == "NVFP4":
            stored["weight"] = stored.pop("weight_packed")
            stored["weight_scale_2"] = 1 / stored.pop("weight_global_scale")[0]
        else:
            stored["weight_scale"] = stored["weight_scale"][0]
        return stored | {"input_scale": torch.tensor(0.01)}, floats

    return renamed, {"quant_method": "modelopt", "quant_algo": algorithm, **settings}


def fp8_blocks(height, width):
    """transformers quantises the matrix, and dequantises it again."""
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(height, width))
    quantizer = SimpleNamespace(quantization_config=config)

    def convert(matrix):
        stored = {key[2:]: each for key, each in Fp8Quantize(quantizer).convert({"m.weight": matrix}).items()}
        if "weight_scale_inv" not in stored:  # It leaves a matrix of partial blocks in floats.
            return stored, matrix
        return stored, Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)

    return convert, config.to_dict()


@cache
def _module(path):
    """Load one file, since the rest of these packages needs a GPU."""
    spec = importlib.util.spec_from_file_location(path.partition("/")[0] + "_part", format_libraries() / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


INT4, INT8 = ({"type": "int", "num_bits": bits} for bits in (4, 8))
FP4, FP8 = ({"type": "float", "num_bits": bits} for bits in (4, 8))
FORMATS = {
    "gptq": lambda: gptq(64),
    "gptq, whole rows": lambda: gptq(-1),
    "gptq, desc_act": lambda: gptq(64, desc_act=True),
    "gptq v2": lambda: gptq(128, v2=True),
    "gptq, 8 bits, desc_act": lambda: gptq(64, desc_act=True, bits=8),
    "w8a8": lambda: compressed_tensors("int-quantized", **INT8, strategy="channel"),
    "w8a16": lambda: compressed_tensors("pack-quantized", **INT8, strategy="group", group_size=32),
    "nvfp4": lambda: compressed_tensors("nvfp4-pack-quantized", **FP4, strategy="tensor_group", group_size=16),
    "modelopt, nvfp4": lambda: modelopt("NVFP4"),
    "awq": lambda: awq(32),
    "w4a16": lambda: compressed_tensors("pack-quantized", **INT4, strategy="group", group_size=32),
    "w4a16, zeros": lambda: compressed_tensors("pack-quantized", **INT4, strategy="channel", symmetric=False),
    "fp8, tensors": lambda: compressed_tensors("float-quantized", **FP8, strategy="tensor"),
    "fp8, channels": lambda: compressed_tensors("float-quantized", **FP8, strategy="channel"),
    "fp8, partial blocks": lambda: compressed_tensors(
        "float-quantized", **FP8, strategy="block", block_structure=[48, 128]
    ),
    "fp8, blocks": lambda: fp8_blocks(32, 128),
}
