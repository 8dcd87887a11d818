"""Reads the tokenizer and the chat templates that were saved with an adapter. A worker only passes them to routers."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import xxhash

from ropeway.kernels.errors import UnsupportedError
from ropeway.protos.adapter_text import MAX_TEXT_BYTES, TEXT_FILES


class Text(NamedTuple):
    digest: str
    files: Mapping[str, bytes]


def read_text(folder: Path, vocab_size: int, is_resized: bool) -> Text | None:
    """Return None if routers may treat the adapter's text as the base model's."""
    paths = {name: folder / name for name in TEXT_FILES if (folder / name).exists()}
    if not paths and not is_resized:
        return None
    try:
        if (size := sum(path.stat().st_size for path in paths.values())) > MAX_TEXT_BYTES:
            raise UnsupportedError(f"its tokenizer and templates have {size} bytes, but the most is {MAX_TEXT_BYTES}")
        files = {name: path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        raise UnsupportedError(f"cannot read {error.filename}: {error.strerror}") from None
    for name, content in files.items():
        # Parsing a tokenizer would stall the worker's loop. This finds a file that is cut short, or a Git LFS pointer.
        if name.endswith(".json") and not content.rstrip().endswith(b"}"):
            raise UnsupportedError(f"{paths[name]} is not a whole JSON object: copy or download it again")
    hashes = [f"{name} {xxhash.xxh3_128_hexdigest(content)}" for name, content in files.items()]
    return Text(xxhash.xxh3_128_hexdigest(" ".join([str(vocab_size), *hashes]).encode()), files)
