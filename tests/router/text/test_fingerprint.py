"""The fingerprint that callers see covers the tokenizer, the template and the other settings that a router applies."""

import json
from dataclasses import fields

import pytest
from checkpoints import edit_json, save_sentencepiece_tokenizer
from grpc import StatusCode
from servers import failure_of

from ropeway.router.text.fingerprint import Fingerprints
from ropeway.router.text.model_folder import ModelFolder, read_model_folder

BPE = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "ba": 3}, "merges": ["a b", "b a"]}
FILES = {
    "config.json": {"model_type": "llama", "eos_token_id": [0, 1], "transformers_version": "5.0.0"},
    "tokenizer.json": {"version": "1.0", "model": BPE},
    "tokenizer_config.json": {"bos_token": "a", "eos_token": "b", "chat_template": "{{ messages }}"},
    "generation_config.json": {"temperature": 0.5},
}
TWO_TEMPLATES = [{"name": "default", "template": "{{ messages }}"}, {"name": "tool_use", "template": "{{ tools }}"}]
ENCODER = {"model_type": "modernbert", "hidden_size": 8}
# For each field of `ModelFolder`, a file and an edit of it that changes the field.
EDITS = {
    "tokenizer": ("tokenizer.json", {"model": BPE | {"merges": ["b a", "a b"]}}),
    "tokenizer_digest": ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
    "vocab_size": ("tokenizer.json", {"model": BPE | {"vocab": BPE["vocab"] | {"c": 4}}}),
    "special_tokens": ("tokenizer_config.json", {"bos_token": "ab"}),
    "chat_template": ("tokenizer_config.json", {"chat_template": "{{ messages }}!"}),
    "tool_template": ("tokenizer_config.json", {"chat_template": TWO_TEMPLATES}),
    "eos_ids": ("generation_config.json", {"eos_token_id": 2}),
    "sampling_defaults": ("generation_config.json", {"temperature": 0.6}),
    "pipeline": ("config.json", ENCODER),
    "token_types": ("tokenizer_config.json", {"model_input_names": ["input_ids", "token_type_ids"]}),
    "truncates_left": ("tokenizer_config.json", {"truncation_side": "left"}),
    "image_processor": ("preprocessor_config.json", {"resample": 0}),
}


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        edit_json(tmp_path / name, **content)
    return tmp_path


def fingerprint_of(folder, worker="worker"):
    return Fingerprints(read_model_folder(folder)).public(worker)


def test_the_fingerprint_of_a_known_folder_stays_the_same(folder):
    """With a new value here, no answer can be resumed across the next upgrade."""
    assert fingerprint_of(folder) == "79e33199a4dd5201ebb68bdcf362b30a"


@pytest.mark.parametrize("field", [field.name for field in fields(ModelFolder) if field.name != "positions"])
def test_each_thing_that_the_router_reads_changes_the_fingerprint(folder, field):
    """The positions are left out, because the workers' fingerprint has them."""
    if field in ("token_types", "truncates_left"):  # Generation does not read these.
        edit_json(folder / "config.json", **ENCODER)
    if field == "image_processor":
        edit_json(folder / "config.json", model_type="idefics3", vision_config={})
        edit_json(folder / "preprocessor_config.json", resample=1)
    before = fingerprint_of(folder)
    file, changes = EDITS[field]

    edit_json(folder / file, **changes)

    assert fingerprint_of(folder) != before


def test_the_workers_fingerprint_changes_it(folder):
    assert fingerprint_of(folder, worker="other") != fingerprint_of(folder)


def test_llama_2s_rule_for_leading_spaces_changes_it(folder):
    save_sentencepiece_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    before = fingerprint_of(folder)

    edit_json(folder / "tokenizer_config.json", legacy=True)

    assert fingerprint_of(folder) != before


def test_key_order_unused_keys_and_the_templates_file_change_nothing(folder):
    before = fingerprint_of(folder)

    for name, content in FILES.items():
        (folder / name).write_text(json.dumps(dict(reversed(content.items())), indent=2))
    truncation = {"max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", model=dict(reversed(BPE.items())), truncation=truncation)
    edit_json(folder / "config.json", use_cache=False, eos_token_id=[1, 0])
    edit_json(folder / "tokenizer_config.json", chat_template=..., model_max_length=8)
    (folder / "chat_template.jinja").write_text("{{ messages }}")

    assert fingerprint_of(folder) == before


def test_a_router_resumes_only_an_answer_that_pins_its_whole_fingerprint(router, fake_worker, text_only):
    worker = fake_worker()
    server = router(worker)
    own = fingerprint_of(text_only, worker.fingerprint)
    edit_json(text_only / "tokenizer_config.json", chat_template="{{ messages }}")
    other = fingerprint_of(text_only, worker.fingerprint)
    resume = {"prompt": "abc", "max_tokens": 3, "seed": 1, "resume_token_ids": [ord("a")]}

    assert server.info().fingerprint == own
    answer = server.generate(**resume, fingerprint=own)
    assert (answer.text, answer.responses[0].fingerprint) == ("bc", own)
    for pinned in (other, worker.fingerprint):
        assert failure_of(server.start(**resume, fingerprint=pinned)).code() == StatusCode.UNAVAILABLE
