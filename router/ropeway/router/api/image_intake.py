"""Fetches, decodes and resizes the images of requests, within limits on the time and memory that they take."""

import threading
from contextlib import nullcontext
from functools import partial
from hashlib import sha256

from ropeway.fairness.queue import SchedulingInfo
from ropeway.protos import inference_pb2 as api
from ropeway.protos.image_processor import ImageProcessor
from ropeway.protos.images import MAX_IMAGES, MAX_PIXEL_BYTES
from ropeway.router.api.held_bytes import HeldBytes, Holding
from ropeway.router.api.intake import Intake
from ropeway.router.errors import InvalidRequest
from ropeway.router.images.cache import ImageCache
from ropeway.router.images.decoding import BadImage, opened, upright_rgb
from ropeway.router.images.fetching import Fetcher
from ropeway.router.images.resizing import ResizedImage, resized, within
from ropeway.router.requests.model_text import ModelText
from ropeway.router.requests.validation import Limits
from ropeway.router.text.image_places import ImagePlaces
from ropeway.router.text.overflow import overflow
from ropeway.router.text.prompt import MAX_CHAT_MESSAGES
from ropeway.router.text.prompt_choices import PromptChoices

MAX_HELD_PIXEL_BYTES = 4 * MAX_PIXEL_BYTES
MAX_PARTS = 4 * MAX_CHAT_MESSAGES
_LARGE_PIXELS = 1 << 24  # Larger images are decoded one at a time, since each may take half a gigabyte meanwhile.


def messages_with_parts(chat: api.Chat) -> int:
    """A chat that has too many messages is not searched, since it will be refused."""
    return sum(1 for message in chat.messages if message.parts) if len(chat.messages) <= MAX_CHAT_MESSAGES else 0


class ImageIntake:
    def __init__(self, intake: Intake, hosts: tuple[str, ...]) -> None:
        # A request holds its pixels to its end, since it may have to move to another worker.
        self.held = HeldBytes(MAX_HELD_PIXEL_BYTES, "resized images")
        self._intake = intake
        self._fetcher = Fetcher(hosts)
        self._cache = ImageCache()
        self._large = threading.Lock()

    async def read(
        self,
        request: api.GenerateRequest | api.TokenizeRequest,
        text: ModelText,
        limits: Limits,
        scheduling: SchedulingInfo,
        holding: Holding,
    ) -> ImagePlaces | None:
        """Return a chat's images, if it has any. Reading stops as soon as the request is sure to be refused."""
        sources = _images_in(request.chat)
        if not sources:
            return None
        if not (text.model.image_processor and text.prompts.image_tokens):
            raise InvalidRequest("has an image, but this model reads only text", field="chat")
        if not limits.image_tokens:
            problem = "has an image, but no worker has loaded the model's vision tower; see --language-model-only"
            raise InvalidRequest(problem, field="chat")
        must_fit = isinstance(request, api.GenerateRequest) and not request.HasField("truncate_prompt_tokens")
        choices = PromptChoices(request.fingerprint if isinstance(request, api.GenerateRequest) else "")
        processor = within(text.model.image_processor, choices.image_tokens(limits.image_tokens))
        images: list[ResizedImage] = []
        for number, source in enumerate(sources, 1):
            try:
                images.append(await self._resized(source, processor, scheduling))
                if images[-1].tokens > limits.image_tokens:
                    raise BadImage(f"comes to {images[-1].tokens} tokens; the workers take {limits.image_tokens}")
            except BadImage as error:
                raise InvalidRequest(f"has an image (number {number}) that {error}", field="chat") from None
            _check_totals(images, limits, must_fit)
            holding.grow_to(sum(image.pixel_bytes for image in images))
        return ImagePlaces(text.prompts.image_tokens, images)

    async def _resized(self, source: api.Image, processor: ImageProcessor, scheduling: SchedulingInfo) -> ResizedImage:
        """Each image is a task of its own, so that tenants take turns between the images of a long conversation."""
        tenant = scheduling.tenant
        with Holding(self._intake.held, tenant) as download:
            data = await self._fetcher.fetch(source.url, download.grow_to) if source.HasField("url") else source.data
            digest = await self._intake.run(lambda: sha256(data).digest(), len(data), scheduling)
            key = scheduling.cache_scope, processor, digest
            image = self._cache.get(tenant, key)
            if image is None:
                image = await self._intake.image_threads.run(partial(self._decoded, data, processor), scheduling)
                self._cache.put(tenant, key, image)
            return image

    def _decoded(self, data: bytes, processor: ImageProcessor) -> ResizedImage:
        image = opened(data)
        with self._large if image.width * image.height > _LARGE_PIXELS else nullcontext():
            return resized(upright_rgb(image), processor)


def _images_in(chat: api.Chat) -> list[api.Image]:
    if (count := sum(len(message.parts) for message in chat.messages)) > MAX_PARTS:
        raise InvalidRequest(f"has {count} parts in its messages; the limit is {MAX_PARTS}", field="chat")
    parts = [part for message in chat.messages for part in message.parts]
    if not all(part.WhichOneof("kind") for part in parts):
        raise InvalidRequest("has a part that is neither a text nor an image", field="chat")
    images = [part.image for part in parts if part.HasField("image")]
    if len(images) > MAX_IMAGES:
        raise InvalidRequest(f"has {len(images)} images; the limit is {MAX_IMAGES}", field="chat")
    return images


def _check_totals(images: list[ResizedImage], limits: Limits, must_fit: bool) -> None:
    """Both are worded as an overflow, on which an agent shortens its history."""
    tokens = sum(image.tokens for image in images)
    if must_fit and tokens > limits.input_tokens:
        problem = f"has at least {tokens} tokens in its images alone; the limit is {limits.input_tokens}"
        raise overflow(problem, "chat", limits.context_tokens)
    if sum(image.pixel_bytes for image in images) > MAX_PIXEL_BYTES:
        problem = f"has images of over {MAX_PIXEL_BYTES} bytes once they are resized"
        raise overflow(problem, "chat", limits.context_tokens)
