"""The hashes by which the prefix cache knows a block."""

from array import array
from hashlib import blake2b

from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Request, Sequence


class BlockHasher:
    """Chains a hash through a request's full blocks, starting from its cache scope, adapter and rotary factors.

    The hash is cryptographic, so that no tenant can forge another's.
    """

    def __init__(self, limits: Limits) -> None:
        self._block_tokens = limits.block_tokens
        self._original_context = limits.original_context

    def of_prefill(self, request: Request) -> list[bytes]:
        hashes: list[bytes] = []
        self._append(hashes, request, request.prompt + request.output)
        return hashes

    def extend(self, sequence: Sequence, blocks: int) -> None:
        """Make sure that the sequence has hashes for so many blocks, whose tokens must be committed."""
        hashes = sequence.block_hashes
        if len(hashes) < blocks:
            self._append(hashes, sequence.request, sequence.tokens_from(len(hashes) * self._block_tokens))

    def _append(self, hashes: list[bytes], request: Request, tokens: tuple[int, ...]) -> None:
        """Append a hash for each full block of `tokens`, which follow the blocks that are hashed already."""
        block_hash = hashes[-1] if hashes else self._root(request)
        data = array("I", tokens).tobytes()
        block_bytes = 4 * self._block_tokens
        for end in range(block_bytes, len(data) + 1, block_bytes):
            block_hash = blake2b(block_hash + data[end - block_bytes : end], digest_size=16).digest()
            hashes.append(block_hash)

    def _root(self, request: Request) -> bytes:
        root = blake2b(request.scheduling.cache_scope.encode(), digest_size=32).digest()
        if request.adapter:
            root = blake2b(request.adapter.digest.encode(), key=root, digest_size=32).digest()
        if self._original_context and self._original_context.holds(request):
            root = blake2b(key=root, person=b"short factors", digest_size=32).digest()
        return root
