"""Builds a message from its texts and images, in whichever dialect they came."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.conversation import joined
from ropeway.router.api.http.failures import Refusal

Piece = str | api.Image
NOT_READ = "the model reads no audio, video or files"
NOT_STORED = "no files are stored, so send the image itself"


def message_of(pieces: Sequence[Piece], **fields: Any) -> api.ChatMessage:
    """Texts that are next to each other are joined. Only a message with an image has parts."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return api.ChatMessage(content=joined(texts), **fields)
    message = api.ChatMessage(**fields)
    for are_texts, group in groupby(pieces, lambda piece: isinstance(piece, str)):
        run: list[Any] = list(group)
        if not are_texts:
            message.parts.extend(api.ContentPart(image=image) for image in run)
        elif text := joined(run):
            message.parts.add(text=text)
    return message


def image_from(read: Callable[[str], api.Image], given: str, param: str) -> api.Image:
    try:
        return read(given)
    except ValueError as error:
        raise Refusal(f"{param} {error}", param, "invalid_value") from None
