"""The columns of a trace, under each name that they go by, and the values that they may hold."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ropeway.loadtest.workload.rows import MAX_TOKENS, Segment, WorkloadError

HASH_BLOCK_TOKENS = 512

# In lower case and without separators. After the project's own name come those of the Azure and Mooncake traces.
LENGTHS = {
    "prompt_tokens": ("prompttokens", "contexttokens", "inputlength"),
    "output_tokens": ("outputtokens", "generatedtokens", "outputlength"),
}
OTHERS = {"tenant": ("tenant",), "hash_ids": ("hashids",), "turns": ("turns",), "prompt": ("prompt",)}
TIMES = {"timestamp": ("timestamp", "timestamps", "timestampseconds", "timestampms", "timestampdays")}

# Exactly three decimals are left out: 1.000 is one in some countries and a thousand in others.
_NUMBER = re.compile(r"\+?\d+([.,](?!\d{3}$)\d*)?([eE]\+?\d+)?")
_HASH_ID = re.compile(r"(\d{1,20})(\.0)?")

# A record of a file: its line, and its values under the names that the file gives them.
Entry = tuple[int, dict[str, Any]]


def plain(name: str) -> str:
    return re.sub(r"""[\s"'#._()-]""", "", name.lower())


def find_columns(names: Iterable[str], wanted: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    """For each wanted column that is there, the name that it goes by."""
    found: dict[str, str] = {}
    for name in names:
        for column in (column for column, spellings in wanted.items() if plain(name) in spellings):
            if column in found:
                raise WorkloadError(f"2 columns give {column}; keep one")
            found[column] = name
    return found


def shown(value: Any) -> str:
    return repr(value[:40]) if isinstance(value, str) else json.dumps(value)[:40]


def length(value: Any, column: str) -> int:
    number = float(value.replace(",", ".")) if isinstance(value, str) and _NUMBER.fullmatch(value.strip()) else value
    if not (type(number) in (int, float) and 1 <= number <= MAX_TOKENS and number == int(number)):
        raise WorkloadError(
            f"{column} is {shown(value)}, but must be a whole number from 1 to {MAX_TOKENS}, "
            "with no thousands separator"
        )
    return int(number)


def prefix(value: Any, prompt_tokens: int) -> tuple[Segment, ...]:
    """Each hash names a block of the prompt, of which the last may be short."""
    ids = re.findall(r"[^\s,;\[\]]+", value) if isinstance(value, str) else value or []
    matches = [_HASH_ID.fullmatch(str(each)) for each in ids] if isinstance(ids, list) else [None]
    if not all(matches):
        raise WorkloadError(f"hash_ids is {shown(value)}, but must be a list of whole numbers")
    starts = range(0, prompt_tokens, HASH_BLOCK_TOKENS)
    if len(ids) > len(starts):
        raise WorkloadError(
            f"{len(ids)} hash_ids are too many for {prompt_tokens} tokens; each names {HASH_BLOCK_TOKENS} of them"
        )
    pairs = zip(filter(None, matches), starts, strict=False)
    return tuple(Segment(int(each[1]), min(HASH_BLOCK_TOKENS, prompt_tokens - start)) for each, start in pairs)


def turns(value: Any, column: str) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if not (isinstance(texts, list) and texts and all(isinstance(text, str) and text for text in texts)):
        raise WorkloadError(
            f"{column} is {shown(value)}, but must be a message or a list of messages, none of them empty"
        )
    if any(re.search("[\ud800-\udfff]", text) for text in texts):
        raise WorkloadError(f"{column} holds bytes that are not UTF-8; save the file in UTF-8")
    return texts
