"""transformers keeps only the vocabulary of many a tokenizer.json, and takes the rest from the tokenizer's class."""

import json
from functools import cache
from itertools import product

import pytest
from checkpoints import edit_json, smol_folder
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_PATTERN

from ropeway.protos.errors import StartupError
from ropeway.router.text.fingerprint import Fingerprints
from ropeway.router.text.model_folder import read_model_folder
from ropeway.worker.models.config import FAMILIES, WITH_VISION

pytest.importorskip("transformers", "5.23")  # Earlier ones choose other classes. A router does not import it.

TEXTS = [
    "नमस्ते दुनिया",
    "In  1905, we're\n\n12.5 cafe\u0301s",
    " a<s>b </s> c<x> d <y> <unk>",
    "<|endoftext|> <bos>é🦩",
    "",
]
TEXTS += ["camelCase a/b ./\n/", "whole"]
BYTE_LEVEL = ["GPT2Tokenizer", "GPTNeoXTokenizerFast", "Qwen2Tokenizer", "Qwen3_5Tokenizer"]
SENTENCEPIECE = ["LlamaTokenizerFast", "CodeLlamaTokenizer", "GemmaTokenizer"]
AS_IN_THE_FILE = ["PreTrainedTokenizerFast", "TokenizersBackend", "BloomTokenizer"]


