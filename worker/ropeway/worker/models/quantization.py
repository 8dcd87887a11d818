"""Reads the `quantization_config` of a checkpoint that is quantised already."""

import json
from collections.abc import Iterable
from typing import NoReturn

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.models.values import Settings, flag, size, table

_ADVICE = (
    "Use a 4-bit GPTQ, AWQ or compressed-tensors checkpoint, an FP8 one, or the 16-bit one with --quantize int4 or fp8"
)
_GROUP_MULTIPLE = 32
_FP8_BLOCK_MULTIPLE = 128
_FLOATS = ("BF16", "F16", "F32")
_BUFFERS = (".bias", ".position_ids")  # Older checkpoints store attention's mask and the positions as integers.


class UnsupportedFormat(UnsupportedError):
    """The config names a way of storing weights that cannot be read. That does not matter if they are plain floats."""


def are_plain_floats(formats: Iterable[tuple[str, str]]) -> bool:
    """Given each tensor's name and format, return whether there are some, and none is quantised or is a scale."""
    found = False
    for name, format in formats:
        if "scale" in name or not (format in _FLOATS or name.endswith(_BUFFERS)):
            return False
        found = True
    return found


def read_quantization(settings: Settings) -> Quantization | None:
    given = table(settings, "quantization_config")
    if not given:
        return None
    method = str(given.get("quant_method")).lower()
    if method == "gptq":
        return _gptq(given)
    if method == "awq":
        return _awq(given)
    if method == "compressed-tensors":
        return _compressed_tensors(given)
    if method in ("fp8", "fbgemm_fp8"):
        _allow(given, "fmt", "e4m3")
        _allow(given, "scale_fmt", "float")
        return Quantization("fp8", fp8_block=_block(given, "weight_block_size"))
    # BitNet rounds its floats as it runs.
    _refuse(f"the method {method}", UnsupportedError if method == "bitnet" else UnsupportedFormat)


def _gptq(given: Settings) -> Quantization:
    _require_four_bits(given, "GPTQ")
    _allow(given, "pack_dtype", "int32")
    _allow(given, "is_marlin_format", False)
    key = "checkpoint_format" if "checkpoint_format" in given else "format"
    _allow(given, key, "gptq", "gptq_v2")
    ordered = bool(given.get("desc_act")) and not given.get("static_groups")
    rules = _module_rules(given)
    own_groups = (_group(rule) for rule in rules if rule.get("bits", 4) == 4 and "group_size" in rule)
    groups = tuple(dict.fromkeys([_group(given), *own_groups]))
    symmetric = flag(given, "sym") and all(flag(rule, "sym", True) for rule in rules)
    return Quantization(str(given.get(key, "gptq")).lower(), groups, activation_order=ordered, symmetric=symmetric)


def _module_rules(given: Settings) -> list[Settings]:
    """Return the settings that GPTQModel or AutoRound gives some modules. Their tensors show which have which."""
    tables = [table(given, "dynamic"), table(given, "extra_config")]
    return [table(rules, name) for rules in tables for name in rules if isinstance(rules[name], dict)]


def _awq(given: Settings) -> Quantization:
    _require_four_bits(given, "AWQ")
    for key in ("version", "format"):
        _allow(given, key, "gemm")
    _allow(given, "zero_point", True)
    return Quantization("awq", (_group(given),))


def _compressed_tensors(given: Settings) -> Quantization | None:
    """Scales for activations and for the KV cache are not read: those are scaled for each token here."""
    if table(table(given, "transform_config"), "config_groups"):
        _refuse("a transform_config", UnsupportedError)
    _allow(given, "format", "pack-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense")
    _allow(table(given, "sparsity_config"), "format", "dense")
    groups, blocks = set(), set()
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
        elif (kind, bits) == ("int", 4):
            _allow(weights, "strategy", "group", "channel")
            groups.add(0 if weights.get("strategy") == "channel" else _group(weights))
            ordered |= str(weights.get("actorder")).lower() in ("true", "group", "dynamic")
        else:
            _refuse(f"{bits}-bit {kind} weights")
    if (groups or blocks) and given.get("format") == "dense":
        _refuse('format "dense", in which the weights are not yet rounded', UnsupportedError)
    if len(blocks - {None}) > 1:
        _refuse("FP8 blocks of several sizes")
    block = next(iter(blocks - {None}), None)
    return Quantization("compressed-tensors", tuple(sorted(groups)), block, ordered) if groups or blocks else None


def _require_four_bits(given: Settings, method: str) -> None:
    if (bits := given.get("bits", 4)) != 4:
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


def _allow(given: Settings, key: str, *values: str | bool) -> None:
    value = given.get(key, values[0])
    if (value.lower() if isinstance(value, str) else value) not in values:
        _refuse(f"{key} {json.dumps(value)}")


def _refuse(what: str, error: type[UnsupportedError] = UnsupportedFormat) -> NoReturn:
    raise error(f"config.json: quantization_config has {what}, which is not supported. {_ADVICE}")
