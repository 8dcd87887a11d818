"""Internal: the limits on the images of one Submit, and the hash by which every cache knows an image."""

import struct
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

from ropeway.protos import link_pb2
from ropeway.protos.block_hashes import ImageRun

MAX_IMAGES = 256
MAX_PIXEL_BYTES = 256 << 20  # Of all its crops. A gigabit link carries that in half of the heartbeat's timeout.
IMAGE_HASH_BYTES = 32


class Crop(NamedTuple):
    """The same as the link's message, whose pixels are copied whenever they are read or set."""

    height: int
    width: int
    pixels: bytes


def image_hash(crops: Iterable[Crop | link_pb2.Image.Crop]) -> bytes:
    """Hash all that a tower sees of an image. It takes about a millisecond for a megabyte, without the GIL."""
    digest = sha256()
    for crop in crops:
        digest.update(struct.pack("<II", crop.height, crop.width))
        digest.update(crop.pixels)
    return digest.digest()


def image_runs(images: Iterable[link_pb2.Image]) -> list[ImageRun]:
    return [ImageRun(run.start, run.length, image.hash) for image in images for run in image.runs]
