"""Builds from a folder's files the tokenizer that transformers' `AutoTokenizer` would, without importing it."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from ropeway.protos.errors import StartupError
from ropeway.router.text.added_tokens import add_configured_tokens, spellings_by_role
from ropeway.router.text.json_settings import read_settings, without_nulls
from ropeway.router.text.tokenizer_classes import (
    AS_IN_THE_FILE,
    CLASSES,
    MISTRAL_PATTERN,
    Settings,
    TokenizerClass,
    class_name,
    split_by,
)

_log = logging.getLogger(__name__)
_UNUSED_KEYS = ("version", "truncation", "padding")
_OPTIONS_THAT_CLASSES_CLEAR = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")


class LoadedTokenizer(NamedTuple):
    tokenizer: Tokenizer
    digest: str
    special_tokens: dict[str, str]  # By role, those that the files name.
    default_tokens: dict[str, str]  # Those that only the class names.
    token_types: bool = False  # Whether transformers would give them to the model.
    truncates_left: bool = False


def read_tokenizer_settings(folder: Path) -> Settings:
    """Return tokenizer_config.json, with its nulls. Before it listed the added tokens, another file outranked it."""
    settings = read_settings(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    return settings | read_settings(folder / "special_tokens_map.json")


def load_tokenizer(folder: Path, config: Settings, given: Settings) -> LoadedTokenizer:
    """`config` is config.json, and `given` is from `read_tokenizer_settings`."""
    path = folder / "tokenizer.json"
    if not path.exists():
        raise StartupError(
            f"{folder} has no tokenizer.json. If it has an older kind of tokenizer, transformers can convert that: "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    settings, stored = without_nulls(given), without_nulls(read_settings(path))
    try:
        kind = _tokenizer_class(class_name(config, settings), settings, stored)
        own_steps = kind.steps | (_charsmap_alone(stored) if kind.keeps_charsmap else {})
        steps = _changed_steps(stored, own_steps) or _mended_mistral_pattern(stored, config, settings)
        options = _changed_options(stored, kind) if kind.steps and kind.model == "BPE" else {}
        others = _changed_added_tokens(stored, settings) if kind.steps else {}
        model = stored["model"] | options
        tokenizer = Tokenizer.from_str(json.dumps(stored | steps | others | {"model": model}))
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"cannot read {path}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()

    default_tokens = {role: token for role, token in kind.special_tokens.items() if role not in given}
    older = {} if "added_tokens_decoder" in settings else read_settings(folder / "added_tokens.json")
    added = add_configured_tokens(tokenizer, settings, default_tokens, older, kind.resets_special_tokens)
    special_tokens = spellings_by_role(settings)
    if kind.adds_bos is not None:
        bos = (default_tokens | special_tokens).get("bos_token") if kind.adds_bos else None
        others |= _start_texts_with(tokenizer, bos)
    if kind.templates:
        others |= _lay_out_with(tokenizer, kind.templates, default_tokens | special_tokens)
    if settings.get("split_special_tokens"):
        tokenizer.encode_special_tokens = True
        others["split_special_tokens"] = True

    digest = _digest(stored, kind.prepend_scheme or steps or None, *added, *filter(None, [options, others]))
    inputs = settings.get("model_input_names")
    token_types = "token_type_ids" in inputs if isinstance(inputs, list) else kind.token_types
    side = settings.get("truncation_side") or stored.get("truncation", {}).get("direction")
    return LoadedTokenizer(tokenizer, digest, special_tokens, default_tokens, token_types, side in ("left", "Left"))


def byte_tokenizer(given: Settings) -> LoadedTokenizer:
    """For random weights, whose text means nothing: 256 ids are bytes, and the rest have no text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return LoadedTokenizer(tokenizer, _digest({}, None), spellings_by_role(given), {})


def _digest(stored: Settings, *changes: Any) -> str:
    """Hash the file and what was changed in it. `Tokenizer.to_str()` would change with the library's version."""
    definition = {key: value for key, value in stored.items() if key not in _UNUSED_KEYS}
    return xxhash.xxh3_128_hexdigest(json.dumps([definition, *changes], sort_keys=True).encode())


