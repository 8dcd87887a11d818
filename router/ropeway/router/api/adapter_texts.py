"""Fetches from the workers the tokenizers and chat templates that adapters bring, and keeps each while it is listed."""

import asyncio
import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ropeway.protos import link_pb2
from ropeway.protos.errors import StartupError
from ropeway.router.requests.model_text import ModelText
from ropeway.router.settings import RouterSettings
from ropeway.router.text.adapter_folder import AdapterFolders
from ropeway.router.text.model_folder import ModelFolder
from ropeway.router.workers.fleet import Fleet

_log = logging.getLogger(__name__)
MAX_TEXTS = 32  # Those that differ in meaning. Each may hold a tokenizer of a few hundred megabytes.
_RETRY_SECONDS = 0.2


class AdapterTexts:
    """Texts are read on a thread, one at a time, and as soon as they are listed, so that few requests wait for one."""

    def __init__(self, folder: Path, model: ModelFolder, settings: RouterSettings, fleet: Fleet) -> None:
        self.base = ModelText(model, settings)
        self._folders = AdapterFolders(folder, model, replaces_template=settings.chat_template is not None)
        self._settings = settings
        self._fleet = fleet
        self.last_names: Collection[str] = ()  # Those of the adapters, when a worker was last ready.
        # Both are by the text's digest.
        self._texts: dict[str, ModelText] = {}
        self._refusals: dict[str, str] = {}

    def of(self, adapter_digest: str) -> ModelText | None:
        """Return None if the text has not been read yet, or was refused."""
        digest = self._fleet.texts.get(adapter_digest)
        return self._texts.get(digest) if digest else self.base

    def refusal(self, adapter_digest: str) -> str | None:
        return self._refusals.get(self._fleet.texts.get(adapter_digest, ""))

    async def follow(self) -> None:
        fleet = self._fleet
        while True:
            fleet.texts_changed.clear()
            listed = dict.fromkeys(fleet.texts.values())
            if fleet.ready():  # Otherwise the same workers may be about to come back.
                self._keep_only(listed)
                self.last_names = fleet.adapters.keys()
            missing = next((each for each in listed if each not in self._texts and each not in self._refusals), None)
            if missing is None:
                await fleet.texts_changed.wait()
            elif message := await fleet.fetch_text(missing):
                await self._add(message)
            else:
                await asyncio.sleep(_RETRY_SECONDS)

    def _keep_only(self, listed: dict[str, None]) -> None:
        has_made_room = not self._texts.keys() <= listed.keys()
        self._texts = {digest: text for digest, text in self._texts.items() if digest in listed}
        self._refusals = {
            digest: why for digest, why in self._refusals.items() if digest in listed and not has_made_room
        }

    async def _add(self, message: link_pb2.AdapterText) -> None:
        fleet = self._fleet
        base_rows = min((each.vocab_size for each in fleet.welcomes()), default=message.vocab_size)
        known = list(dict.fromkeys([self.base, *self._texts.values()]))
        try:
            self._texts[message.digest] = await asyncio.to_thread(self._read, message, base_rows, known)
        except Exception as error:  # Whatever is wrong with one adapter, the others must be served.
            why = str(error) if isinstance(error, StartupError) else f"its text files cannot be read: {error!r}"
            self._refusals[message.digest] = why
            for name, versions in fleet.adapters.items():
                if message.digest in map(fleet.texts.get, versions):
                    _log.error("The adapter %s is not served: %s", name, why)

    def _read(self, message: link_pb2.AdapterText, base_rows: int, known: list[ModelText]) -> ModelText:
        """Return a known text if it means the same. Otherwise the new one shares a tokenizer if it can."""
        model = self._folders.read(message.files, message.vocab_size, base_rows)
        rows = None if message.vocab_size == base_rows else message.vocab_size
        for other in (each.model for each in known):
            if (other.tokenizer_digest, other.special_tokens) == (model.tokenizer_digest, model.special_tokens):
                model = replace(model, tokenizer=other.tokenizer)
                break
        for text in known:
            if text.model == model and text.rows == rows:
                return text
        if len(known) > MAX_TEXTS:
            raise StartupError(f"other adapters already have {MAX_TEXTS} distinct tokenizers or templates: remove one")
        return ModelText(model, self._settings, rows)
