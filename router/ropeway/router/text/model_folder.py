"""What the router reads from a model's folder: everything but the weights."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ropeway.protos.errors import StartupError
from ropeway.router.text.added_tokens import add_configured_tokens

_SAMPLING_DEFAULTS = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "repetition_penalty": float}
_GEMMA_DEFAULTS = {"vocab_size": 262_208, "max_position_embeddings": 131_072}  # Its checkpoints leave them out.
_LLAMA_TOKENIZERS = ("LlamaTokenizer", "LlamaTokenizerFast")
_UNUSED_TOKENIZER_KEYS = ("version", "truncation", "padding")


@dataclass(frozen=True)
class ModelFolder:
    tokenizer: Tokenizer
    tokenizer_digest: str
    vocab_size: int  # One past the tokenizer's highest id.
    special_tokens: dict[str, str]  # By role, such as "bos_token".
    chat_template: str | None
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    positions: int | None
    tool_template: str | None = None  # Some models have a second chat template, for chats with tools.


def read_model_folder(folder: Path, tokenizer_optional: bool = False, chat_template: Path | None = None) -> ModelFolder:
    """`chat_template` is a file to use in place of all the model's templates."""
    if not (folder / "config.json").exists():
        raise StartupError(f"{folder} has no config.json")
    tokenizer_file = folder / "tokenizer.json"
    stand_in = tokenizer_optional and not tokenizer_file.exists()
    tokenizer = _byte_tokenizer() if stand_in else _read_tokenizer(tokenizer_file)
    config = _read(folder / "config.json")
    if isinstance(text_config := config.get("text_config"), dict):  # The model has a vision tower, which is not served.
        config = text_config | {key: value for key, value in config.items() if value is not None}
    if config.get("model_type") in ("gemma3", "gemma3_text"):
        config = _GEMMA_DEFAULTS | config
    generation = _read(folder / "generation_config.json")
    tokenizer_config = _read(folder / "special_tokens_map.json") | _read(folder / "tokenizer_config.json")

    prepend_scheme = _llama_prepend_scheme(config, tokenizer_config, tokenizer)
    if prepend_scheme:
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    added_tokens = [] if stand_in else add_configured_tokens(tokenizer, tokenizer_config)
    if stand_in:
        vocab_size = _number("vocab_size", config.get("vocab_size"), int)
    else:
        vocab_size = max(tokenizer.get_vocab().values()) + 1
    special_tokens = _special_tokens(tokenizer_config)
    tokenizers_eos = tokenizer.token_to_id(special_tokens.get("eos_token", ""))
    positions_key = "max_position_embeddings" if "max_position_embeddings" in config else "n_positions"  # GPT-2's.
    templates = tokenizer_config.get("chat_template")
    return ModelFolder(
        tokenizer=tokenizer,
        tokenizer_digest=_tokenizer_digest(tokenizer_file, prepend_scheme, added_tokens),
        vocab_size=vocab_size,
        special_tokens=special_tokens,
        chat_template=_read_template(chat_template) if chat_template else _chat_template(folder, templates, "default"),
        tool_template=None if chat_template else _chat_template(folder, templates, "tool_use"),
        # A fine-tune often changes its end-of-turn token in only one of these places.
        eos_ids=_eos_ids(config.get("eos_token_id"), generation.get("eos_token_id"), tokenizers_eos),
        sampling_defaults={
            name: _number(name, generation[name], kind)
            for name, kind in _SAMPLING_DEFAULTS.items()
            if name in generation
        },
        positions=_number(positions_key, config.get(positions_key, 0), int) or None,
    )


def _special_tokens(tokenizer_config: dict[str, Any]) -> dict[str, str]:
    return {
        role: token["content"] if isinstance(token, dict) else token
        for role, token in tokenizer_config.items()
        if role.endswith("_token") and isinstance(token, str | dict)
    }


def _eos_ids(*sources: Any) -> frozenset[int]:
    ids = [each for source in sources for each in (source if isinstance(source, list) else [source])]
    return frozenset(_number("eos_token_id", each, int) for each in ids if each is not None)


def _number(key: str, value: Any, kind: type) -> Any:
    if not isinstance(value, int | float) or not math.isfinite(value) or kind(value) != value:
        wanted = "a whole number" if kind is int else "a number"
        raise StartupError(f"{key} in the model's configuration is {json.dumps(value)}, but must be {wanted}")
    return kind(value)


def _read_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"cannot read {path}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _tokenizer_digest(path: Path, prepend_scheme: str | None, added_tokens: list[Any]) -> str:
    """Hashes the file and not `Tokenizer.to_str()`, whose output changes with the library's version."""
    definition = {key: value for key, value in _read(path).items() if key not in _UNUSED_TOKENIZER_KEYS}
    return xxhash.xxh3_128_hexdigest(json.dumps([definition, prepend_scheme, *added_tokens], sort_keys=True).encode())


def _llama_prepend_scheme(config: dict[str, Any], tokenizer_config: dict[str, Any], tokenizer: Tokenizer) -> str | None:
    """Says where a Llama 2 tokenizer adds a leading space, or returns None for any other tokenizer.

    Its tokenizer.json adds one after every special token, but transformers follows tokenizer_config.json instead.
    """
    if config.get("model_type") != "llama" or tokenizer_config.get("tokenizer_class") not in _LLAMA_TOKENIZERS:
        return None
    if not getattr(tokenizer.model, "byte_fallback", False):  # Some byte-level tokenizers claim the class too.
        return None
    if not tokenizer_config.get("add_prefix_space", True):
        return "never"
    return "always" if tokenizer_config.get("legacy") else "first"


def _byte_tokenizer() -> Tokenizer:
    """For random weights, whose text means nothing: 256 ids are bytes, and the rest have no text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _chat_template(folder: Path, configured: Any, name: str) -> str | None:
    file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
    if (path := folder / file).exists():
        return path.read_text(encoding="utf-8")
    if isinstance(configured, list):
        return next((entry["template"] for entry in configured if entry["name"] == name), None)
    return configured if configured and name == "default" else None


def _read_template(path: Path) -> str:
    try:
        template = path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template: cannot read {path}: {error}") from error
    if not template.strip():
        raise StartupError(f"--chat-template: {path} is empty")
    return template


def _read(path: Path) -> dict[str, Any]:
    """The settings that a file gives a value. A missing file gives none."""
    try:
        settings = dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    return {key: value for key, value in settings.items() if value is not None}