@cache
def trained(byte_level):
    """Its merges cross every boundary, so each way of splitting a text gives other ids. No class has its steps."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    words = [text[start : start + size] for text in TEXTS[:-1] for start in range(len(text)) for size in (2, 3, 7)]
    tokenizer.train_from_iterator(words, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    pieces = [*model["vocab"], "whole", *([] if byte_level else (f"<0x{byte:02X}>" for byte in range(256)))]
    vocab, merges = {piece: index for index, piece in enumerate(pieces)}, [tuple(pair) for pair in model["merges"]]

    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=byte_level, byte_fallback=not byte_level))
    if byte_level:
        steps = [pre_tokenizers.Digits(), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<s>", AddedToken("</s>", rstrip=True, normalized=False)])
    tokenizer.add_tokens(["<x>"])
    eos = "</s>", tokenizer.token_to_id("</s>")
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[eos])
    return tokenizer.to_str()


def save(folder, model_type, byte_level=True, **settings):
    (folder / "tokenizer.json").write_text(trained(byte_level))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def assert_as_in_transformers(folder):
    oracle, model = AutoTokenizer.from_pretrained(folder), read_model_folder(folder)
    case = [(folder / name).read_text()[:300] for name in ("config.json", "tokenizer_config.json")]
    for text in TEXTS:
        ids = oracle.encode(text)
        assert model.tokenizer.encode(text).ids == ids, case
        assert model.tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=True), case


def fingerprint_of(folder):
    return Fingerprints(read_model_folder(folder)).public("")


def test_qwen3_5_keeps_marks_with_their_letters_though_its_file_has_qwen2s_pattern(tmp_path):
    save(tmp_path, "qwen3_5", tokenizer_class="Qwen2Tokenizer")
    tokenizer = Tokenizer.from_str(trained(True))
    tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(QWEN2_PATTERN), "isolated")
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    assert len(tokenizer.pre_tokenizer.pre_tokenize_str(TEXTS[0])) == 7
    assert len(read_model_folder(tmp_path).tokenizer.pre_tokenizer.pre_tokenize_str(TEXTS[0])) == 2
    assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize("model_type", [*FAMILIES, *WITH_VISION])
def test_every_family_gets_transformers_ids_with_every_class(tmp_path, model_type):
    for name in [*BYTE_LEVEL, "LlamaTokenizer", *AS_IN_THE_FILE]:
        save(tmp_path, model_type, tokenizer_class=name)
        assert_as_in_transformers(tmp_path)
    if not model_type.startswith(("qwen2", "qwen3_5")):
        for name in SENTENCEPIECE:
            save(tmp_path, model_type, byte_level=False, tokenizer_class=name)
            assert_as_in_transformers(tmp_path)
    save(tmp_path, model_type, byte_level=not model_type.startswith("gemma"))
    assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize("name", BYTE_LEVEL + SENTENCEPIECE)
def test_each_class_follows_its_settings_as_in_transformers(tmp_path, name):
    first = Tokenizer.from_str(trained(name in BYTE_LEVEL)).token_to_id("<s>")
    without_x = {first: {"content": "<s>", "special": True}, first + 1: {"content": "</s>", "rstrip": True}}
    renamed = without_x | {first: {"content": "<y>"}, first + 2: {"content": "<x>"}}
    spaces = [{"add_prefix_space": True}, {"add_prefix_space": False, "add_bos_token": True}, {"legacy": True}]
    tokens = [
        {"unk_token": None, "eos_token": "</s>", "bos_token": "<y>"},
        {"additional_special_tokens": ["<x>", "<y>"]},
        {"added_tokens_decoder": without_x},
        {"added_tokens_decoder": renamed},
        {"split_special_tokens": True},
    ]
    for settings in spaces + tokens:
        save(tmp_path, "llama", name in BYTE_LEVEL, tokenizer_class=name, **settings)
        assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "granite", "qwen2"])
def test_the_class_may_be_named_in_config_json_or_have_code_of_its_own(tmp_path, model_type):
    save(tmp_path, model_type)
    edit_json(tmp_path / "config.json", tokenizer_class="GPT2Tokenizer")
    assert_as_in_transformers(tmp_path)

    save(tmp_path, model_type, tokenizer_class="GPT2Tokenizer", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    ids = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False).encode(TEXTS[1])
    assert read_model_folder(tmp_path).tokenizer.encode(TEXTS[1]).ids == ids


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_the_files_of_older_releases_count_unless_the_settings_list_the_added_tokens(tmp_path, name):
    size = Tokenizer.from_str(trained(True)).get_vocab_size()
    edit_json(tmp_path / "special_tokens_map.json", eos_token="<y>")
    edit_json(tmp_path / "added_tokens.json", **{"<y>": size + 1, "<unk>": size, "<x>": size - 1})

    for settings in ({}, {"added_tokens_decoder": {size - 3: {"content": "<s>", "special": True}}}):
        save(tmp_path, "llama", tokenizer_class=name, eos_token="<s>", **settings)
        assert_as_in_transformers(tmp_path)
        assert read_model_folder(tmp_path).eos_ids == {AutoTokenizer.from_pretrained(tmp_path).eos_token_id}


def test_mistrals_pattern_is_mended_if_the_settings_ask(tmp_path):
    save(tmp_path, "mistral", fix_mistral_regex=True)
    definition = json.loads(trained(True))
    vocab = definition["model"]["vocab"]
    vocab |= {f"<{index}>": index for index in range(len(vocab), 100_001)}  # transformers mends only a large one.
    edit_json(tmp_path / "tokenizer.json", model=definition["model"])

    assert_as_in_transformers(tmp_path)


def test_a_template_sees_the_special_tokens_that_only_the_class_gives(tmp_path):
    save(tmp_path, "gemma3_text", byte_level=False, chat_template="{{ bos_token }}")

    assert read_model_folder(tmp_path).special_tokens["bos_token"] == AutoTokenizer.from_pretrained(tmp_path).bos_token


@pytest.mark.parametrize(
    ("model_type", "byte_level", "name"), [("qwen2", False, "TokenizersBackend"), ("gpt2", True, "BertTokenizer")]
)
def test_the_file_is_followed_with_a_warning_if_the_class_is_unknown_or_would_garble_it(
    tmp_path, caplog, model_type, byte_level, name
):
    save(tmp_path, model_type, byte_level, tokenizer_class=name)

    ids = read_model_folder(tmp_path).tokenizer.encode(TEXTS[0]).ids

    assert ids == Tokenizer.from_str(trained(byte_level)).encode(TEXTS[0]).ids
    assert "tokenizer.json is used as it is" in caplog.text


@pytest.mark.parametrize("name", BYTE_LEVEL + SENTENCEPIECE[1:])
def test_a_class_changes_the_fingerprint_only_if_it_changes_the_tokenizer(tmp_path, name):
    """transformers saves the tokenizer that the class has built."""

    def class_counts(folder):
        with_class = fingerprint_of(folder)
        edit_json(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
        return fingerprint_of(folder) != with_class

    save(tmp_path, "llama", name in BYTE_LEVEL, tokenizer_class=name)
    AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    edit_json(tmp_path / "saved/config.json", model_type="llama")

    assert class_counts(tmp_path)
    assert not class_counts(tmp_path / "saved")


def test_the_default_model_splits_spaces_before_a_digit_as_transformers_does():
    assert_as_in_transformers(smol_folder())


def test_template_files_replace_all_the_templates_of_the_settings(tmp_path):
    configured = [{"name": name, "template": f"configured {name}"} for name in ("default", "tool_use")]
    files = "chat_template.jinja", "additional_chat_templates/default.jinja", "additional_chat_templates/tool_use.jinja"
    for number, present in enumerate(product([False, True], repeat=len(files))):
        folder = tmp_path / str(number)
        (folder / "additional_chat_templates").mkdir(parents=True)
        save(folder, "llama", chat_template=configured)
        for name in (name for name, exists in zip(files, present, strict=True) if exists):
            (folder / name).write_text(name)

        templates, model = AutoTokenizer.from_pretrained(folder).chat_template, read_model_folder(folder)

        templates = templates if isinstance(templates, dict) else {"default": templates}
        assert model.tool_template == templates.get("tool_use")
        if "default" in templates:
            assert model.chat_template == templates["default"]


def test_a_folder_with_only_an_older_tokenizer_is_told_how_to_convert_it(tmp_path):
    edit_json(tmp_path / "config.json")
    (tmp_path / "tokenizer.model").touch()

    with pytest.raises(StartupError, match=r"no tokenizer\.json.*AutoTokenizer.*save_pretrained"):
        read_model_folder(tmp_path)
