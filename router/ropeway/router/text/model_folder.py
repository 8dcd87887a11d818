"""What the router reads from a model's folder: everything but the weights."""

import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from ropeway.protos.errors import StartupError
from ropeway.protos.image_processor import PROCESSOR_TEMPLATE, ImageProcessor, read_image_processor
from ropeway.protos.pipeline import Pipeline, read_pipeline
from ropeway.router.images.resizing import within
from ropeway.router.text.json_settings import read_settings, without_nulls
from ropeway.router.text.markup import tool_format_of
from ropeway.router.text.tokenizer_files import byte_tokenizer, load_tokenizer, read_tokenizer_settings

_log = logging.getLogger(__name__)
_SAMPLING_DEFAULTS = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "repetition_penalty": float}
_GEMMA_DEFAULTS = {"vocab_size": 262_208, "max_position_embeddings": 131_072}  # Its checkpoints leave them out.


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
    pipeline: Pipeline | None = None  # Set if it embeds or scores. Only then do the next two matter.
    token_types: bool = False  # Whether the model is told which text of a pair each token is from.
    truncates_left: bool = False
    image_processor: ImageProcessor | None = None  # Set if it takes images.


def read_model_folder(
    folder: Path,
    tokenizer_optional: bool = False,
    chat_template: Path | None = None,
    max_image_tokens: int | None = None,
) -> ModelFolder:
    """`chat_template` is a file to use in place of all the model's templates."""
    if not (folder / "config.json").exists():
        raise StartupError(f"{folder} has no config.json")
    config = without_nulls(read_settings(folder / "config.json"))
    settings = read_tokenizer_settings(folder)
    stand_in = tokenizer_optional and not (folder / "tokenizer.json").exists()
    loaded = byte_tokenizer(settings) if stand_in else load_tokenizer(folder, config, settings)
    tokenizer = loaded.tokenizer
    pipeline = read_pipeline(folder)
    if pipeline and pipeline.lower_case:
        _lower_case_first(tokenizer)
    if isinstance(text_config := config.get("text_config"), dict):
        config = text_config | config
    if config.get("model_type") in ("gemma3", "gemma3_text"):
        config = _GEMMA_DEFAULTS | config
    generation = without_nulls(read_settings(folder / "generation_config.json"))
    if stand_in:
        vocab_size = _number("vocab_size", config.get("vocab_size"), int)
    else:
        vocab_size = max(tokenizer.get_vocab().values()) + 1

    if chat_template:
        templates = {"default": _read_template(chat_template)}
    else:
        templates = chat_templates(folder, settings.get("chat_template"))
    # A class's token that no template uses changes no answer, so it stays out of the fingerprint.
    used_defaults = {role: token for role, token in loaded.default_tokens.items() if role in str(templates)}
    tokenizers_eos = tokenizer.token_to_id((loaded.default_tokens | loaded.special_tokens).get("eos_token", ""))
    tool_format = tool_format_of(templates.get("default") or "")
    turn_ends = [tokenizer.token_to_id(token) for token in tool_format.turn_ends] if tool_format else []
    positions_key = "max_position_embeddings" if "max_position_embeddings" in config else "n_positions"  # GPT-2's.
    positions = _number(positions_key, config.get(positions_key, 0), int) or None
    if pipeline:
        positions = max(pipeline.max_tokens, pipeline.max_query_tokens, pipeline.max_document_tokens)
    return ModelFolder(
        tokenizer=tokenizer,
        tokenizer_digest=loaded.digest,
        vocab_size=vocab_size,
        special_tokens=used_defaults | loaded.special_tokens,
        chat_template=templates.get("default") or None,
        tool_template=templates.get("tool_use"),
        # A fine-tune often changes its end-of-turn token in only one of these places.
        eos_ids=_eos_ids(config.get("eos_token_id"), generation.get("eos_token_id"), tokenizers_eos, turn_ends),
        sampling_defaults={
            name: _number(name, generation[name], kind)
            for name, kind in _SAMPLING_DEFAULTS.items()
            if name in generation
        },
        positions=positions,
        pipeline=pipeline,
        token_types=loaded.token_types,
        truncates_left=loaded.truncates_left,
        image_processor=None if pipeline else _image_processor(folder, max_image_tokens),
    )


def _image_processor(folder: Path, max_tokens: int | None) -> ImageProcessor | None:
    try:
        processor = read_image_processor(folder)
    except StartupError as error:
        _log.warning("Serving text alone, since %s", error)
        return None
    return within(processor, max_tokens) if processor and max_tokens else processor


def _lower_case_first(tokenizer: Tokenizer) -> None:
    own = tokenizer.normalizer or normalizers.Sequence([])
    steps = [own[index] for index in range(len(own))] if isinstance(own, normalizers.Sequence) else [own]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def _eos_ids(*sources: Any) -> frozenset[int]:
    ids = [each for source in sources for each in (source if isinstance(source, list) else [source])]
    return frozenset(_number("eos_token_id", each, int) for each in ids if each is not None)


def _number(key: str, value: Any, kind: type) -> Any:
    if not isinstance(value, int | float) or not math.isfinite(value) or kind(value) != value:
        wanted = "a whole number" if kind is int else "a number"
        raise StartupError(f"{key} in the model's configuration is {json.dumps(value)}, but must be {wanted}")
    return kind(value)


def chat_templates(folder: Path, configured: Any) -> dict[str, Any]:
    """Return the templates by name. Those in files replace a processor's, and that those of tokenizer_config.json."""
    configured = read_settings(folder / PROCESSOR_TEMPLATE).get("chat_template") or configured
    named = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    files = {"default": folder / "chat_template.jinja"} | named
    templates = {name: path.read_text(encoding="utf-8") for name, path in files.items() if path.exists()}
    if isinstance(configured, list):
        in_settings = {entry["name"]: entry["template"] for entry in configured}
    else:
        in_settings = {"default": configured}
    if not templates:
        return in_settings
    return {"default": in_settings.get("default")} | templates  # With no default, transformers would refuse a chat.


def _read_template(path: Path) -> str:
    try:
        template = path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template: cannot read {path}: {error}") from error
    if not template.strip():
        raise StartupError(f"--chat-template: {path} is empty")
    return template
