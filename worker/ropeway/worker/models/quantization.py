"""Reads the `quantization_config`, or ModelOpt's own file, of a checkpoint that is quantised already."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.loading.checkpoint_files import MODELOPT_CONFIG
from ropeway.worker.loading.json_file import read_json
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.models.values import Settings, flag, listed, size, table

_ADVICE = (
    "Use a GPTQ, AWQ or compressed-tensors checkpoint of 4 or 8 bits, one in FP8, NVFP4 or MXFP4, "
    "or the 16-bit one with --quantize int4 or fp8"
)
_SOURCE = "config.json: quantization_config"
_NARROWEST_FIRST = ("int4", "nvfp4", "int8", "fp8", "uint8")
_NV_GROUP, _MX_GROUP = 16, 32
_MODELOPT_FORMATS = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}
_MODELOPT_BLOCK = (128, 128)
_GROUP_MULTIPLE = 32
_FP8_BLOCK_MULTIPLE = 128
_FLOATS = ("BF16", "F16", "F32")
_BUFFERS = (".bias", ".position_ids")  # Older checkpoints store attention's mask and the positions as integers.
_OWN_SCALES = (".router.scale", ".per_expert_scale", ".std_scale")  # These are parameters of Gemma 4.


class UnsupportedFormat(UnsupportedError):
    """The config names a way of storing weights that cannot be read. That does not matter if they are plain floats."""


def are_plain_floats(formats: Iterable[tuple[str, str]]) -> bool:
    """Given each tensor's name and format, return whether there are some, and none is a quantiser's work."""
    found = False
    for name, format in formats:
        is_quantisers = "scale" in name and not name.endswith(_OWN_SCALES)
        if is_quantisers or not (format in _FLOATS or name.endswith(_BUFFERS)):
            return False
        found = True
    return found


def with_modelopt_config(given: Settings, folder: Path) -> Settings:
    """Return config.json's settings. If they name no format, add the one that ModelOpt wrote to a file of its own."""
    own = given.get("quantization_config")
    names_format = isinstance(own, dict) and own and ("quant_algo" in own or own.get("quant_method") != "modelopt")
    if names_format or not (folder / MODELOPT_CONFIG).exists():
        return given
    whole = read_json(folder / MODELOPT_CONFIG)
    try:
        stored = {**(table(whole, "quantization") or whole), "quant_method": "modelopt"}
        _modelopt(stored)
    except UnsupportedError as error:
        problem = str(error).removeprefix(_SOURCE).removeprefix("config.json")
        raise type(error)(MODELOPT_CONFIG + problem) from None
    return {**given, "quantization_config": stored}


def read_quantization(settings: Settings) -> Quantization | None:
    given = table(settings, "quantization_config")
    if not given:
        return None
    method = str(given.get("quant_method")).lower()
    if method == "modelopt" or "quant_algo" in given:  # Its earlier releases name no method.
        return _modelopt(given)
    if method == "mxfp4":
        return Quantization(method, "mxfp4", (_MX_GROUP,), exceptions=_in_floats(given))
    if method == "gptq":
        return _gptq(given)
    if method == "awq":
        return _awq(given)
    if method == "compressed-tensors":
        return _compressed_tensors(given)
    if method in ("fp8", "fbgemm_fp8"):
        _allow(given, "fmt", "e4m3")
        _allow(given, "scale_fmt", "float")
        return Quantization("fp8", "fp8", fp8_block=_block(given, "weight_block_size"), exceptions=_in_floats(given))
    # BitNet rounds its floats as it runs.
    _refuse(f"the method {method}", UnsupportedError if method == "bitnet" else UnsupportedFormat)


def _gptq(given: Settings) -> Quantization:
    _require_bits(given, "GPTQ", 4, 8)
    _allow(given, "pack_dtype", "int32")
    _allow(given, "is_marlin_format", False)
    key = "checkpoint_format" if "checkpoint_format" in given else "format"
    _allow(given, key, "gptq", "gptq_v2")
    ordered = bool(given.get("desc_act")) and not given.get("static_groups")
    rules = _module_rules(given)
    own_groups = (_group(rule) for rule in rules if rule.get("bits", 4) in (4, 8) and "group_size" in rule)
    groups = tuple(dict.fromkeys([_group(given), *own_groups]))
    symmetric = flag(given, "sym") and all(flag(rule, "sym", True) for rule in rules)
    method, format = str(given.get(key, "gptq")).lower(), _integer_format(given.get("bits", 4), groups[0], symmetric)
    return Quantization(method, format, groups, activation_order=ordered, symmetric=symmetric)


def _module_rules(given: Settings) -> list[Settings]:
    """Return the settings that GPTQModel or AutoRound gives some modules. Their tensors show which have which."""
    tables = [table(given, "dynamic"), table(given, "extra_config")]
    return [table(rules, name) for rules in tables for name in rules if isinstance(rules[name], dict)]


def _awq(given: Settings) -> Quantization:
    _require_bits(given, "AWQ", 4)
    for key in ("version", "format"):
        _allow(given, key, "gemm")
    _allow(given, "zero_point", True)
    return Quantization("awq", "int4", (_group(given),), exceptions=_in_floats(given))


