"""Names the kinds of model that no family serves, so that a refusal says more than that a type is unknown."""

import re

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.models.values import Settings

# Each kind is known by the keys of its config.json, of any part of that, or by the words of a model_type.
_KINDS = {
    "latent attention": re.compile(r"^kv_lora_rank$|^deepseek_v[23]"),
    "Mamba layers": re.compile(r"mamba|^ssm_|^hybrid_override_pattern$"),
    "audio": re.compile(r"audio|speech|whisper|wav2vec|voxtral|^(num_mel_bins|sampling_rate|conv_stride)$"),
    "video": re.compile(r"^(?!video_token).*video|^(num_frames|tubelet_size)$"),
}


def refuse_unserved_kind(given: Settings) -> None:
    """Raise `UnsupportedError` if a model whose type is unknown is of a kind that is known to be unsupported."""
    parts = [given, *(each for each in given.values() if isinstance(each, dict))]
    words = [str(part.get("model_type")) for part in parts]
    words += [key for part in parts for key, value in part.items() if value is not None]
    for kind, pattern in _KINDS.items():
        if any(map(pattern.search, words)):
            raise UnsupportedError(
                f"config.json: model_type is {given['model_type']}, a model with {kind}, which is not supported"
            )
