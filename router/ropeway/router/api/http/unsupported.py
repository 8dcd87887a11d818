"""The parameters of other routes and other servers that would change an answer, and what to use in their place.

A route that lacks one refuses it, even if it ignores the fields that it does not know.
"""

import json
from collections.abc import Collection
from typing import Any

from ropeway.router.api.http.failures import Refusal

_GUIDED = "guided_json", "guided_regex", "guided_choice", "guided_grammar"
# Each group has the names that different APIs give to one thing.
_SYNONYMS = (
    ("max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens"),
    ("stop", "stop_sequences"),
    ("system", "instructions"),
    ("structured_outputs", "text", "output_config", "response_format", *_GUIDED),
    ("reasoning_effort", "reasoning", "thinking", "thinking_token_budget", "enable_thinking"),
)
_NOT_STORED = "nothing is stored, so have the client set store: false and send the whole history in input"
_ADVICE = {
    "priority": "use service_tier",
    "request_id": "send it in the header x-request-id",
    "chat_template": "start the server with --chat-template",
    "messages": "send texts in input",
    "documents": "put it in chat_template_kwargs",
    **dict.fromkeys(("bad_words", "allowed_token_ids"), "use logit_bias, or a grammar"),
    **dict.fromkeys(("previous_response_id", "conversation", "item_reference"), _NOT_STORED),
}
# Each has the values that ask for nothing, and so are accepted.
UNSUPPORTED: dict[str, list[Any]] = {
    **{name: [] for group in _SYNONYMS for name in group},
    **{name: [] for name in ("audio", "moderation", "prediction", "web_search_options")},
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "parallel_tool_calls": [True],
    "suffix": [""],
    **{name: [1] for name in ("n", "best_of")},
    **{name: [False] for name in ("echo", "logprobs")},
    "top_logprobs": [0],
    # The rest are vLLM's.
    **{name: [] for name in ("chat_template", "request_id", "allowed_token_ids", "prompt_embeds", "prompt_logprobs")},
    **{name: [] for name in ("documents", "logits_processors", "repetition_detection")},
    **{name: [[]] for name in ("bad_words", "stop_token_ids")},
    **{name: [False] for name in ("use_beam_search", "include_stop_str_in_output", "ignore_eos", "return_token_ids")},
    **{name: [0] for name in ("priority", "min_tokens")},
    "length_penalty": [1],
    "truncation_side": ["left"],
}


def advice_for(name: str, served: Collection[str] = ()) -> str:
    """Say what to do in place of the parameter `name`, on a route that has the parameters `served`."""
    synonyms = [each for group in _SYNONYMS if name in group for each in group if each in served]
    return f"use {synonyms[0]}" if synonyms else _ADVICE.get(name, "leave it out")


def not_supported(name: str, neutral: list[Any], served: Collection[str]) -> Refusal:
    alternative = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
    return Refusal(f"{name} is not supported: {advice_for(name, served)}{alternative}", name, "unsupported_parameter")
