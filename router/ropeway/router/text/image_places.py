"""Puts the placeholders of a chat's images into its prompt, as transformers' processors do.

A template writes one marker for each image. That becomes the family's own text, with one placeholder for each crop,
before the prompt is tokenized, since its line breaks may merge with those beside it. Each placeholder then becomes a
run. A worker is told where the runs are, so a placeholder's id anywhere else is a token like any other.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from ropeway.protos import link_pb2
from ropeway.protos.image_processor import FixedSize, ImageProcessor, Tiles, TokenBudget
from ropeway.router.errors import InvalidRequest
from ropeway.router.images.resizing import ResizedImage

_AROUND_TILES = "<fake_token_around_image>"


class ImageTokens:
    """How one model spells an image."""

    def __init__(self, processor: ImageProcessor, tokenizer: Tokenizer) -> None:
        sizing = self._sizing = processor.sizing
        ids = [processor.token_id]
        if isinstance(sizing, FixedSize | TokenBudget):
            ids = [sizing.start_id, processor.token_id, sizing.end_id]
        spellings = [tokenizer.id_to_token(each) or "" for each in ids]
        self.are_known = all(spellings)  # False if the tokenizer lacks any of them.
        self.placeholder_id = processor.token_id
        self._crop = "".join(spellings)
        self.marker: str = spellings[0] if isinstance(sizing, FixedSize) else spellings[len(spellings) // 2]

    def text_of(self, image: ResizedImage) -> str:
        if isinstance(self._sizing, FixedSize):
            return f"\n\n{self._crop}\n\n"
        if not isinstance(self._sizing, Tiles):
            return self._crop
        whole = f"{_AROUND_TILES}<global-img>{self._crop}{_AROUND_TILES}"
        if not image.columns:
            return whole
        rows = range(1, (len(image.crops) - 1) // image.columns + 1)
        columns = range(1, image.columns + 1)
        lines = ["".join(f"{_AROUND_TILES}<row_{row}_col_{each}>{self._crop}" for each in columns) for row in rows]
        return "\n".join([*lines, "", whole])


class _Placed(NamedTuple):
    image: ResizedImage
    starts: list[int]  # Of each crop's run.

    @property
    def end(self) -> int:
        return self.starts[-1] + self.image.crop_tokens


class ImagePlaces:
    """The images of one request, and then where they are in its prompt."""

    def __init__(self, tokens: ImageTokens, images: Sequence[ResizedImage]) -> None:
        self._tokens = tokens
        self._images = images
        self._placed: list[_Placed] = []

    @property
    def token_counts(self) -> tuple[int, ...]:
        return tuple(each.image.tokens for each in self._placed)

    @property
    def pixels(self) -> tuple[bytes, ...]:
        return tuple(crop.pixels for each in self._placed for crop in each.image.crops)

    def put_in_order(self, indexes: Sequence[int]) -> None:
        """Take the order in which the template gets them, since a history's results may have been moved."""
        self._images = [self._images[index] for index in indexes]

    def spelled(self, text: str) -> str:
        """Replace the markers of a rendered chat."""
        first, *rest = text.split(self._tokens.marker, len(self._images))
        pieces = (self._tokens.text_of(image) + after for image, after in zip(self._images, rest, strict=False))
        return first + "".join(pieces)

    def expanded(self, ids: list[int]) -> list[int]:
        """Return the ids of a spelled text with a run in place of each placeholder."""
        placeholder = self._tokens.placeholder_id
        lacking = sum(len(image.crops) for image in self._images) - ids.count(placeholder)
        if lacking > 0:
            problem = "has an image that the model's chat template leaves out; put it in a user's message"
            raise InvalidRequest(problem, field="chat")
        if lacking < 0:
            raise InvalidRequest("has images, and text that spells out their placeholder token", field="chat")
        prompt: list[int] = []
        done = 0
        for image in self._images:
            starts = []
            for _ in image.crops:
                position = ids.index(placeholder, done)
                prompt += ids[done:position]
                starts.append(len(prompt))
                prompt += [placeholder] * image.crop_tokens
                done = position + 1
            self._placed.append(_Placed(image, starts))
        return prompt + ids[done:]

    def last(self, ids: Sequence[int], keep: int) -> Sequence[int]:
        """Return at most the last `keep` ids. An image that would be cut goes whole."""
        cut = max(0, len(ids) - keep)
        while self._placed and self._placed[0].starts[0] < cut:
            cut = max(cut, self._placed.pop(0).end)
        self._placed = [_Placed(image, [start - cut for start in starts]) for image, starts in self._placed]
        return ids[cut:]

    def add_to(self, submit: link_pb2.Submit) -> None:
        for image, starts in self._placed:
            added = submit.images.add(hash=image.hash)
            for crop, start in zip(image.crops, starts, strict=True):
                added.crops.add(height=crop.height, width=crop.width)
                added.runs.add(start=start, length=image.crop_tokens)
