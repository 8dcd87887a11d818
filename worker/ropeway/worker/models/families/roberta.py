"""RoBERTa, XLM-R and CamemBERT: BERT with one token type, and with positions that begin after the padding token's."""

from dataclasses import replace

from ropeway.worker.models.encoder_architecture import Classifier, EncoderConfig
from ropeway.worker.models.families import bert
from ropeway.worker.models.values import Settings, size


def read(settings: Settings) -> EncoderConfig:
    config = bert.read(settings)
    padding_id = size(settings, "pad_token_id", 1, minimum=0, maximum=config.positions - 2)
    return replace(
        config,
        positions=config.positions - padding_id - 1,
        padding_id=padding_id,
        token_types=1,
        names=replace(bert.NAMES, prefix="roberta."),
        classifier=Classifier(dense="classifier.dense", out="classifier.out_proj"),
    )
