"""Checks that a draft model suits its target."""

from pathlib import Path

from ropeway.kernels.errors import UnsupportedError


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
