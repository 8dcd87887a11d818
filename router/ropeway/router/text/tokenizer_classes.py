"""transformers' tokenizer classes, and which of them `AutoTokenizer` picks for a model.

Such a class keeps only the vocabulary, the merges and the post-processor of tokenizer.json. It replaces the other steps
with its own, which are given here in that file's format.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

Settings = dict[str, Any]

_MARK = "▁"  # SentencePiece's space.
_END = "<|endoftext|>"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2_PATTERN = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN3_5_PATTERN = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
MISTRAL_PATTERN = f"{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES

_ROBERTA_TOKENS = {
    **dict.fromkeys(["bos_token", "cls_token"], "<s>"),
    **dict.fromkeys(["eos_token", "sep_token"], "</s>"),
    **{f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")},
}

AS_IN_THE_FILE = "TokenizersBackend"
_NAMES_FOR_THE_FILE = ("PreTrainedTokenizer", "PythonBackend", "BloomTokenizer")
# The class of a family whose files name none. Any other family follows its tokenizer.json.
_USUAL = {
    "gpt2": "GPT2Tokenizer",
    "bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    **dict.fromkeys(["gemma3", "gemma3_text"], "GemmaTokenizer"),
    **dict.fromkeys(["qwen2", "qwen3", "qwen3_moe"], "Qwen2Tokenizer"),
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], "Qwen3_5Tokenizer"),
}
# These have their usual class even if their files name another.
_ALWAYS_USUAL = (
    *("granite", "granitemoe", "granitemoehybrid", "granitemoeshared", "mistral", "mixtral", "phi3"),
    *("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "modernbert"),
    *("glm4_moe", "ministral", "ministral3", "mistral3", "olmo2", "olmo3", "smolvlm"),
)


@dataclass(frozen=True)
class TokenizerClass:
    steps: Settings  # The normalizer, the pre-tokenizer and the decoder.
    byte_level: bool  # Whether it is for a vocabulary of bytes, and not for SentencePiece's.
    special_tokens: dict[str, str] = field(default_factory=dict)  # For the roles that the settings leave out.
    resets_special_tokens: bool = False  # Whether those lose their flags, such as `rstrip`.
    adds_bos: bool | None = None  # Unless it is None, a text gets a BOS or nothing, whatever the post-processor says.
    prepend_scheme: str | None = None  # Where Llama's class adds a space. It decides all of that class's steps.
    model: str = "BPE"
    templates: tuple[str, str] | None = None  # For a text and for a pair, in place of the file's post-processor.
    token_types: bool = False  # Whether it gives them to the model.
    keeps_charsmap: bool = False  # Whether its normalizer is SentencePiece's table from the file.


def class_name(config: Settings, settings: Settings) -> str:
    """`config` is config.json, and `settings` is tokenizer_config.json."""
    model_type = str(config.get("model_type"))
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    auto_map = settings.get("auto_map")
    has_own_code = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    if not named or (model_type in _ALWAYS_USUAL and not has_own_code):
        return _USUAL.get(model_type, AS_IN_THE_FILE)
    name = str(named).removesuffix("Fast")
    return AS_IN_THE_FILE if name in _NAMES_FOR_THE_FILE else name


def split_by(pattern: str) -> Settings:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _byte_level(add_prefix_space: bool, use_regex: bool = True) -> Settings:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def _gpt2(settings: Settings) -> TokenizerClass:
    pre_tokenizer = _byte_level(bool(settings.get("add_prefix_space")))
    steps = {"normalizer": None, "pre_tokenizer": pre_tokenizer, "decoder": _byte_level(True)}
    return TokenizerClass(steps, True, dict.fromkeys(["bos_token", "eos_token", "unk_token"], _END))


def _gpt_neox(settings: Settings) -> TokenizerClass:
    gpt2 = _gpt2(settings)
    steps = gpt2.steps | {"normalizer": {"type": "NFC"}}
    return TokenizerClass(steps, True, gpt2.special_tokens | {"pad_token": "<|padding|>"}, adds_bos=False)


def _qwen(settings: Settings, pattern: str, resets_special_tokens: bool = False) -> TokenizerClass:
    parts = [split_by(pattern), _byte_level(bool(settings.get("add_prefix_space")), use_regex=False)]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": parts}
    steps = {"normalizer": {"type": "NFC"}, "pre_tokenizer": pre_tokenizer, "decoder": _byte_level(True)}
    special_tokens = dict.fromkeys(["eos_token", "unk_token", "pad_token"], _END)
    return TokenizerClass(steps, True, special_tokens, resets_special_tokens)


def _sentencepiece_decoder(strips_a_space: bool) -> Settings:
    spaces = {"type": "Replace", "pattern": {"String": _MARK}, "content": " "}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if strips_a_space else []
    return {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]}


def _llama(settings: Settings) -> TokenizerClass:
    scheme = "always" if settings.get("legacy") else "first"
    if not settings.get("add_prefix_space", True):
        scheme = "never"
    pre_tokenizer = {"type": "Metaspace", "replacement": _MARK, "prepend_scheme": scheme, "split": False}
    steps = {"normalizer": None, "pre_tokenizer": pre_tokenizer, "decoder": _sentencepiece_decoder(scheme != "never")}
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return TokenizerClass(steps, False, special_tokens, prepend_scheme=scheme)


def _code_llama(settings: Settings) -> TokenizerClass:
    llama = _llama(settings | {"legacy": False})
    markers = {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"}
    steps = llama.steps | {"decoder": _sentencepiece_decoder(True)}
    return replace(
        llama, steps=steps, special_tokens=llama.special_tokens | markers, adds_bos=True, prepend_scheme=None
    )


def _gemma(settings: Settings) -> TokenizerClass:
    steps = {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": _MARK},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
        "decoder": _sentencepiece_decoder(False),
    }
    return TokenizerClass(steps, False, {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")})


def _bert(settings: Settings) -> TokenizerClass:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
        "strip_accents": settings.get("strip_accents"),
        "lowercase": settings.get("do_lower_case", True),
    }
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    steps = {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}, "decoder": decoder}
    special_tokens = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
    templates = "{cls_token} $A {sep_token}", "{cls_token} $A {sep_token} $B:1 {sep_token}:1"
    return TokenizerClass(steps, False, special_tokens, model="WordPiece", templates=templates, token_types=True)


def _roberta(settings: Settings) -> TokenizerClass:
    templates = "{cls_token} $A {sep_token}", "{cls_token} $A {sep_token} {sep_token} $B {sep_token}"
    return TokenizerClass(_gpt2(settings).steps, True, _ROBERTA_TOKENS, templates=templates)


def _xlm_roberta(settings: Settings) -> TokenizerClass:
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    spaces = {"type": "Metaspace", "replacement": _MARK, "prepend_scheme": scheme, "split": True}
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]}
    steps = {"pre_tokenizer": pre_tokenizer, "decoder": spaces}
    templates = "{bos_token} $A {eos_token}", "{bos_token} $A {eos_token} {eos_token} $B {eos_token}"
    return TokenizerClass(steps, False, _ROBERTA_TOKENS, model="Unigram", templates=templates, keeps_charsmap=True)


CLASSES: dict[str, Callable[[Settings], TokenizerClass]] = {
    "GPT2Tokenizer": _gpt2,
    "GPTNeoXTokenizer": _gpt_neox,
    "Qwen2Tokenizer": partial(_qwen, pattern=_QWEN2_PATTERN, resets_special_tokens=True),
    "Qwen3_5Tokenizer": partial(_qwen, pattern=_QWEN3_5_PATTERN),
    "LlamaTokenizer": _llama,
    "CodeLlamaTokenizer": _code_llama,
    "GemmaTokenizer": _gemma,
    "BertTokenizer": _bert,
    "RobertaTokenizer": _roberta,
    "XLMRobertaTokenizer": _xlm_roberta,
}
