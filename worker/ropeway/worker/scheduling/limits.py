"""What a scheduler has to work with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    max_num_batched_tokens: int
    blocks: int
    block_tokens: int
    swap_blocks: int = 0
    headroom_tokens: int = 64  # What each sequence must be able to grow by, for a newcomer to be let in.

    def __post_init__(self) -> None:
        assert self.max_num_seqs <= self.max_num_batched_tokens, "every decode needs a token of the budget"