def _compressed_tensors(given: Settings) -> Quantization | None:
    """Scales for activations and for the KV cache are not read: those are scaled for each token here."""
    if table(table(given, "transform_config"), "config_groups"):
        _refuse("a transform_config", UnsupportedError)
    packings = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized"
    _allow(given, "format", *packings, "mixed-precision", "dense")
    _allow(table(given, "sparsity_config"), "format", "dense")
    formats, groups, blocks = set(), set(), set()
    ordered = False
    schemes = table(given, "config_groups")
    for name in schemes:
        scheme = table(schemes, name)
        weights = table(scheme, "weights")
        if not weights:
            continue
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        if (kind, bits) == ("float", 8):
            _allow(weights, "strategy", "tensor", "channel", "block")
            _allow(weights, "symmetric", True)
            blocks.add(_block(weights, "block_structure"))
            formats.add("fp8")
        elif (kind, bits) == ("float", 4):
            _allow(weights, "group_size", _NV_GROUP)
            _allow(weights, "symmetric", True)
            groups.add(_NV_GROUP)
            formats.add("nvfp4")
        elif kind == "int" and bits in (4, 8):
            _allow(weights, "strategy", "group", "channel", "tensor")
            group = 0 if weights.get("strategy") in ("channel", "tensor") else _group(weights)
            groups.add(group)
            formats.add(_integer_format(bits, group, flag(weights, "symmetric", True)))
            ordered |= str(weights.get("actorder")).lower() in ("true", "group", "dynamic")
        else:
            _refuse(f"{bits}-bit {kind} weights")
    if not formats:
        return None
    if given.get("format") == "dense":
        _refuse('format "dense", in which the weights are not yet rounded', UnsupportedError)
    if len(blocks - {None}) > 1:
        _refuse("FP8 blocks of several sizes")
    block = next(iter(blocks - {None}), None)
    format = min(formats, key=_NARROWEST_FIRST.index)
    sizes = tuple(sorted(groups))
    return Quantization("compressed-tensors", format, sizes, block, ordered, exceptions=_in_floats(given))


def _modelopt(given: Settings) -> Quantization | None:
    """Its AWQ and SVD forms are refused, since they also change each layer's inputs."""
    if given.get("quant_algo") is None:  # Only the KV cache was calibrated.
        return None
    layers = table(given, "quantized_layers") if given["quant_algo"] == "MIXED_PRECISION" else {}
    by_module = {name: table(layers, name) for name in layers}
    schemes: list[Settings] = [*by_module.values()] or [given]
    formats = [_modelopt_format(scheme) for scheme in schemes]
    groups = (_NV_GROUP,) if "nvfp4" in formats else ()
    block = _MODELOPT_BLOCK if any(str(each["quant_algo"]).upper() == "FP8_PB_WO" for each in schemes) else None
    exceptions = (*zip(by_module, formats, strict=True), ("*", None)) if by_module else _in_floats(given)
    return Quantization("modelopt", min(formats, key=_NARROWEST_FIRST.index), groups, block, exceptions=exceptions)


def _modelopt_format(scheme: Settings) -> str:
    algorithm = scheme.get("quant_algo")
    format = _MODELOPT_FORMATS.get(str(algorithm).upper())
    if format is None:
        _refuse(f"quant_algo {json.dumps(algorithm)}")
    if format == "nvfp4":
        _allow(scheme, "group_size", _NV_GROUP)
    return format


def _in_floats(given: Settings) -> tuple[tuple[str, None], ...]:
    """Return the patterns of the modules that are left in floats. Each tool has its own name for the list."""
    keys = "ignore", "exclude_modules", "modules_to_not_convert"
    return tuple((str(pattern), None) for key in keys if given.get(key) for pattern in listed(given, key))


def _integer_format(bits: int, group: int, symmetric: bool) -> str:
    return "int4" if bits == 4 else "int8" if symmetric and not group else "uint8"


def _require_bits(given: Settings, method: str, *supported: int) -> None:
    if (bits := given.get("bits", 4)) not in supported:
        _refuse(f"{bits}-bit {method}")


def _group(given: Settings) -> int:
    group = max(0, size(given, "group_size", 128, minimum=-1))
    if group % _GROUP_MULTIPLE:
        _refuse(f"a group_size of {group}, which is no multiple of {_GROUP_MULTIPLE}")
    return group


def _block(given: Settings, key: str) -> tuple[int, int] | None:
    block = given.get(key)
    if block is None:
        return None
    is_pair = isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
    if not is_pair or block[1] % _FP8_BLOCK_MULTIPLE:
        _refuse(f"a {key} of {json.dumps(block)}, whose width is no multiple of {_FP8_BLOCK_MULTIPLE}")
    return block[0], block[1]


def _allow(given: Settings, key: str, *values: str | int) -> None:
    value = given.get(key, values[0])
    if (value.lower() if isinstance(value, str) else value) not in values:
        _refuse(f"{key} {json.dumps(value)}")


def _refuse(what: str, error: type[UnsupportedError] = UnsupportedFormat) -> NoReturn:
    raise error(f"{_SOURCE} has {what}, which is not supported. {_ADVICE}")
