"""The fingerprint that callers see: the workers' fingerprint, hashed with all that the router adds to an answer.

Workers see only token ids and may have no tokenizer files, so they cannot hash this part.
"""

import json
from dataclasses import asdict
from typing import Any

import PIL
import xxhash

from ropeway.router.text.model_folder import ModelFolder

_CHAT_FORM = 3  # Raise this whenever a chat that gave one prompt comes to give another.


class Fingerprints:
    def __init__(
        self,
        model: ModelFolder,
        tool_format: str | None = None,
        separate_reasoning: bool = True,
        trust_message_tokens: bool = False,
    ) -> None:
        optional = {
            "chat form": model.chat_template and _CHAT_FORM,
            "tool template": model.tool_template,
            "tool format": tool_format,
            "separate": separate_reasoning,
            "trust message tokens": trust_message_tokens,
            "pipeline": model.pipeline and [asdict(model.pipeline), model.token_types, model.truncates_left],
            "images": model.image_processor and [asdict(model.image_processor), PIL.__version__],
        }
        # These keys are a stored format: changing one stops answers from being resumed across an upgrade.
        self._text_digest = _digest(
            {
                "tokenizer": model.tokenizer_digest,
                "vocabulary size": model.vocab_size,
                "special tokens": model.special_tokens,
                "chat template": model.chat_template,
                "end-of-turn ids": sorted(model.eos_ids),
                "sampling defaults": model.sampling_defaults,
            }
            | {key: value for key, value in optional.items() if value}
        )

    def public(self, worker_fingerprint: str, adapter_digest: str = "") -> str:
        return _digest([worker_fingerprint, self._text_digest, *filter(None, [adapter_digest])])

    def matches(self, pinned: str, worker_fingerprint: str, adapter_digest: str = "") -> bool:
        """Whether a request that pins a fingerprint, or none, may run on these workers."""
        pinned = pinned.partition("+")[0]  # What follows is for `PromptChoices`.
        return not pinned or pinned == self.public(worker_fingerprint, adapter_digest)


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
