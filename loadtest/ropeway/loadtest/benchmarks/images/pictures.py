"""The images that are asked about."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ropeway.loadtest.workload import WorkloadError

_SIZE = 1024, 768  # A photograph's usual shape, which SmolVLM sees as 13 tiles.


def read_picture(path: Path) -> Image.Image:
    try:
        with Image.open(path) as picture:
            return picture.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise WorkloadError(f"cannot read the image {path}: {error}") from None


def drawn_picture() -> Image.Image:
    """Return a red house on green grass, under a yellow sun."""
    picture = Image.new("RGB", _SIZE, "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 560, *_SIZE), fill="forestgreen")
    draw.ellipse((780, 60, 940, 220), fill="gold")
    draw.rectangle((240, 340, 600, 620), fill="firebrick")
    draw.polygon([(200, 340), (420, 160), (640, 340)], fill="dimgray")
    draw.rectangle((380, 470, 460, 620), fill="saddlebrown")
    return picture


def never_seen(picture: Image.Image, seed: int) -> bytes:
    """Return a PNG file of the picture with faint noise all over it, so that no part of it is in any cache."""
    pixels = np.asarray(picture, dtype=np.int16)
    noisy = pixels + np.random.default_rng(seed).integers(-2, 3, pixels.shape)
    file = io.BytesIO()
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()