def _tokenizer_class(name: str, settings: Settings, stored: Settings) -> TokenizerClass:
    """A class with no steps follows the file."""
    byte_level = '"ByteLevel"' in json.dumps([stored.get("pre_tokenizer"), stored.get("decoder")])
    if name in CLASSES:
        kind = CLASSES[name](settings)
        if _model_type(stored["model"]) == kind.model and kind.byte_level == byte_level:
            return kind
        _log.warning("tokenizer.json is used as it is, since %s is for another kind of vocabulary", name)
    elif name != AS_IN_THE_FILE:
        _log.warning("tokenizer.json is used as it is, since the class %s is unknown. Its ids may differ", name)
    return TokenizerClass({}, byte_level)


def _model_type(model: Settings) -> str:
    """Older files leave the type out."""
    if "merges" in model:
        return "BPE"
    return str(model.get("type") or ("Unigram" if isinstance(model.get("vocab"), list) else "WordPiece"))


def _charsmap_alone(stored: Settings) -> Settings:
    """Return as the whole normalizer the table of SentencePiece that is among the file's, if one is."""
    normalizer = stored.get("normalizer", {})
    tables = [each for each in normalizer.get("normalizers", [normalizer]) if each.get("type") == "Precompiled"]
    return {"normalizer": tables[0] if tables else None}


def _changed_steps(stored: Settings, steps: Settings) -> Settings:
    return {key: step for key, step in steps.items() if _meaning(key, step) != _meaning(key, stored.get(key))}


def _meaning(key: str, step: Any) -> Any:
    """Return a step without the options that change no id and no text."""
    if isinstance(step, list):
        return [_meaning(key, each) for each in step]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "ByteLevel":
        return "ByteLevel" if key == "decoder" else (step.get("add_prefix_space"), step.get("use_regex", True))
    return {name: _meaning(key, each) for name, each in step.items()}


def _changed_options(stored: Settings, kind: TokenizerClass) -> Settings:
    """Return the options of BPE that the class sets otherwise than the file."""
    model = stored["model"]
    cleared = [*_OPTIONS_THAT_CLASSES_CLEAR, *(["unk_token"] if kind.byte_level else [])]
    options: Settings = {option: None for option in cleared if model.get(option)}
    if bool(model.get("byte_fallback")) == kind.byte_level:
        options["byte_fallback"] = not kind.byte_level
    return options


def _changed_added_tokens(stored: Settings, settings: Settings) -> Settings:
    """If the settings list the added tokens, a class has only those. So the file's are dropped unless they agree."""
    if not isinstance(numbered := settings.get("added_tokens_decoder"), dict):
        return {}
    special = {each.get("content"): bool(each.get("special")) for each in numbered.values() if isinstance(each, dict)}
    special |= {spelling: True for spelling in spellings_by_role(settings).values() if spelling in special}
    agree = all(special.get(token["content"]) == token["special"] for token in stored.get("added_tokens", []))
    return {} if agree else {"added_tokens": []}


def _mended_mistral_pattern(stored: Settings, config: Settings, settings: Settings) -> Settings:
    """Some of Mistral's files split words by a wrong pattern, which transformers replaces if the settings ask."""
    parts = stored.get("pre_tokenizer", {}).get("pretokenizers")
    is_mistral = config.get("model_type") in ("mistral", "mistral3", "ministral")
    if not (parts and settings.get("fix_mistral_regex") and is_mistral):
        return {}
    mended = {"type": "Sequence", "pretokenizers": [split_by(MISTRAL_PATTERN), *parts[1:]]}
    return _changed_steps(stored, {"pre_tokenizer": mended})


def _lay_out_with(tokenizer: Tokenizer, templates: tuple[str, str], spellings: dict[str, str]) -> Settings:
    """Put a class's special tokens around a text and a pair. Return what the fingerprint must learn of it."""
    try:
        single, pair = (template.format_map(spellings) for template in templates)
        used = {spelling for role, spelling in spellings.items() if f"{{{role}}}" in templates[1]}
        tokens = [(spelling, tokenizer.token_to_id(spelling)) for spelling in sorted(used)]
        tokenizer.post_processor = processors.TemplateProcessing(single, pair, tokens)
    except (KeyError, TypeError, ValueError) as error:
        raise StartupError(f"tokenizer_config.json lacks a special token that its class needs: {error}") from error
    return {"post_processor": [single, pair]}


def _start_texts_with(tokenizer: Tokenizer, bos: str | None) -> Settings:
    """Have the tokenizer add only this token to a text, or none. Return what the fingerprint must learn of it."""
    tokens = [(bos, tokenizer.token_to_id(bos))] if bos else []
    if tokenizer.encode("").ids == [token for _, token in tokens]:
        return {}
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos or ''} $A".strip(), special_tokens=tokens)
    return {"post_processor": tokens}
