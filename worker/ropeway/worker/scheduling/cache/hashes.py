"""Hashes the blocks of requests and sequences, for the prefix cache."""

from ropeway.protos.block_hashes import ImageRun, chained_hashes, root_hash
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Request, Sequence


class BlockHasher:
    """Chains a hash through a request's full blocks, starting from its cache scope, adapter and rotary factors."""

    def __init__(self, limits: Limits) -> None:
        self._block_tokens = limits.block_tokens
        self._original_context = limits.original_context

    def of_prefill(self, request: Request) -> list[bytes]:
        return chained_hashes(self._root(request), request.prompt + request.output, self._block_tokens, _runs(request))

    def extend(self, sequence: Sequence, blocks: int) -> None:
        """Make sure that the sequence has hashes for so many blocks, whose tokens must be committed."""
        hashes = sequence.block_hashes
        if len(hashes) < blocks:
            last = hashes[-1] if hashes else self._root(sequence.request)
            tokens = sequence.tokens_from(len(hashes) * self._block_tokens)
            hashes += chained_hashes(last, tokens, self._block_tokens, _runs(sequence.request), len(hashes))

    def _root(self, request: Request) -> bytes:
        short_factors = self._original_context is not None and self._original_context.holds(request)
        return root_hash(
            request.scheduling.cache_scope, request.adapter.digest if request.adapter else "", short_factors
        )


def _runs(request: Request) -> list[ImageRun]:
    return [ImageRun(crop.start, crop.tokens, crop.image_hash) for crop in request.crops]
