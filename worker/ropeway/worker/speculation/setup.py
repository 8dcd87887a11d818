"""Builds what speculation needs from a worker's settings."""

import math
from dataclasses import replace
from pathlib import Path

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.setup import policy_within
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.speculation.lookup import Lookup
from ropeway.worker.speculation.scheduler import SpeculativeScheduler
from ropeway.worker.speculation.speculator import Drafter, Speculator

# With more rows than these, an iteration is bound by arithmetic, and a draft costs as much as the token that it saves.
_MAX_DRAFT_ROWS = {"cpu": 64, "cuda": 128}


def with_draft_rows(limits: Limits, settings: WorkerSettings, device_type: str) -> Limits:
    if settings.speculation_method(device_type) == "off":
        return limits
    return replace(limits, max_draft_rows=min(_MAX_DRAFT_ROWS[device_type], limits.max_num_batched_tokens))


def speculative_scheduler(limits: Limits, settings: WorkerSettings, drafter: Drafter | None) -> SpeculativeScheduler:
    target_seconds = settings.target_itl_ms / 1000 if settings.target_itl_ms else math.inf
    speculator = Speculator(drafter or Lookup(), limits.max_draft_rows, target_seconds)
    policy = policy_within(limits, settings)
    return SpeculativeScheduler(limits, settings.priority_ageing, settings.prefix_cache, policy, speculator)


def check_same_tokens(folder: Path, draft_folder: Path) -> None:
    """Raise `UnsupportedError` if the models' vocabularies disagree, since no draft would then be accepted.

    Added tokens, and ids that one of them lacks, cost only a few drafts.
    """
    tokens, draft_tokens = _tokens_by_id(folder), _tokens_by_id(draft_folder)
    differing = [each for each in tokens.keys() & draft_tokens.keys() if tokens[each] != draft_tokens[each]]
    if differing:
        first = min(differing)
        raise UnsupportedError(
            f"--draft-model must have the model's tokenizer, but {len(differing)} token ids differ: "
            f"id {first} is {tokens[first]!r} in the model and {draft_tokens[first]!r} in the draft model"
        )


def _tokens_by_id(folder: Path) -> dict[int, str]:
    from tokenizers import Tokenizer  # Only here does a worker need one.

    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise UnsupportedError(f"--draft-model needs both tokenizers, but {path} cannot be read: {error}") from None
    added = tokenizer.get_added_tokens_decoder()
    return {number: token for token, number in tokenizer.get_vocab().items() if number not in added}
