"""Sampling tables and batches, built from a plain description of each row, and their check against the reference."""

from dataclasses import dataclass, field, replace

import torch
from kernel_backends import oracle, plain

from ropeway.kernels.check.batches import ints
from ropeway.kernels.interface import SampleBatch
from ropeway.kernels.sampling import (
    IN_PROMPT,
    NO_MASK,
    NO_TOKEN,
    ONCE_IN_OUTPUT,
    STOPS,
    FloatParam,
    IntParam,
    SamplingTable,
    mask_words,
)

PROMPT_TOKENS = 7


@dataclass(frozen=True)
class Row:
    temperature: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    top_k: int = 0
    vocab_size: int | None = None
    min_tokens: int = 0
    top_logprobs: int = -1
    index: int = 0  # of the output token to sample
    prompt: tuple[int, ...] = ()
    output: tuple[int, ...] = ()
    stops: tuple[int, ...] = ()
    bias: dict[int, float] = field(default_factory=dict)
    allowed: tuple[int, ...] | None = None  # With None, the row has no mask.

    @property
    def adjusted(self):
        return bool(self.prompt or self.output or self.stops or self.bias)


def slot_rows(rows, vocab, device):
    """Slots run backwards, and every other token of the batch samples, so that no two kinds of index agree."""
    table = SamplingTable.allocate(len(rows) + 1, vocab, torch.device("cpu"))
    table.token_stats.fill_(IN_PROMPT | STOPS | ONCE_IN_OUTPUT)
    table.bias.fill_(torch.nan)
    table.last_tokens.fill_(5)
    slots = range(len(rows), 0, -1)
    for slot, row in zip(slots, rows, strict=True):
        fields = vars(row) | {
            "vocab_size": row.vocab_size or vocab,
            "prompt_tokens": PROMPT_TOKENS,
            "adjusted": int(row.adjusted),
        }
        table.float_params[slot] = torch.tensor([fields[column.name.lower()] for column in FloatParam])
        table.int_params[slot] = torch.tensor([fields[column.name.lower()] for column in IntParam])
        if row.adjusted:
            table.token_stats[slot] = (
                torch.tensor(row.output, dtype=torch.int64).bincount(minlength=vocab) * ONCE_IN_OUTPUT
            )
            table.token_stats[slot, list(row.prompt)] |= IN_PROMPT
            table.token_stats[slot, list(row.stops)] |= STOPS
            table.bias[slot] = 0
            table.bias[slot, list(row.bias)] = torch.tensor(list(row.bias.values()), dtype=torch.float32)

    batch = SampleBatch(ints(slots, device), ints([PROMPT_TOKENS + row.index - 1 for row in rows], device))
    return SamplingTable(*(tensor.to(device) for tensor in vars(table).values())), with_masks(batch, rows, vocab)


def with_masks(batch, rows, vocab):
    """Masks are numbered backwards, and mask 0 is no row's and allows nothing."""
    masked = [at for at in reversed(range(len(rows))) if rows[at].allowed is not None]
    if not masked:
        return batch
    numbers = [masked.index(at) + 1 if at in masked else NO_MASK for at in range(len(rows))]
    bits = [0, *(sum(1 << token for token in set(rows[at].allowed)) for at in masked)]
    data = bytearray().join(each.to_bytes(4 * mask_words(vocab), "little") for each in bits)
    masks = torch.frombuffer(data, dtype=torch.int32).view(len(bits), -1).to(batch.slots.device, copy=True)
    return replace(batch, mask_numbers=ints(numbers, masks.device), masks=masks)


def sample(kernels, logits, rows, layout=torch.clone):
    """What `kernels` samples, and the table that it leaves."""
    table, batch = slot_rows(rows, logits.shape[1], kernels.device)
    return kernels.sample(layout(logits.to(kernels.device, kernels.dtype)), table, batch), table


def checked_tokens(kernels, logits, rows, layout=torch.clone):
    """The sampled tokens, once all that the sampler returns and records is seen to match the reference."""
    logits = logits.to(kernels.dtype)
    actual, table = sample(kernels, logits, rows, layout)
    expected, expected_table = sample(oracle(kernels), logits, rows)

    assert actual.tokens.tolist() == expected.tokens.tolist()
    assert torch.equal(table.last_tokens.cpu(), expected_table.last_tokens)
    assert torch.equal(table.token_stats.cpu(), expected_table.token_stats)
    for at, row in enumerate(rows):
        if row.top_logprobs >= 0 and expected.tokens[at] != NO_TOKEN:
            top = slice(min(row.top_logprobs, row.vocab_size or logits.shape[1]))
            assert actual.top_ids[at, top].tolist() == expected.top_ids[at, top].tolist()
            # In float64, since torch's float32 sum over a whole vocabulary is less accurate than the back ends'.
            logprobs = logits[at, : row.vocab_size].double().log_softmax(0).float()
            torch.testing.assert_close(plain(actual.logprobs[at]), logprobs[expected.tokens[at]])
            torch.testing.assert_close(plain(actual.top_logprobs[at, top]), logprobs[expected.top_ids[at, top]])
    return actual.tokens.tolist()


def seeded(count, **fields):
    return [Row(seed=seed, **fields) for seed in range(count)]


def random_row(rng, logits):
    likely = logits.topk(12).indices.tolist()
    adjustments = {
        "prompt": tuple(rng.sample(likely, 4)),
        "output": tuple(rng.choices(likely, k=8)),
        "stops": tuple(rng.sample(likely, 3)),
        "bias": {token: rng.uniform(-3, 3) for token in rng.sample(likely, 3)},
        "repetition_penalty": rng.choice([1, 0.8, 1.3]),
        "presence_penalty": rng.uniform(-1, 1),
        "frequency_penalty": rng.uniform(-1, 1),
        "min_tokens": rng.randrange(10),
    }
    return Row(
        temperature=rng.choice([0, 0.6, 1, 1.8]),
        top_k=rng.choice([0, 0, 3, 50, 5000]),
        top_p=rng.choice([1, 0.95, 0.5]),
        min_p=rng.choice([0, 0, 0.05]),
        seed=rng.randrange(-(2**63), 2**63),
        index=rng.randrange(10),
        top_logprobs=rng.choice([-1, 0, 3]),
        **rng.choice([{}, adjustments]),
    )
