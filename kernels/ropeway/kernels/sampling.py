"""The sampler's state and result, shared by every back end. `reference.sampler` spells out the arithmetic.

The state stays on the device, a row for each seat, so that an iteration sends nothing to sample and waits for nothing.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import torch
from torch import Tensor

MAX_TOP_LOGPROBS = 20
NO_TOKEN = -1  # Sampled from a row that holds NaN or +inf, or where every token is ruled out.

# The bits of an entry in `SamplingTable.marks`. The count of a token in the output sits above the two flags.
IN_PROMPT = 1
STOPS = 2
ONCE_IN_OUTPUT = 4

# Noise is SplitMix64 (Steele, Lea and Flood, 2014) used as a hash. These are its increment and multipliers.
GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB


class Real(IntEnum):
    """Columns of `SamplingTable.reals`."""

    TEMPERATURE = 0  # 0 is greedy.
    TOP_P = 1
    MIN_P = 2
    REPETITION_PENALTY = 3
    PRESENCE_PENALTY = 4
    FREQUENCY_PENALTY = 5


class Whole(IntEnum):
    """Columns of `SamplingTable.wholes`."""

    SEED = 0  # Its 64 bits, as a signed number.
    TOP_K = 1  # 0 is no limit.
    VOCAB_SIZE = 2  # Logits from this column up are ignored.
    PROMPT_TOKENS = 3  # A row at position p samples output index p + 1 - PROMPT_TOKENS.
    MIN_TOKENS = 4  # Below this output index, tokens marked STOPS are ruled out.
    TOP_LOGPROBS = 5  # -1 asks for no log-probabilities at all.
    ADJUSTED = 6  # 0: the seat's `marks` and `bias` are stale, and are neither read nor written.


@dataclass(frozen=True)
class SamplingTable:
    reals: Tensor  # [seats, len(Real)] float32
    wholes: Tensor  # [seats, len(Whole)] int64
    marks: Tensor  # [seats, vocab] int32; sampling a token adds ONCE_IN_OUTPUT
    bias: Tensor  # [seats, vocab] float32
    last_tokens: Tensor  # [seats] int32, the next decode's input; 0 after NO_TOKEN

    @classmethod
    def allocate(cls, seats: int, vocab: int, device: torch.device) -> Self:
        return cls(
            reals=torch.zeros(seats, len(Real), dtype=torch.float32, device=device),
            wholes=torch.zeros(seats, len(Whole), dtype=torch.int64, device=device),
            marks=torch.empty(seats, vocab, dtype=torch.int32, device=device),
            bias=torch.empty(seats, vocab, dtype=torch.float32, device=device),
            last_tokens=torch.zeros(seats, dtype=torch.int32, device=device),
        )


@dataclass(frozen=True)
class Sampled:
    """A row for each sample. Entries that a seat did not ask for mean nothing."""

    tokens: Tensor  # [samples] int32
    logprobs: Tensor  # [samples] float32, before bias, penalties, temperature and filters
    top_ids: Tensor  # [samples, MAX_TOP_LOGPROBS] int32, likeliest first, the lower id first among equals
    top_logprobs: Tensor  # [samples, MAX_TOP_LOGPROBS] float32

    @classmethod
    def allocate(cls, samples: int, device: torch.device) -> Self:
        return cls(
            tokens=torch.empty(samples, dtype=torch.int32, device=device),
            logprobs=torch.empty(samples, dtype=torch.float32, device=device),
            top_ids=torch.empty(samples, MAX_TOP_LOGPROBS, dtype=torch.int32, device=device),
            top_logprobs=torch.empty(samples, MAX_TOP_LOGPROBS, dtype=torch.float32, device=device),
        )
