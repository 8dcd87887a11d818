"""Reads a tower's config from config.json and the processor's files, and refuses by name what it would get wrong."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ropeway.kernels.errors import UnsupportedError
from ropeway.protos.errors import StartupError
from ropeway.protos.image_processor import (
    FixedSize,
    ImageProcessor,
    NativeSize,
    Sizing,
    Tiles,
    read_image_processor,
)
from ropeway.worker.loading.json_file import read_json
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.encoder_architecture import activation
from ropeway.worker.models.rope import Rope
from ropeway.worker.models.values import MAX_LAYERS, Settings, flag, listed, number, refuse, require, size, table
from ropeway.worker.models.vision.architecture import CHANNELS, TowerConfig

# For keys that are left out, as transformers has them.
_SIGLIP = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
_IDEFICS3 = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_TANH_GELU = "gelu_pytorch_tanh"
_MROPE_SECTION = [11, 11, 10]
_QWEN_TOKENS = 16_384  # The most of one image, in the published processors' files.
_WIDEST_RATIO = 200  # Of an image's sides. Qwen's processor refuses any wider.


def read_tower_config(folder: Path, text: ModelConfig) -> TowerConfig | None:
    """Return None if the model has no tower, or its folder does not say how to prepare an image."""
    try:
        processor = read_image_processor(folder)
    except StartupError as error:
        raise UnsupportedError(str(error)) from None
    if processor is None:
        return None
    config = parse_tower_config(read_json(folder / "config.json"), text)
    return config and _with_sizes(_with_pixel_values(config, processor), processor.sizing)


def parse_tower_config(given: Settings, text: ModelConfig) -> TowerConfig | None:
    """Return what config.json alone says, which is enough to size a tower. The largest crop is the usual one."""
    settings = {key: value for key, value in given.items() if value is not None}
    if settings.get("model_type") not in _FAMILIES or "vision_config" not in settings:
        return None
    vision = table(settings, "vision_config")
    require(vision, num_channels=[CHANNELS], in_channels=[CHANNELS])
    config = _FAMILIES[settings["model_type"]](settings, vision, text)
    if config.rope and config.head_dim % 4:
        raise UnsupportedError(f"config.json: the vision tower's heads of {config.head_dim} cannot rotate by two axes")
    return config


def _with_pixel_values(config: TowerConfig, processor: ImageProcessor) -> TowerConfig:
    """The processor's steps come before any of the tower's own."""
    if not all(processor.std):
        raise UnsupportedError("the image processor's image_std has a zero")
    channels = list(zip(config.pixel_scales, config.pixel_offsets, processor.mean, processor.std, strict=True))
    return replace(
        config,
        pixel_scales=tuple(scale * processor.rescale_factor / std for scale, _, _, std in channels),
        pixel_offsets=tuple(offset - scale * mean / std for scale, offset, mean, std in channels),
    )


def _with_sizes(config: TowerConfig, sizing: Sizing) -> TowerConfig:
    if isinstance(sizing, Tiles | FixedSize):
        crop = (sizing.side, sizing.side) if isinstance(sizing, Tiles) else (sizing.height, sizing.width)
        _agree("a crop's size", crop, (config.side, config.side))
        _agree("the count of a crop's tokens", sizing.tokens, config.max_tokens)
        return config
    _agree("a token's side", sizing.token_side, config.token_side)
    if isinstance(sizing, NativeSize):
        return replace(config, max_tokens=_most_native_tokens(sizing))
    if config.positions < sizing.max_tokens * config.merge:
        refuse("position_embedding_size", config.positions, f"at least {sizing.max_tokens * config.merge}")
    return replace(config, max_tokens=sizing.max_tokens)


def _most_native_tokens(sizing: NativeSize) -> int:
    """The processor may pass `max_pixels`: it rounds a small image's sides up, and leaves no side under one token."""
    area = sizing.token_side**2
    fewest, most = -(-sizing.min_pixels // area), sizing.max_pixels // area
    enlarged = fewest + math.isqrt(_WIDEST_RATIO * fewest) + math.isqrt(fewest) + 3
    return max(most, enlarged, math.isqrt(_WIDEST_RATIO * (most + 1)))


def _idefics3(settings: Settings, vision: Settings, text: ModelConfig) -> TowerConfig:
    return _siglip({**_IDEFICS3, **vision}, text, lambda _: size(settings, "scale_factor", 2))


def _gemma3(settings: Settings, vision: Settings, text: ModelConfig) -> TowerConfig:
    require(vision, model_type=["siglip_vision_model"])
    tokens_a_side = math.isqrt(size(settings, "mm_tokens_per_image", 256))
    config = _siglip({**_SIGLIP, **vision}, text, lambda patches: patches // tokens_a_side)
    return replace(config, family="gemma3", bidirectional="all")


def _siglip(vision: Settings, text: ModelConfig, merge_of: Callable[[int], int]) -> TowerConfig:
    """`merge_of` is given the patches along a side."""
    side, patch_size = size(vision, "image_size", 224), size(vision, "patch_size")
    patches = side // patch_size
    merge = merge_of(patches)
    if not 0 < merge <= patches or patches % merge:
        raise UnsupportedError(f"config.json: the vision tower's {patches} patches a side do not make whole tokens")
    hidden_size, heads = size(vision, "hidden_size"), size(vision, "num_attention_heads")
    return TowerConfig(
        family="idefics3",
        hidden_size=hidden_size,
        intermediate_size=size(vision, "intermediate_size", 3072),
        layers=size(vision, "num_hidden_layers", 12, maximum=MAX_LAYERS),
        heads=heads,
        head_dim=_head_dim(hidden_size, heads),
        norm_eps=number(vision, "layer_norm_eps", 1e-6),
        activation=activation({"hidden_act": _TANH_GELU, **vision}, "hidden_act"),
        patch_size=patch_size,
        merge=merge,
        out_size=text.hidden_size,
        positions=patches,
        max_tokens=(patches // merge) ** 2,
        side=side,
    )


def _qwen3_5(settings: Settings, vision: Settings, text: ModelConfig) -> TowerConfig:
    require({"out_hidden_size": 3584, **vision}, out_hidden_size=[text.hidden_size])
    hidden_size, heads = size(vision, "hidden_size", 1152), size(vision, "num_heads", 16)
    positions = size(vision, "num_position_embeddings", 2304)
    if math.isqrt(positions) ** 2 != positions:
        refuse("num_position_embeddings", positions, "a square")
    return TowerConfig(
        family="qwen3_5",
        hidden_size=hidden_size,
        intermediate_size=size(vision, "intermediate_size", 4304),
        layers=size(vision, "depth", 27, maximum=MAX_LAYERS),
        heads=heads,
        head_dim=_head_dim(hidden_size, heads),
        norm_eps=1e-6,
        activation=activation({"hidden_act": _TANH_GELU, **vision}, "hidden_act"),
        patch_size=size(vision, "patch_size", 16),
        merge=size(vision, "spatial_merge_size", 2),
        out_size=text.hidden_size,
        positions=math.isqrt(positions),
        max_tokens=_QWEN_TOKENS,
        rope=_axial_rope(vision, 10_000),
        frames=size(vision, "temporal_patch_size", 2),
        position_axes=_position_axes(table(settings, "text_config"), text),
    )


def _position_axes(settings: Settings, text: ModelConfig) -> tuple[int, ...]:
    """The pairs take time, rows and columns in turn, until an axis has had its section. Time takes the rest."""
    rope = table(settings, "rope_scaling") or table(settings, "rope_parameters")
    sections = listed({"mrope_section": _MROPE_SECTION, **rope}, "mrope_section")
    if len(sections) != 3 or not all(type(each) is int for each in sections):
        refuse("mrope_section", sections, "three whole numbers")
    pairs = text.rope.width(text.head_dim) // 2 if text.rope else 0
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


def _gemma4(settings: Settings, vision: Settings, text: ModelConfig) -> TowerConfig:
    heads = size(vision, "num_attention_heads", 12)
    require({"num_key_value_heads": 12, **vision}, num_key_value_heads=[heads])
    sees_ahead = table(settings, "text_config").get("use_bidirectional_attention") == "vision"
    return TowerConfig(
        family="gemma4",
        hidden_size=size(vision, "hidden_size", 768),
        intermediate_size=size(vision, "intermediate_size", 3072),
        layers=size(vision, "num_hidden_layers", 16, maximum=MAX_LAYERS),
        heads=heads,
        head_dim=size(vision, "head_dim", 64),
        norm_eps=number(vision, "rms_norm_eps", 1e-6),
        activation=activation({"hidden_activation": _TANH_GELU, **vision}, "hidden_activation"),
        patch_size=size(vision, "patch_size", 16),
        merge=size(vision, "pooling_kernel_size", 3),
        out_size=text.hidden_size,
        positions=size(vision, "position_embedding_size", 10_240),
        max_tokens=size(settings, "vision_soft_tokens_per_image", 280),
        pixel_scales=(2.0,) * CHANNELS,  # The tower itself maps 0 to -1, and 1 to 1.
        pixel_offsets=(-1.0,) * CHANNELS,
        rope=_axial_rope(vision, 100),
        clipped=flag(vision, "use_clipped_linears"),
        standardized=flag(vision, "standardize"),
        bidirectional="windowed" if sees_ahead else None,
    )


def _head_dim(hidden_size: int, heads: int) -> int:
    if hidden_size % heads:
        raise UnsupportedError(
            f"config.json: the vision tower's {heads} heads do not divide its {hidden_size} channels"
        )
    return hidden_size // heads


def _axial_rope(vision: Settings, default_theta: float) -> Rope:
    given = table(vision, "rope_parameters")
    require(given, rope_type=["axial", "default"])
    return Rope("default", number({**vision, **given}, "rope_theta", default_theta), original_positions=0)


def _agree(what: str, processors: object, towers: object) -> None:
    if processors != towers:
        raise UnsupportedError(f"{what} is {processors} in the processor's files, but {towers} by config.json")


_FAMILIES = {
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
    "gemma3": _gemma3,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "gemma4": _gemma4,
}
