"""Checks the images of a Submit, and limits the memory that their pixels take."""

import struct
from hashlib import blake2b
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from ropeway.protos import link_pb2
from ropeway.protos.images import IMAGE_HASH_BYTES, MAX_IMAGES
from ropeway.worker.models.vision.architecture import CHANNELS
from ropeway.worker.scheduling.limits import ImageLimits
from ropeway.worker.scheduling.sequence import Crop, Request


class TooManyPixels(Exception):
    """The request is sound, but the worker has no memory for it now."""


class ImageDecoder:
    """Turns images into crops. A request keeps its pixels to its end, since a preemption may need them again.

    Requests of one cache scope share the pixels of an image, as the samples of one prompt do.
    """

    def __init__(self, limits: ImageLimits | None, max_bytes: int) -> None:
        self._limits = limits
        self._max_bytes = max_bytes
        self._pixels: WeakValueDictionary[bytes, NDArray[np.uint8]] = WeakValueDictionary()  # By crop key.

    def crops_of(self, submit: link_pb2.Submit, request: Request) -> tuple[Crop, ...]:
        """Raise ValueError for images that this worker can never take, or `TooManyPixels`."""
        limits = self._limits
        if limits is None:
            raise ValueError("the worker has no vision tower loaded, and so takes no images")
        if request.adapter and request.adapter.changes_tower:
            raise ValueError("the adapter changes the vision tower, so it takes no images until it is merged")
        if len(submit.images) > MAX_IMAGES:
            raise ValueError(f"the request has {len(submit.images)} images, but the most is {MAX_IMAGES}")

        crops: list[Crop] = []
        for image in submit.images:
            _check_image(image, limits)
            crops += (self._crop(image, number, request) for number in range(len(image.crops)))
        ends = [0, *(crop.end for crop in crops)]
        starts = [*(crop.start for crop in crops), len(request.prompt)]
        if any(end > start for end, start in zip(ends, starts, strict=True)):
            raise ValueError("the images' tokens overlap, are out of order, or pass the prompt's end")
        if sum(pixels.nbytes for pixels in self._pixels.values()) > self._max_bytes:
            raise TooManyPixels(f"the images of the worker's requests would take over {self._max_bytes >> 20} MiB")
        return tuple(crops)

    def _crop(self, image: link_pb2.Image, number: int, request: Request) -> Crop:
        crop, run = image.crops[number], image.runs[number]
        named = image.hash + struct.pack("<III", number, crop.height, crop.width)
        key = blake2b(named + request.scheduling.cache_scope.encode(), digest_size=32).digest()
        pixels = self._pixels.get(key)
        if pixels is None:
            values = np.frombuffer(crop.pixels, np.uint8)
            if len(values) != crop.height * crop.width * CHANNELS:
                raise ValueError(f"an image of {crop.width} by {crop.height} pixels has {len(values)} bytes")
            pixels = self._pixels[key] = values.reshape(crop.height, crop.width, CHANNELS)
        return Crop(run.start, run.length, image.hash, key, crop.height, crop.width, pixels)


def _check_image(image: link_pb2.Image, limits: ImageLimits) -> None:
    if len(image.hash) != IMAGE_HASH_BYTES or not image.crops or len(image.crops) != len(image.runs):
        raise ValueError("an image lacks its hash, its pixels, or a run of tokens for each crop")
    tokens = sum(run.length for run in image.runs)
    if tokens > limits.cache_tokens:
        raise ValueError(
            f"an image has {tokens} tokens, but the worker's --image-cache-tokens is {limits.cache_tokens}"
        )
    for crop, run in zip(image.crops, image.runs, strict=True):
        tokens = limits.tower.tokens(crop.height, crop.width)
        if run.length != tokens:
            raise ValueError(f"an image of {crop.width} by {crop.height} pixels has {tokens} tokens, not {run.length}")
