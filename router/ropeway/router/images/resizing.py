"""Resizes and cuts an image to the same pixels as the Pillow back ends of transformers' processors.

The order of the floating-point operations matters, since a size that rounds the other way gives other tokens.
"""

import math
from dataclasses import dataclass, replace

from PIL import Image

from ropeway.protos.image_processor import FixedSize, ImageProcessor, NativeSize, Sizing, Tiles, TokenBudget
from ropeway.protos.images import Crop, image_hash
from ropeway.router.images.decoding import BadImage

_MAX_NATIVE_RATIO = 200
_MAX_TILED_SIDE = 4096

_Size = tuple[int, int]  # The width and the height, as Pillow has them.


@dataclass(frozen=True)
class ResizedImage:
    hash: bytes
    crops: tuple[Crop, ...]
    crop_tokens: int  # The placeholders of each crop.
    columns: int  # Of the tiles that come before the whole image. It is 0 if there are none.

    @property
    def tokens(self) -> int:
        return self.crop_tokens * len(self.crops)

    @property
    def pixel_bytes(self) -> int:
        return sum(len(crop.pixels) for crop in self.crops)


def resized(image: Image.Image, processor: ImageProcessor) -> ResizedImage:
    sizing = processor.sizing
    columns = 0
    if isinstance(sizing, Tiles):
        pictures, columns = _tiles(image, sizing, processor.resample)
        tokens = sizing.tokens
    elif isinstance(sizing, FixedSize):
        pictures = [image.resize((sizing.width, sizing.height), processor.resample)]
        tokens = sizing.tokens
    else:
        across, down = _native(image.size, sizing) if isinstance(sizing, NativeSize) else _budgeted(image.size, sizing)
        pictures = [image.resize((across * sizing.token_side, down * sizing.token_side), processor.resample)]
        tokens = across * down
    crops = tuple(Crop(each.height, each.width, each.tobytes()) for each in pictures)
    return ResizedImage(image_hash(crops), crops, tokens, columns)


def within(processor: ImageProcessor, max_tokens: int) -> ImageProcessor:
    """Return the settings that scale an image down to about so many tokens, or as near as the model allows."""
    return replace(processor, sizing=_sizing_within(processor.sizing, max_tokens))


def _sizing_within(sizing: Sizing, max_tokens: int) -> Sizing:
    if isinstance(sizing, NativeSize):
        most = min(sizing.max_pixels, max_tokens * sizing.token_side**2)
        return replace(sizing, min_pixels=min(sizing.min_pixels, most), max_pixels=most)
    if isinstance(sizing, TokenBudget):
        return replace(sizing, max_tokens=min(sizing.max_tokens, max_tokens))
    if isinstance(sizing, FixedSize):
        return sizing
    longest = math.isqrt(max(1, max_tokens // sizing.tokens - 1)) * sizing.side
    return replace(sizing, longest_edge=longest) if longest < (sizing.longest_edge or 0) else sizing


def _native(size: _Size, sizing: NativeSize) -> _Size:
    """Return the tokens across and down."""
    if max(size) / min(size) > _MAX_NATIVE_RATIO:
        raise BadImage(f"is {size[0]} by {size[1]} pixels; one side may be at most {_MAX_NATIVE_RATIO} times the other")
    side = sizing.token_side
    area = math.prod(size)
    counts = [round(length / side) for length in size]
    if math.prod(counts) * side**2 > sizing.max_pixels:
        shrink = math.sqrt(area / sizing.max_pixels)
        counts = [max(1, math.floor(length / shrink / side)) for length in size]
    elif math.prod(counts) * side**2 < sizing.min_pixels:
        growth = math.sqrt(sizing.min_pixels / area)
        counts = [math.ceil(length * growth / side) for length in size]
    return counts[0], counts[1]


def _budgeted(size: _Size, sizing: TokenBudget) -> _Size:
    """Return the tokens across and down."""
    width, height = size
    scale = math.sqrt(sizing.max_tokens * sizing.token_side**2 / (width * height))
    across, down = (math.floor(scale * length / sizing.token_side) for length in size)
    if across and down:
        return across, down
    strip = min(max(size) // min(size), sizing.max_tokens)
    return (strip, 1) if width > height else (1, strip)


def _tiles(image: Image.Image, sizing: Tiles, resample: int) -> tuple[list[Image.Image], int]:
    """Return the tiles, row by row and then the whole image, and how many there are in a row."""
    side = sizing.side
    if sizing.longest_edge:
        image = image.resize(_scaled(image.size, sizing.longest_edge), resample)
    if not sizing.splits or max(image.size) <= side:
        return [image.resize((side, side), resample)], 0
    stretched = _with_longest(image.size, math.ceil(max(image.size) / side) * side)
    columns, rows = (max(1, math.ceil(length / side)) for length in stretched)
    image = image.resize((columns * side, rows * side), resample)
    corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
    tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
    return [*tiles, image.resize((side, side), resample)], columns


def _scaled(size: _Size, longest: int) -> _Size:
    """Scale to a longest side. The shorter side is rounded up to an even length."""
    width, height = _with_longest(size, longest)
    if size[0] >= size[1]:
        height = max(1, height + height % 2)
    else:
        width = max(1, width + width % 2)
    if max(width, height) > _MAX_TILED_SIDE:
        width, height = _with_longest((width, height), _MAX_TILED_SIDE)
    return max(1, width), max(1, height)


def _with_longest(size: _Size, longest: int) -> _Size:
    width, height = size
    ratio = width / height
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)
