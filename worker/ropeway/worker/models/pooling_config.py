"""Reads the folder of a model that embeds or scores, and refuses by name whatever would be computed wrongly."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ropeway.kernels.errors import UnsupportedError
from ropeway.protos.errors import StartupError
from ropeway.protos.pipeline import ROBERTAS, Head, Pipeline, read_pipeline
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.config import parse_config, read_with
from ropeway.worker.models.encoder_architecture import EncoderConfig
from ropeway.worker.models.families import bert, modernbert, roberta
from ropeway.worker.models.quantization import read_quantization
from ropeway.worker.models.values import Settings, table

ENCODER_FAMILIES: dict[str, Callable[[Settings], EncoderConfig]] = {
    "bert": bert.read,
    **dict.fromkeys(ROBERTAS, roberta.read),
    "modernbert": modernbert.read,
}


@dataclass(frozen=True)
class PoolingConfig:
    folder: Path
    pipeline: Pipeline
    body: EncoderConfig | ModelConfig
    padding_id: int | None = None  # A decoder's classifier reads the last token that is not this one.


def read_pooling_config(folder: Path, formats: Iterable[tuple[str, str]] | None = None) -> PoolingConfig | None:
    """Return None for a model that generates text. `formats` is as for `read_config`."""
    try:
        pipeline = read_pipeline(folder)
    except StartupError as error:
        raise UnsupportedError(str(error)) from None
    return read_with(partial(_parse, folder, pipeline), folder, formats) if pipeline else None


def _parse(folder: Path, pipeline: Pipeline, given: Settings) -> PoolingConfig:
    settings = {key: value for key, value in given.items() if value is not None}
    head = pipeline.head
    _refuse_own_code(settings, head)
    family = ENCODER_FAMILIES.get(str(settings.get("model_type")))
    if family and not head.score_tokens:
        return PoolingConfig(folder, pipeline, replace(family(settings), quantization=read_quantization(settings)))
    if head.score_tokens:
        body = parse_config(given)
        if body.logits_cap:
            raise UnsupportedError("LogitScore is not supported for a model with final_logit_softcapping")
    else:  # The pipeline has chosen the head, and the divisor is the vocabulary's alone.
        body = replace(parse_config({**given, "architectures": []}), logits_divisor=1.0)
    if any(token >= body.vocab_size for token in head.score_tokens):
        raise UnsupportedError(f"LogitScore has the tokens {list(head.score_tokens)}, but only {body.vocab_size} exist")
    padding_id = (table(settings, "text_config") or settings).get("pad_token_id")
    skips_padding = head.is_classifier and isinstance(padding_id, int)
    return PoolingConfig(folder, pipeline, replace(body, has_head=False), padding_id if skips_padding else None)


def _refuse_own_code(settings: Settings, head: Head) -> None:
    """Such a model often keeps the model_type of a family from which it differs, as by attending both ways."""
    loader = "AutoModelForSequenceClassification" if head.is_classifier else "AutoModel"
    if path := table(settings, "auto_map").get(loader):
        raise UnsupportedError(
            f"config.json: auto_map has {path}, which is code of its own and is never run. "
            f"If the model computes what transformers' {settings.get('model_type')} does, remove auto_map"
        )
