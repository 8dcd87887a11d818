"""Internal: reads how a model's folder prepares an image, as transformers' processors do.

A router resizes by these settings, and a worker rescales and normalises. Neither needs torch to read them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ropeway.protos.pipeline_modules import JsonFile

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
PROCESSOR_TEMPLATE = "chat_template.json"
_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3  # Pillow's numbers for its filters.
_HALVES = (0.5, 0.5, 0.5)
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class NativeSize:
    """Qwen3.5 keeps an image's own size within bounds, rounded to whole tokens."""

    token_side: int  # A token stands for a square of so many pixels a side.
    min_pixels: int
    max_pixels: int


@dataclass(frozen=True)
class FixedSize:
    """Gemma 3 stretches every image to one size."""

    height: int
    width: int
    tokens: int
    start_id: int  # This and the next are the tokens on either side of an image.
    end_id: int


@dataclass(frozen=True)
class TokenBudget:
    """Gemma 4 scales an image, up or down, to the most tokens that fit a budget."""

    token_side: int
    max_tokens: int
    start_id: int
    end_id: int


@dataclass(frozen=True)
class Tiles:
    """Idefics3 and SmolVLM scale an image and cut it into square tiles. The whole image follows, as one more tile."""

    longest_edge: int | None  # None if the image is not scaled first.
    side: int
    tokens: int  # Of each tile.
    splits: bool  # False if only the whole image is shown.


Sizing = NativeSize | FixedSize | TokenBudget | Tiles


@dataclass(frozen=True)
class ImageProcessor:
    """A tower takes `(pixel * rescale_factor - mean) / std`. A step that is left out has values of no effect."""

    sizing: Sizing
    token_id: int  # The placeholder, whose embeddings the tower's output replaces.
    resample: int  # One of Pillow's filters.
    rescale_factor: float
    mean: tuple[float, ...]  # Of red, green and blue.
    std: tuple[float, ...]


@dataclass(frozen=True)
class _Family:
    """How to read one family's sizing, and the defaults of its processor."""

    sizing: Callable[[JsonFile, JsonFile, JsonFile], Sizing]
    token_id: int
    resample: int
    mean: tuple[float, ...] = _HALVES
    std: tuple[float, ...] = _HALVES
    normalises: bool = True


def read_image_processor(folder: Path) -> ImageProcessor | None:
    """Return None for a model that takes no images, or whose folder has no settings for them.

    Raise `StartupError` for settings that would be followed wrongly.
    """
    config = JsonFile.read(folder, "config.json")
    family = _FAMILIES.get(config.get("model_type", str, ""))
    if family is None or config.values.get("vision_config") is None:
        return None
    processor = JsonFile.read(folder, PROCESSOR_FILES[0], optional=True)
    image = processor.within("image_processor")
    if not image.values:
        image = JsonFile.read(folder, PROCESSOR_FILES[1], optional=True)
    if not image.values:
        return None
    image.require("resample", *range(6))
    normalises = image.get("do_normalize", bool, family.normalises)
    return ImageProcessor(
        sizing=family.sizing(config, processor, image),
        token_id=_token_id(config, "image", family.token_id),
        resample=image.size("resample", family.resample, minimum=0),
        rescale_factor=_rescale_factor(image) if image.get("do_rescale", bool, True) else 1.0,
        mean=_channels(image, "image_mean", family.mean) if normalises else (0.0, 0.0, 0.0),
        std=_channels(image, "image_std", family.std) if normalises else (1.0, 1.0, 1.0),
    )


def _native_size(config: JsonFile, processor: JsonFile, image: JsonFile) -> NativeSize:
    image.require("do_resize", True)
    size = image.within("size")
    return NativeSize(
        token_side=image.size("patch_size", 14) * image.size("merge_size", 2),
        min_pixels=image.optional_size("min_pixels") or size.size("shortest_edge", 56 * 56),
        max_pixels=image.optional_size("max_pixels") or size.size("longest_edge", 28 * 28 * 1280),
    )


def _fixed_size(config: JsonFile, processor: JsonFile, image: JsonFile) -> FixedSize:
    """Gemma 3's processor turns pan and scan off, whatever the file says, unless a caller asks for it."""
    image.require("do_resize", True)
    size = image.within("size")
    return FixedSize(
        height=size.size("height", 224),
        width=size.size("width", 224),
        tokens=processor.size("image_seq_length", 256),
        start_id=_token_id(config, "boi", 255_999),
        end_id=_token_id(config, "eoi", 256_000),
    )


def _token_budget(config: JsonFile, processor: JsonFile, image: JsonFile) -> TokenBudget:
    image.require("do_resize", True)
    return TokenBudget(
        token_side=image.size("patch_size", 16) * image.size("pooling_kernel_size", 3),
        max_tokens=image.size("max_soft_tokens", 280),
        start_id=_token_id(config, "boi", 255_999),
        end_id=_token_id(config, "eoi", 258_882),
    )


def _tiles(config: JsonFile, processor: JsonFile, image: JsonFile) -> Tiles:
    size = image.within("size")
    size.allow_only("longest_edge")
    return Tiles(
        longest_edge=size.size("longest_edge", 4 * 364) if image.get("do_resize", bool, True) else None,
        side=image.within("max_image_size").size("longest_edge", 364),
        tokens=processor.size("image_seq_len", 169),
        splits=image.get("do_image_splitting", bool, True),
    )


def _token_id(config: JsonFile, name: str, default: int) -> int:
    """Configs have either of two spellings of the key."""
    return config.size(f"{name}_token_id", config.size(f"{name}_token_index", default, minimum=0), minimum=0)


def _rescale_factor(image: JsonFile) -> float:
    factor = image.values.get("rescale_factor") or 1 / 255
    if not _is_number(factor):
        image.refuse("rescale_factor", "a number")
    return float(factor)


def _channels(image: JsonFile, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
    given = image.values.get(key)
    if given is None:
        return default
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3 or not all(map(_is_number, values)):
        image.refuse(key, "a number, or one for each of red, green and blue")
    return tuple(map(float, values))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


_QWEN = _Family(_native_size, 248_056, _BICUBIC, _CLIP_MEAN, _CLIP_STD)
_IDEFICS = _Family(_tiles, 128_257, _LANCZOS)
_FAMILIES = {
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "gemma3": _Family(_fixed_size, 262_144, _BILINEAR),
    "gemma4": _Family(_token_budget, 258_880, _BICUBIC, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0), normalises=False),
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
}
