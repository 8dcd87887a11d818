"""Rows in OpenAI's batch format: each is an HTTP request, with a `custom_id`, a `url` and a `body`."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import click

from ropeway.batch.columns import Columns
from ropeway.cli.flags.request import raw_option, request_options, scoring_options

KEYS = "custom_id", "method", "url", "body"
# These flags have a parameter of the same name and meaning, to which they give a default.
_DEFAULTS = (
    *("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "seed", "logit_bias"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_NOT_FOR_RESPONSES = {
    "min_tokens": "--min-tokens",
    "stop": "--stop",
    "stop_token_ids": "--stop-token-id",
    "ignore_eos": "--ignore-eos",
}
_POOLING_ROUTES = "/v1/embeddings", "/v1/rerank", "/v1/score"  # No flag gives their parameters a default.
_OF_THE_CALL = "priority", "timeout"
_UNSET: tuple[Any, ...] = None, (), {}


@dataclass(frozen=True)
class OpenAIRow:
    line: int
    custom_id: str | int
    url: str
    body: str  # As JSON, with the flags' defaults.
    digest: str
    names_model: bool


@click.command()
@raw_option
@request_options
@scoring_options
def _request_flags() -> None:
    """List the flags that shape a request. This command is never run."""


def is_openai_row(row: Any) -> bool:
    """A row in ropeway's format may have columns of its own with these names, such as a text's `url`."""
    if not isinstance(row, dict) or row.keys() & {"prompt", "messages"}:
        return False
    return "custom_id" in row or (bool(row.keys() & KEYS) and not row.keys() & {"input", "documents"})


def body_defaults(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters that the flags give, and refuse a flag that would have no effect."""
    given = {name: value for name, value in flags.items() if value is not False and value not in _UNSET}
    for option in _request_flags.params:
        if option.name in given and option.name not in (*_DEFAULTS, *_OF_THE_CALL):
            raise click.ClickException(f"{option.opts[0]} does not apply to OpenAI's format; say it in each body")
    return {name: given[name] for name in _DEFAULTS if name in given}


def openai_row(line: int, row: dict[str, Any], columns: Columns, defaults: Mapping[str, Any]) -> OpenAIRow:
    """Check all but the route and the body's parameters, a fault in which fails only its own row."""
    if "params" in row:
        raise ValueError("it is in Anthropic's batch format, with params; OpenAI's has url and body")
    if "response" in row:
        raise ValueError("it is a result, and not a request")
    custom_id, method, url, body = map(columns.known_of(row).get, KEYS)
    if custom_id == "" or isinstance(custom_id, bool) or not isinstance(custom_id, str | int):
        raise ValueError("custom_id must be a text that no other row has")
    if method is not None and str(method).upper() != "POST":
        raise ValueError("method must be POST")
    if not isinstance(url, str):
        raise ValueError('url must be a route, such as "/v1/chat/completions"')
    if not isinstance(body, dict):
        raise ValueError("body must be an object")
    path = url.strip().strip("/").removeprefix("v1/")  # Azure's files leave out the version.
    route = "/v1/rerank" if path == "v2/rerank" else f"/v1/{path}"
    text = json.dumps(_with_defaults(body, route, {} if route in _POOLING_ROUTES else defaults))
    whole = json.dumps([custom_id, route, text], ensure_ascii=False)
    return OpenAIRow(
        line, custom_id, route, text, hashlib.sha256(whole.encode()).hexdigest()[:32], bool(body.get("model"))
    )


def _with_defaults(body: dict[str, Any], route: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A null is a parameter left out. An answer is written whole, so nothing that concerns a stream is kept."""
    own = {name: value for name, value in body.items() if value is not None}
    for name, flag in _NOT_FOR_RESPONSES.items():
        if route == "/v1/responses" and name in defaults:
            raise ValueError(f"{route} has no parameter for {flag}")
    merged = dict(defaults)
    limit = merged.pop("max_tokens", None)
    if limit is not None and "max_completion_tokens" not in own:
        merged["max_output_tokens" if route == "/v1/responses" else "max_tokens"] = limit
    return {name: value for name, value in (merged | own).items() if name not in ("stream", "stream_options")}
