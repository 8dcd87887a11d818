"""Adapters that bring their own tokenizer, chat template or end token, through a router that has none of their files.

The files are those that transformers and PEFT save, and the two are the oracles.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import grpc
import pytest
import torch
from adapters import save_table_adapter
from checkpoints import edit_json, save_llama
from click.testing import CliRunner
from servers import Answer, eventually, failure_of, running
from transformers import AutoTokenizer

from ropeway.cli.main import main
from ropeway.client import Client

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
START, END, WORD = 258, 259, 260  # The tokens that `chatml` adds.
MESSAGES = [{"role": "user", "content": "a ropeway"}]
CHAT = {"prompt": None, "chat": {"messages": MESSAGES}}


def grown_tokenizer(base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>"]})
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.add_tokens(["ropeway"])
    tokenizer.chat_template = CHATML
    return tokenizer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, and PEFT's model of `chatml`. The base model has no chat template."""
    root = tmp_path_factory.mktemp("root")
    base = root / "model"
    save_llama(base)
    edit_json(base / "tokenizer_config.json", chat_template=...)
    oracle = save_table_adapter(root / "chatml", base, 261, modules_to_save=["embed_tokens", "lm_head"])
    edit_json(root / "chatml" / "adapter_config.json", unsloth_training_method="lora")
    grown_tokenizer(base).save_pretrained(root / "chatml")
    for name in ("copy", "changing", "untrained", "broken"):
        save_table_adapter(root / name, base)
    AutoTokenizer.from_pretrained(base).save_pretrained(root / "copy")
    grown_tokenizer(base).save_pretrained(root / "untrained")
    (root / "broken" / "chat_template.jinja").write_text("{% for %}")
    names = "chatml", "copy", "changing", "untrained", "broken"
    (root / "adapters.toml").write_text("\n".join(f'{name} = "{name}"' for name in names))
    return root, oracle


@pytest.fixture(scope="module")
def server(saved):
    flags = ["--device=cpu", "--kv-cache-tokens=8192", "--failover-timeout=120", "--max-loras=30"]
    with running("serve", saved[0] / "model", f"--lora-file={saved[0]}/adapters.toml", *flags) as server:
        yield server


def http(server, path, body=None):
    with closing(HTTPConnection(server.http_address, timeout=60)) as connection:
        connection.request(
            "POST" if body else "GET", path, body and json.dumps(body), {"content-type": "application/json"}
        )
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def prompt_of(folder):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]


def test_a_chat_gets_the_adapters_template_and_added_tokens_and_the_answer_is_pefts(server, saved):
    prompt = prompt_of(saved[0] / "chatml")
    body = {"model": "chatml", "messages": MESSAGES, "max_tokens": 6, "temperature": 0, "return_token_ids": True}

    status, reply = http(server, "/v1/chat/completions", body | {"logprobs": True})

    assert status == 200, reply
    assert reply["prompt_token_ids"] == prompt
    assert {START, END, WORD} <= set(prompt)
    tokens, logprobs = reply["choices"][0]["token_ids"], reply["choices"][0]["logprobs"]["content"]
    expected = saved[1](torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1).max(-1)
    assert tokens == expected.indices.tolist()
    assert [each["logprob"] for each in logprobs] == pytest.approx(expected.values.tolist(), abs=5e-3)


def test_an_answer_ends_at_the_adapters_end_token_and_spells_its_added_tokens(server):
    body = {"model": "chatml", "prompt": "hi", "max_tokens": 2, "logprobs": 0}

    ended, spelt = (http(server, "/v1/completions", body | {"logit_bias": {token: 100}})[1] for token in (END, WORD))

    assert (ended["choices"][0]["finish_reason"], ended["usage"]["completion_tokens"]) == ("stop", 1)
    assert (spelt["choices"][0]["text"], spelt["choices"][0]["logprobs"]["tokens"]) == ("ropeway" * 2, ["ropeway"] * 2)


def test_the_base_model_has_none_of_them(server):
    assert "highest is 257" in failure_of(server.start([WORD])).details()
    assert "no chat template" in failure_of(server.start(**CHAT)).details()
    assert server.generate("ropeway", max_tokens=1).finish.usage.prompt_tokens == 7


def test_grammars_of_both_vocabularies_run_together(server):
    def ask(adapter):
        bias = {WORD: 50, END: 50} if adapter else {}
        return server.generate(adapter=adapter, structured_output={"regex": "(ropeway){3}"}, logit_bias=bias)

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ask, ["", "chatml"] * 2))

    assert [answer.tokens for answer in answers] == [[*b"ropeway" * 3, 257], [WORD] * 3 + [END]] * 2


