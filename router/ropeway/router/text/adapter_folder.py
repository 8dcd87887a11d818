"""Lays an adapter's tokenizer, chat templates and end tokens over those of its base model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ropeway.protos.adapter_text import TEXT_FILES, TOKENIZER_FILES
from ropeway.protos.errors import StartupError
from ropeway.router.text.model_folder import ModelFolder, chat_templates, read_model_folder
from ropeway.router.text.tokenizer_files import read_tokenizer_settings

# A trainer may pad a table to a multiple of the first, with fewer rows than the second.
_PADDING_MULTIPLE = 8
_MOST_PADDING = 128


class AdapterFolders:
    def __init__(self, folder: Path, base: ModelFolder, replaces_template: bool) -> None:
        """`replaces_template` says that `base` has the template of --chat-template, and not its folder's."""
        self._folder = folder
        self._base = base
        self._replaces_template = replaces_template
        self._config = (folder / "config.json").read_bytes()

    def read(self, files: Mapping[str, bytes], rows: int, base_rows: int) -> ModelFolder:
        """`rows` counts the tokens in the adapter's embedding, and `base_rows` those in the model's.

        The sampling defaults stay the model's, as they do in PEFT.
        """
        base, own = self._base, self._read_files(files)
        model = replace(base, eos_ids=base.eos_ids | own.eos_ids)
        if not files.keys().isdisjoint(TOKENIZER_FILES):
            model = replace(
                model,
                tokenizer=own.tokenizer,
                tokenizer_digest=own.tokenizer_digest,
                vocab_size=own.vocab_size,
                special_tokens=base.special_tokens | own.special_tokens,
            )
        if own.chat_template and not self._has_the_replaced_templates(own):
            model = replace(model, chat_template=own.chat_template, tool_template=own.tool_template)
        elif own.tool_template and not own.chat_template:
            model = replace(model, tool_template=own.tool_template)
        if "tokenizer.json" not in files:
            _check_that_rows_have_tokens(model, rows, base_rows)
        self._check_that_tokens_have_rows(model, rows)
        return model

    def _read_files(self, files: Mapping[str, bytes]) -> ModelFolder:
        with TemporaryDirectory(prefix="ropeway-adapter-") as name:
            folder = Path(name)
            (folder / "config.json").write_bytes(self._config)
            for file in files.keys() & TEXT_FILES:
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_bytes(files[file])
            if "tokenizer.json" not in files and not files.keys().isdisjoint(TOKENIZER_FILES):
                self._base.tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
            try:
                return read_model_folder(folder, tokenizer_optional=True)
            except StartupError as error:
                raise StartupError(str(error).replace(f"{folder}/", "its ")) from None

    def _has_the_replaced_templates(self, own: ModelFolder) -> bool:
        """--chat-template also replaces the copy of the model's templates that a trainer saves with an adapter."""
        if not self._replaces_template:
            return False
        templates = chat_templates(self._folder, read_tokenizer_settings(self._folder).get("chat_template"))
        return (own.chat_template, own.tool_template) == (templates.get("default"), templates.get("tool_use"))

    def _check_that_tokens_have_rows(self, model: ModelFolder, rows: int) -> None:
        """A token with no row is harmless, as a trainer's padding token is, unless a chat or its end needs it."""
        templates = f"{model.chat_template} {model.tool_template}"
        by_role = {spelling for role, spelling in model.special_tokens.items() if role in templates}
        for token, added in sorted(model.tokenizer.get_added_tokens_decoder().items()):
            is_needed = token in model.eos_ids or added.content in by_role or added.content in templates
            if token >= rows and is_needed and self._base.tokenizer.id_to_token(token) != added.content:
                raise StartupError(
                    f"its chats need the added token {added.content[:60]!r}, whose id is {token}, but its weights have "
                    f"only {rows} tokens. Train it after resize_token_embeddings(), with the embedding and the head in "
                    "modules_to_save"
                )


def _check_that_rows_have_tokens(model: ModelFolder, rows: int, base_rows: int) -> None:
    """Rows that no token spells could never be sampled, though the adapter was trained to write them."""
    spare = rows - max(model.vocab_size, base_rows)
    if spare > 0 and (rows % _PADDING_MULTIPLE or spare >= _MOST_PADDING):
        raise StartupError(
            f"its weights have {rows} tokens, but the tokenizer has only {model.vocab_size}. "
            "Save the tokenizer that it was trained with in its folder, as tokenizer.json"
        )
