"""Reads an image file as transformers does, within limits that are checked before it is decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError

MAX_FILE_BYTES = 48 << 20
MAX_PIXELS = 1 << 26  # A photo of 64 megapixels fits.
MAX_SIDE = 65_535  # Resizing takes memory for each row and column, however few the pixels.
_MAX_SCANS = 1000  # Of a progressive JPEG. A scan of a few bytes costs a pass over the whole image.
_START_OF_SCAN = b"\xff\xda"
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # Pillow's other readers see little use, and one runs Ghostscript.


class BadImage(Exception):
    """An image cannot be used. The message follows the words "an image that", and holds nothing from the file."""


def opened(data: bytes) -> Image.Image:
    """Read only a file's header. Its contents tell its format, whatever the caller has called it."""
    with _explained():
        image = Image.open(BytesIO(data), formats=_FORMATS)
    width, height = image.size
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise BadImage(f"is {width} by {height} pixels; the limit is {MAX_PIXELS} in all, and {MAX_SIDE} a side")
    if image.format in ("JPEG", "MPO") and data.count(_START_OF_SCAN) > _MAX_SCANS:
        raise BadImage(f"is a JPEG of over {_MAX_SCANS} scans")
    return image


def upright_rgb(image: Image.Image) -> Image.Image:
    """Decode the first frame, turn it as its EXIF data says, and put it over white."""
    with _explained():
        ImageOps.exif_transpose(image, in_place=True)
        mode = "RGBA" if image.has_transparency_data else "RGB"
        if image.mode != mode:
            image = image.convert(mode)
        if mode == "RGB":
            return image
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise BadImage("is not a JPEG, PNG, WebP, GIF or BMP file") from None
    except Image.DecompressionBombError:
        raise BadImage(f"has more pixels than the limit of {MAX_PIXELS}") from None
    except MemoryError:
        raise
    except Exception:  # Pillow's readers raise many kinds of error for a bad file.
        raise BadImage("is damaged or cut short") from None