def test_tokenizing_follows_the_adapter_over_both_apis(server, saved):
    prompt = prompt_of(saved[0] / "chatml")
    tokenized = http(server, "/tokenize", {"model": "chatml", "messages": MESSAGES, "return_token_strs": True})[1]

    assert (tokenized["tokens"], tokenized["token_strs"][0]) == (prompt, "<|start|>")
    assert http(server, "/detokenize", {"model": "chatml", "tokens": [WORD, END]})[1] == {"prompt": "ropeway<|end|>"}
    assert http(server, "/v1/messages/count_tokens", {"model": "chatml", "messages": MESSAGES})[1] == {
        "input_tokens": len(prompt)
    }
    with Client(server.address) as client:
        assert client.tokenize(MESSAGES, adapter="chatml") == prompt
        assert client.detokenize([WORD], adapter="chatml") == "ropeway"
        assert [client.model_info(adapter=name).has_chat_template for name in (None, "chatml")] == [False, True]


def test_the_commands_use_an_adapters_template_though_the_model_has_none(server, tmp_path):
    flags = [f"--target={server.address}", "--max-tokens=8", "--temperature=0"]
    (tmp_path / "rows").write_text(json.dumps({"prompt": MESSAGES[0]["content"], "adapter": "chatml"}))
    text = server.generate(**CHAT, adapter="chatml", max_tokens=8, temperature=0).text

    generated = CliRunner().invoke(main, ["generate", MESSAGES[0]["content"], "--adapter=chatml", *flags])
    CliRunner().invoke(main, ["batch", f"{tmp_path}/rows", f"--out={tmp_path}/out", *flags])

    assert json.loads((tmp_path / "out").read_text())["text"] == text
    assert generated.stdout.strip() == text.strip()


def test_a_copy_of_the_models_tokenizer_just_loads(server):
    answers = [server.generate("hi", adapter=name, seed=1, max_tokens=9) for name in ("copy", "changing")]

    assert answers[0].tokens == answers[1].tokens


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("untrained", "its chats need the added token '<|start|>', whose id is 258, but its weights have only 258"),
        ("broken", "the chat template does not compile"),
    ],
)
def test_an_adapter_whose_text_cannot_be_served_is_refused_with_the_cause(server, name, cause):
    error = failure_of(server.start(adapter=name))
    status, reply = http(server, "/v1/completions", {"model": name, "prompt": "hi"})

    assert (error.code(), status) == (grpc.StatusCode.NOT_FOUND, 404)
    assert cause in error.details()
    assert cause in reply["error"]["message"]
    assert f"The adapter {name} is not served: {cause}" in server.log
    shown = CliRunner().invoke(main, ["status", "--target", server.address]).stdout
    assert f"The adapter {name} failed on the router: {cause}" in shown
    assert name not in [each["id"] for each in http(server, "/v1/models")[1]["data"]]


def test_a_new_template_is_a_new_version_and_no_request_is_told_that_the_adapter_is_unknown(server, saved):
    old = server.generate(adapter="changing", max_tokens=1).responses[0].fingerprint
    shutil.copy(saved[0] / "copy" / "tokenizer.json", saved[0] / "changing")
    (saved[0] / "changing" / "chat_template.jinja").write_text("{{ messages[0].content }}?")

    def has_changed():
        status, reply = http(
            server, "/v1/chat/completions", {"model": "changing", "messages": MESSAGES, "max_tokens": 1}
        )
        assert status in (200, 400), reply
        return status == 200 and reply

    reply = eventually(has_changed)
    resumed = failure_of(server.start(adapter="changing", fingerprint=old, resume_token_ids=[1]))

    assert reply["usage"]["prompt_tokens"] == len("a ropeway?")
    assert resumed.code() == grpc.StatusCode.UNAVAILABLE


def test_a_stream_of_added_tokens_is_the_same_after_its_worker_is_killed(server):
    fields = CHAT | {"adapter": "chatml", "seed": 3, "max_tokens": 2000, "top_logprobs": 0, "logit_bias": {WORD: 4}}
    fields["structured_output"] = {"regex": "[a-z ]{20000}"}
    wanted = server.generate(**fields)

    stream = server.start(**fields)
    first = next(stream)
    server.workers()[0].kill()
    got = Answer([first, *stream])

    assert WORD in got.tokens
    assert got.finish.timings.migrations == 1
    assert (got.tokens, got.text, got.logprobs) == (wanted.tokens, wanted.text, wanted.logprobs)
