"""Rows in ropeway's format that embed an `input`, or rerank `documents` for a `query`."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

import msgspec

from ropeway.batch.columns import NOT_OF_THE_ANSWER, Columns, converted
from ropeway.client import EmbedOptions, RerankOptions

_AT_MOST = msgspec.Meta(min_length=1, max_length=2048)  # This keeps a result within the longest line of its file.
_ADVICE = {
    "encoding_format": "vectors are written as numbers.",
    "truncate": "write it as truncate_prompt_tokens: -1.",
    "top_k": "write it as top_n.",
    "max_tokens_per_doc": "write it as max_document_tokens.",
    "use_activation": "write it as raw_scores.",
    "row_digest": "this is a file of results.",
}


def _fields(options: type[Any], **inputs: Any) -> dict[str, Any]:
    shaping = {name: kind for name, kind in get_type_hints(options).items() if name not in NOT_OF_THE_ANSWER}
    return {"id": str | int, **inputs, **shaping}


_EMBED_FIELDS = _fields(EmbedOptions, input=str | Annotated[list[str], _AT_MOST])
_RERANK_FIELDS = _fields(RerankOptions, query=str, documents=Annotated[list[str], _AT_MOST])


@dataclass(frozen=True)
class PoolingRow:
    line: int
    id: str | int | None
    query: str | None  # None in a row that embeds.
    texts: str | list[str]
    options: dict[str, Any]
    digest: str

    @property
    def names_model(self) -> bool:
        return bool(self.options.get("model"))


def is_pooling_row(row: Mapping[str, Any]) -> bool:
    """Beside a prompt, `input` and `documents` are columns of the user's own."""
    given = {name for name, value in row.items() if value is not None}
    return bool(given & {"input", "documents"}) and not given & {"prompt", "messages"}


class PoolingRows:
    def __init__(self, columns: Columns, flags: Mapping[str, Any]) -> None:
        """Columns of the user's own are noted in `columns`. Of the flags, only those of the call apply."""
        self._to_embed = columns.for_other_rows(_EMBED_FIELDS, _ADVICE)
        self._to_rerank = columns.for_other_rows(_RERANK_FIELDS, _ADVICE)
        self._defaults = {name: flags[name] for name in ("timeout", "priority")}

    def row(self, line: int, row: dict[str, Any]) -> PoolingRow:
        if row.get("documents") is None:
            values = converted(self._to_embed.known_of(row), _EMBED_FIELDS)
            texts = values.pop("input")
        elif row.get("input") is not None:
            raise ValueError("it must have either input, to embed, or documents, to rerank")
        else:
            values = converted(self._to_rerank.known_of(row), _RERANK_FIELDS)
            texts = values.pop("documents")
            if "query" not in values:
                raise ValueError("it has documents, but no query")
        name = values.pop("id", None)
        query = values.pop("query", None)
        whole = json.dumps([name, query, texts, values], sort_keys=True, ensure_ascii=False)
        digest = hashlib.sha256(whole.encode()).hexdigest()[:32]
        return PoolingRow(line, name, query, texts, self._defaults | values, digest)
