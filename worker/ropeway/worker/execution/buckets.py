"""The sizes that decode batches are padded to, so that a few CUDA graphs serve every batch."""


def decode_buckets(most: int) -> tuple[int, ...]:
    """Ascending. Steps grow with the size: above 64 rows, padding adds under an eighth."""
    sizes, size = [], 1
    while size < most:
        sizes.append(size)
        size += min(size, max(8, (1 << size.bit_length()) // 16))
    return (*sizes, most)
