"""The sizes that batches are padded to, so that a few CUDA graphs serve nearly every batch."""

from dataclasses import dataclass

from ropeway.worker.scheduling.limits import Limits

# A larger batch runs eagerly: it keeps the GPU busy for about as long as the host takes to launch the next one.
_PREFILL_TOKENS = (16, 32, 64, 96, *range(128, 1024, 64), *range(1024, 2049, 128))
# Attention launches programs for every chunk that a graph has room for, so the room is kept small.
MAX_PADDED_CHUNKS = 32
# Room for fewer would save no time: the rows are bound by reading weights, and spare programs end at once.
_FEWEST_SEQUENCES = 64


def decode_buckets(limit: int) -> tuple[int, ...]:
    """Ascending. Steps grow with the size: above 64 rows, padding adds under an eighth."""
    sizes, size = [], 1
    while size < limit:
        sizes.append(size)
        size += min(size, max(8, (1 << size.bit_length()) // 16))
    return (*sizes, limit)


def decode_buckets_for(limits: Limits) -> tuple[int, ...]:
    """Return those for the sequences, and then any larger ones that drafts need."""
    for_drafts = [rows for rows in decode_buckets(limits.max_draft_rows) if rows > limits.max_num_seqs]
    return (*decode_buckets(limits.max_num_seqs), *for_drafts)


@dataclass(frozen=True, order=True)
class PrefillBucket:
    """The most that a padded batch with prefill may hold. Any of its sequences may be a decode, and any may sample."""

    tokens: int
    sequences: int

    @property
    def chunks(self) -> int:
        return min(self.sequences, MAX_PADDED_CHUNKS)

    def holds(self, tokens: int, decodes: int, chunks: int) -> bool:
        return tokens <= self.tokens and decodes + chunks <= self.sequences and chunks <= self.chunks


def prefill_buckets(limits: Limits) -> tuple[PrefillBucket, ...]:
    """Ascending by tokens and then by sequences, so the first that holds a batch is the cheapest."""
    doublings = range(limits.max_num_seqs.bit_length())
    sequence_counts = {min(_FEWEST_SEQUENCES << doubling, limits.max_num_seqs) for doubling in doublings}
    token_counts = {min(tokens, limits.max_num_batched_tokens) for tokens in _PREFILL_TOKENS}
    buckets = {
        PrefillBucket(tokens, min(sequences, tokens)) for tokens in token_counts for sequences in sequence_counts
    }
    return tuple(sorted(buckets))
