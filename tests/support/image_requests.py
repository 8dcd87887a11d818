"""Requests that have images, as a router sends them, and what transformers makes of the same."""

from dataclasses import replace
from typing import NamedTuple

import torch
from PIL import Image
from vision_checkpoints import END, IMAGE, START, VOCAB, image_processor_of, noise_pixels

from ropeway.protos import link_pb2
from ropeway.protos.images import image_hash
from ropeway.worker.link.frames import decode_request
from ropeway.worker.link.images import ImageDecoder

# Two sizes of crop that each tiny tower takes, with their tokens.
_SIZES = {
    "idefics3": [(24, 24, 9)] * 2,
    "gemma3": [(32, 32, 16)] * 2,
    "qwen3_5": [(24, 56, 21), (40, 16, 10)],
    "gemma4": [(36, 72, 18), (48, 24, 8)],
}
_SETTINGS = {"max_tokens": 4, "vocab_size": VOCAB, "top_p": 1, "repetition_penalty": 1, "weight": 1}


class Picture(NamedTuple):
    """Those with even numbers have one size, and the others another. Idefics3's have two tiles."""

    number: int

    def crops(self, family):
        height, width, tokens = _SIZES[family][self.number % 2]
        tiles = range(2 if family == "idefics3" else 1)
        return [(noise_pixels(height, width, 2 * self.number + tile), tokens) for tile in tiles]


def submit_of(family, number, parts, **fields):
    """A part is a `Picture`, or some bytes of text."""
    submit = link_pb2.Submit(id=number, **_SETTINGS | fields)
    for part in parts:
        if isinstance(part, bytes):
            submit.prompt.extend(part)
            continue
        image = submit.images.add()
        for pixels, tokens in part.crops(family):
            image.crops.add(height=pixels.shape[0], width=pixels.shape[1], pixels=pixels.tobytes())
            image.runs.add(start=len(submit.prompt) + 1, length=tokens)
            submit.prompt.extend([START, *[IMAGE] * tokens, END])
        image.hash = image_hash(image.crops)
    return submit


def request_of(engine, submit):
    request = decode_request(b"", submit, VOCAB, now=0.0)
    decoder = ImageDecoder(engine.scheduler.limits.images, max_bytes=1 << 30)
    return replace(request, crops=decoder.crops_of(submit, request))


def oracle_logprobs(folder, oracle, parts, tokens):
    """Return transformers' log-probabilities after each of the tokens, which begin with the prompt of these parts."""
    family = oracle.config.model_type
    pictures = [part for part in parts if isinstance(part, Picture)]
    crops = [Image.fromarray(pixels) for each in pictures for pixels, _ in each.crops(family)]
    as_they_are = {"do_resize": False} | ({"do_image_splitting": False} if family == "idefics3" else {})
    processed = image_processor_of(folder)(crops, return_tensors="pt", **as_they_are)
    inputs = {
        key: processed[key] for key in ("pixel_values", "image_grid_thw", "image_position_ids") if key in processed
    }
    ids = torch.tensor([tokens])
    if family != "idefics3":
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE).long()
    with torch.no_grad():
        return oracle(ids, **inputs).logits[0].log_softmax(-1)
