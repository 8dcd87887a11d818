"""Internal: the hashes by which a worker's cache knows a block, and by which a router finds the worker that has it.

They are cryptographic, so that no tenant can forge another's.
"""

import struct
from array import array
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import NamedTuple

HASH_BYTES = 16


class ImageRun(NamedTuple):
    """Adjacent placeholder tokens that an image fills. Their ids are the same for every image."""

    start: int
    length: int
    image_hash: bytes


def root_hash(cache_scope: str, adapter_digest: str, short_factors: bool) -> bytes:
    """Return the hash that a chain starts from. `short_factors` is whether LongRoPE's short factors rotate its keys."""
    root = blake2b(cache_scope.encode(), digest_size=32).digest()
    if adapter_digest:
        root = blake2b(adapter_digest.encode(), key=root, digest_size=32).digest()
    if short_factors:
        root = blake2b(key=root, person=b"short factors", digest_size=32).digest()
    return root


def chained_hashes(
    block_hash: bytes, tokens: Sequence[int], block_tokens: int, runs: Iterable[ImageRun] = (), first_block: int = 0
) -> list[bytes]:
    """Return a hash for each full block of `tokens`, which follow the block or the root that has `block_hash`.

    A run goes into the hash of the block in which it starts, and so into all later ones. `runs` may be all of the
    prompt's, in which `tokens` begin after `first_block` blocks.
    """
    images: dict[int, bytes] = {}  # By the end of their block in `data`.
    block_bytes = 4 * block_tokens
    for start, length, image_hash in runs:
        end = (start // block_tokens - first_block + 1) * block_bytes
        images[end] = images.get(end, b"") + struct.pack("<II", start, length) + image_hash

    hashes = []
    data = array("I", tokens).tobytes()
    for end in range(block_bytes, len(data) + 1, block_bytes):
        block = data[end - block_bytes : end]
        if end in images:
            block += images[end]
        block_hash = blake2b(block_hash + block, digest_size=HASH_BYTES).digest()
        hashes.append(block_hash)
    return hashes


def shortened(block_hash: bytes) -> int:
    """Return the 64 bits of a hash that frames carry. They sort as the whole hashes do."""
    return int.from_bytes(block_hash[:8])
