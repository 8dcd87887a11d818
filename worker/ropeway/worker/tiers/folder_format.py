"""The name and the header of an entry's file. docs/reference/formats.md describes them."""

import struct
from hashlib import blake2b, sha256
from typing import NamedTuple, Self

import xxhash

from ropeway.fairness.queue import unsalted_scope

VERSION = 1
_MAGIC = b"ropewayK"
_HEADER = struct.Struct("<8sQQ16s24x")  # The magic, the version, the data's length and the checksum.
HEADER_BYTES = _HEADER.size


class Entry(NamedTuple):
    """Says where an entry is kept. Both parts are hashes, so users' text is never part of a path."""

    owner: str  # The folder of a tenant or a cache group, whatever the salt.
    digest: bytes  # Of the version, the identity, the scope and the key.

    @classmethod
    def of(cls, identity: str, scope: str, key: bytes) -> Self:
        owner = sha256(unsalted_scope(scope).encode()).hexdigest()[:32]
        named = f"{VERSION} {len(identity)} {len(scope)} {identity}{scope}".encode() + key
        return cls(owner, blake2b(named, digest_size=16).digest())

    @property
    def path(self) -> str:
        return f"{self.owner}/{self.digest.hex()}.kv"

    def header(self, data: memoryview) -> bytes:
        """Return the header for this data. The checksum covers the digest, so no file passes under another's name."""
        checksum = xxhash.xxh3_128(self.digest)
        checksum.update(data)  # Unlike the one-shot functions, this releases the GIL in every version.
        return _HEADER.pack(_MAGIC, VERSION, data.nbytes, checksum.digest())
