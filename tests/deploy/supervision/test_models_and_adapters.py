"""`ropeway serve` with two real models that each have an adapter called sql, behind keys and two router processes."""

from contextlib import closing
from select import select

import openai
import pytest
import torch
from adapters import save_adapter
from checkpoints import save_model
from openai_calls import LEGACY, call, client_of, send
from servers import eventually, running

from ropeway.router.auth.api_keys import add_api_key

pytestmark = LEGACY
PROMPT = list(b"select")
TENANTS = """
[tenants.limited]
max-concurrency = 2
[tenants.narrow]
models = ["qwen"]
"""
TABLE = """
[[models]]
model = "{folder}/{name}"
served-model-name = "{name}"
lora = ["sql={folder}/{name}-sql"]
max-num-seqs = 1
max-queued-requests = 2
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its `oracles` are transformers' and PEFT's models, by the names that callers give."""
    folder = tmp_path_factory.mktemp("two")
    oracles = {
        "llama": save_model(folder / "llama", "llama"),
        "qwen": save_model(folder / "qwen", "qwen3", head_dim=16),
    }
    (folder / "config.toml").write_text("".join(TABLE.format(folder=folder, name=name) for name in oracles))
    oracles |= {f"{name}:sql": save_adapter(folder / f"{name}-sql", model) for name, model in oracles.items()}
    (folder / "tenants.toml").write_text(TENANTS)
    keys = {tenant: add_api_key(folder / "api-keys.toml", tenant) for tenant in ("all", "limited", "narrow")}
    files = (f"--{flag}={folder}/{flag}.toml" for flag in ("config", "tenants", "api-keys"))
    flags = "--device=cpu", "--threads=1", "--kv-cache-tokens=4096", "--router-processes=2"
    with running("serve", *files, *flags) as server:
        server.oracles, server.keys = oracles, keys
        eventually(lambda: all(len(client(server).models.list().data) == 4 for _ in range(8)), seconds=200)
        yield server


def client(server, tenant="all"):
    """Each has a connection of its own, which may reach either router process."""
    return client_of(server, server.keys[tenant])


def answer(client, model):
    options = {"max_tokens": 8, "temperature": 0, "logprobs": 0, "extra_body": {"return_token_ids": True}}
    reply = client.completions.create(model=model, prompt=PROMPT, **options)
    assert reply.model == model
    return reply.choices[0].token_ids, reply.choices[0].logprobs.token_logprobs


def endless(client, model):
    return client.completions.create(
        model=model, prompt="x", max_tokens=4000, stream=True, extra_body={"ignore_eos": True}
    )


def test_each_name_gets_the_answer_of_its_own_model_and_adapter(server):
    answers = {name: answer(client(server), name) for name in server.oracles}

    for name, (tokens, logprobs) in answers.items():
        with torch.no_grad():
            logits = server.oracles[name](torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert len({tuple(tokens) for tokens, _ in answers.values()}) == 4
    assert answer(client(server, "narrow"), "sql") == answers["qwen:sql"]
    with pytest.raises(openai.BadRequestError, match="llama:sql or qwen:sql"):
        answer(client(server), "sql")
    with pytest.raises(openai.NotFoundError):
        answer(client(server, "narrow"), "llama:sql")


def test_a_quota_spans_the_models_and_the_processes(server):
    limited = client(server, "limited")
    headers = {"Authorization": f"Bearer {server.keys['limited']}"}

    with endless(limited, "llama"), endless(limited, "qwen:sql"):
        bodies = [{"model": name, "prompt": "x"} for name in server.oracles] * 2
        errors = [call(server.http_address, body, headers=headers).error for body in bodies]

    assert {error["message"] for error in errors} == {"the tenant is at its max-concurrency, 2"}


def test_a_flood_of_one_model_is_shed_while_the_other_gives_the_same_bits(server, stack):
    before = answer(client(server), "qwen")
    body = {"model": "llama", "prompt": "x", "max_tokens": 4000, "ignore_eos": True}
    headers = {"Authorization": f"Bearer {server.keys['all']}"}

    flood = [stack.enter_context(closing(send(server.http_address, body, headers=headers))) for _ in range(20)]

    answered, _, _ = select([each.sock for each in flood], [], [], 20)
    assert next(each for each in flood if each.sock in answered).getresponse().status == 429
    assert [answer(client(server), "qwen") for _ in range(4)] == [before] * 4
