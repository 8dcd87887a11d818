"""Image files as cameras and editors write them, and transformers' processors as the oracle for chats with them."""

import base64
import json
import struct
import zlib
from functools import cache
from io import BytesIO

from PIL import ExifTags, Image
from vision_checkpoints import image_processor_of, noise_pixels

_PROCESSORS = {"idefics3": "Idefics3", "gemma3": "Gemma3", "qwen3_5": "Qwen3VL", "gemma4": "Gemma4"}
_TOKEN_ROLES = {
    "gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    "gemma4": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<|audio|>"),
}


def noise(width=50, height=30, seed=0):
    return Image.fromarray(noise_pixels(height, width, seed))


def saved(image, kind="PNG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png(width=50, height=30, seed=0):
    return saved(noise(width, height, seed))


@cache
def black_png(width, height):
    """A whole PNG of one bit a pixel, written without ever holding its pixels."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer = zlib.compressobj(1)
    row = bytes(1 + (width + 7) // 8)
    rows = b"".join(packer.compress(row) for _ in range(height)) + packer.flush()
    header = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def in_base64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{in_base64(data)}"


def said(*pieces, role="user", **fields):
    """A message that both the client and transformers take. A piece is a text, or an image's file."""
    parts = [
        {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image", "url": data_url(piece)}
        for piece in pieces
    ]
    return {"role": role, "content": parts, **fields}


def processor_of(folder):
    """Return transformers' processor without its parts for video and sound, which need torchvision."""
    import transformers

    family = json.loads((folder / "config.json").read_text())["model_type"]
    kind = getattr(transformers, f"{_PROCESSORS[family]}Processor")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=_TOKEN_ROLES.get(family, {}))
    tokenizer.pad_token = tokenizer.eos_token
    absent = dict.fromkeys(set(kind.get_attributes()) - {"tokenizer", "image_processor"})
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(
        image_processor=image_processor_of(folder),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
        **absent,
        **json.loads((folder / "processor_config.json").read_text()),
    )


def processed(processor, messages):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, **options)
