"""Internal: the hashes by which a worker's cache knows a block, and by which a router finds the worker that has it.

They are cryptographic, so that no tenant can forge another's.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

HASH_BYTES = 16


def root_hash(cache_scope: str, adapter_digest: str, short_factors: bool) -> bytes:
    """Return the hash that a chain starts from. `short_factors` is whether LongRoPE's short factors rotate its keys."""
    root = blake2b(cache_scope.encode(), digest_size=32).digest()
    if adapter_digest:
        root = blake2b(adapter_digest.encode(), key=root, digest_size=32).digest()
    if short_factors:
        root = blake2b(key=root, person=b"short factors", digest_size=32).digest()
    return root


def chained_hashes(block_hash: bytes, tokens: Sequence[int], block_tokens: int) -> list[bytes]:
    """Return a hash for each full block of `tokens`, which follow the block or the root that has `block_hash`."""
    hashes = []
    data = array("I", tokens).tobytes()
    block_bytes = 4 * block_tokens
    for end in range(block_bytes, len(data) + 1, block_bytes):
        block_hash = blake2b(block_hash + data[end - block_bytes : end], digest_size=HASH_BYTES).digest()
        hashes.append(block_hash)
    return hashes


def shortened(block_hash: bytes) -> int:
    """Return the 64 bits of a hash that frames carry. They sort as the whole hashes do."""
    return int.from_bytes(block_hash[:8])
