"""Runs batches before any request arrives, to compile kernels, capture graphs and measure memory.

No slot has a block yet, so all but `one_token_prompt` write only to the padding block.
"""

from collections.abc import Iterator

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.sampling import NO_TOKEN
from ropeway.worker.execution.buckets import PrefillBucket
from ropeway.worker.execution.cache_memory import padding_blocks
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.execution.scorer import SLICE_ROWS
from ropeway.worker.scheduling.plan import LAST_TOKEN, MAX_DRAFTS, ImageSpan, NewBlock, Plan, ScoredTokens, Span

CAUSES_OF_NAN = "Its weights are damaged or come from a run that diverged, or its values overflow 16 bits"
_FIRST_TOKEN_ONLY = b"\1"  # A batch with masks has sampling kernels and graphs of its own.


def forms_of_batch(runner: ModelRunner) -> Iterator[None]:
    """Yield once for each form of iteration that the runner has: with adapters, if it has any, and without."""
    if runner.adapters:
        with runner.adapters.warming_up():
            yield
    yield


def warm_up(
    runner: ModelRunner, decodes: int = 0, prefill_tokens: int = 0, max_chunks: int | None = None, image: bool = False
) -> None:
    """Run one batch of this size. Its prefill is cut into as many chunks as there is room for, and each samples.

    With `image`, the first row of its prefill is an image's.
    """
    count = min(prefill_tokens, max_chunks or runner.limits.max_num_seqs - decodes)
    lengths = [min((prefill_tokens + number) // count, runner.max_positions) for number in range(count)]
    chunks = [Span(slot, 0, (0,) * length) for slot, length in enumerate(lengths, decodes)]
    image_spans = (ImageSpan(decodes, 0, range(1), (0,)),) if image else ()
    runner.launch(Plan.of([*(Span(slot, 0) for slot in range(decodes)), *chunks], image_spans=image_spans)).tokens()


def one_token_prompt(runner: ModelRunner, token: int) -> Plan:
    """Return the plan for a prompt in slot 0. It gets a block of its own, where padding cannot disturb it."""
    paddings = padding_blocks(runner.limits)
    blocks = tuple(NewBlock(group, 0, 0, group % padding) for group, padding in enumerate(paddings))
    return Plan.of([Span(0, 0, (token,))], new_blocks=blocks)


def check_logits(runner: ModelRunner) -> None:
    """Refuse a model that can sample nothing."""
    if runner.launch(one_token_prompt(runner, token=0)).tokens() == [NO_TOKEN]:
        raise UnsupportedError(f"the warm-up failed: the model's logits hold NaN or infinity. {CAUSES_OF_NAN}")


def warm_up_every_size(runner: ModelRunner) -> None:
    """Capture every graph and compile every kernel. The largest go first, so that the rest reuse their memory."""
    limits = runner.limits
    for bucket in reversed(runner.prefill_buckets):
        _warm_up_bucket(runner, bucket)
    eager_sizes = sorted({*powers_of_two(limits.max_samples), limits.max_num_seqs})
    for rows in reversed(runner.decode_buckets or eager_sizes):
        if rows // 2 < limits.max_draft_rows:  # No size is more than twice the one before it.
            _warm_up_drafts(runner, min(rows, limits.max_draft_rows))
        if rows <= limits.max_num_seqs:
            warm_up(runner, decodes=rows)
        runner.launch_sampling({0: _FIRST_TOKEN_ONLY}).tokens()
        _warm_up_guesses(runner, rows)
    for rows in reversed(powers_of_two(min(SLICE_ROWS, limits.max_num_batched_tokens))):
        runner.score((_scored(rows),), first_row=0)
    # An eager batch's kernels are chosen by the next power of two of its size, and by whether it is mixed.
    for image in (False, True) if runner.tower else (False,):
        for tokens in reversed(powers_of_two(limits.max_num_batched_tokens)):
            warm_up(runner, prefill_tokens=tokens, image=image)
        if limits.max_num_seqs > 1:
            warm_up(runner, decodes=1, prefill_tokens=1, image=image)
    if runner.shares_keys:  # Only scoring gives many rows to the layers that store no keys.
        for rows in reversed(powers_of_two(limits.max_num_batched_tokens)):
            _warm_up_scoring(runner, rows)
    if runner.draft_replay:
        runner.draft_replay.warm_up()


def warm_up_the_largest(runner: ModelRunner) -> None:
    """Run the batches that need the most memory, as graphs and then eagerly, since a capture empties torch's cache."""
    for _ in forms_of_batch(runner):
        _run_the_largest(runner)
    with runner.eagerly():
        for _ in forms_of_batch(runner):
            _run_the_largest(runner)
            _warm_up_scoring(runner, runner.limits.max_num_batched_tokens)


def _run_the_largest(runner: ModelRunner) -> None:
    if runner.prefill_buckets:
        _warm_up_bucket(runner, runner.prefill_buckets[-1])
    warm_up(runner, decodes=runner.limits.max_num_seqs)
    if runner.limits.max_draft_rows:
        _warm_up_drafts(runner, runner.limits.max_draft_rows)
    _warm_up_guesses(runner, runner.limits.max_num_seqs)
    warm_up(runner, prefill_tokens=runner.limits.max_num_batched_tokens)


def _warm_up_bucket(runner: ModelRunner, bucket: PrefillBucket) -> None:
    decodes = bucket.sequences - bucket.chunks
    warm_up(runner, decodes, bucket.tokens - decodes, bucket.chunks)


def _warm_up_drafts(runner: ModelRunner, rows: int) -> None:
    """Run so many rows of decodes with drafts, or as many as the slots can have."""
    longest = min(1 + MAX_DRAFTS, runner.max_positions)
    lengths = [min(longest, rows - first) for first in range(0, rows, longest)][: runner.limits.max_num_seqs]
    spans = [Span(slot, 0, (LAST_TOKEN, *[0] * (length - 1)), length) for slot, length in enumerate(lengths)]
    runner.launch(Plan.of(spans)).tokens()


def _warm_up_guesses(runner: ModelRunner, rows: int) -> None:
    """Run a step of any multi-token head for so many sequences, or for as many as can have drafts."""
    if runner.head:
        slots = range(min(rows, runner.limits.max_num_seqs, runner.limits.max_draft_rows))
        runner.launch_guess(Plan.of([Span(slot, 0) for slot in slots]), first=False).tokens()


def _warm_up_scoring(runner: ModelRunner, rows: int) -> None:
    """Run a batch of so many rows that all score, so that no layer drops any."""
    starts = range(0, rows, runner.max_positions)[: runner.limits.max_num_seqs]
    lengths = [min(runner.max_positions, rows - start) for start in starts]
    chunks = [Span(slot, 0, (0,) * length, samples=0) for slot, length in enumerate(lengths)]
    runner.launch(Plan.of(chunks, scored=(_scored(sum(lengths)),))).tokens()


def _scored(rows: int) -> ScoredTokens:
    return ScoredTokens(sequence=0, row=0, start=1, token_ids=(0,) * rows, top_logprobs=0, vocab_size=1)


def powers_of_two(limit: int) -> tuple[int, ...]:
    """Return the powers of two below `limit`, and then `limit` itself."""
    return (*(1 << power for power in range((limit - 1).bit_length())), limit)
