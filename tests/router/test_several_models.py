"""A real router with two models. Their fake workers answer differently, so that a test can tell who answered."""

import asyncio
import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import anthropic
import grpc
import openai
import pytest
from checkpoints import edit_json, save_byte_tokenizer
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from openai_calls import CHAT, LEGACY, call, client_of, said
from otlp import Receiver
from servers import Answer, FakeWorker, Server, eventually, failure_of, launched, running

from ropeway.protos import inference_pb2 as api
from ropeway.protos.inference_pb2_grpc import InferenceStub
from ropeway.router.auth.api_keys import add_api_key
from ropeway.router.server import Router
from ropeway.router.settings import RouterSettings, ServedModel

LONG = 20_000
TENANTS = """
[tenants.only-b]
models = ["b2"]
[tenants.two]
max-concurrency = 2
"""
CONFIG = """
[[models]]
model = "{folder}/a"
served-model-name = ["a"]
worker-address = ["ipc://{folder}/wa"]
max-queued-requests = 2

[[models]]
model = "{folder}/b"
served-model-name = ["b", "b2"]
worker-address = ["ipc://{folder}/wb"]
max-context-tokens = 25000
"""


def worker_for(folder, name):
    """It answers with the first letter of its model's name, for ever."""
    return FakeWorker(f"ipc://{folder}/w{name}", folder / name, lambda *_: ord(name), fingerprint=name, max_num_seqs=2)


def write_files(folder):
    for name in "ab":
        (folder / name).mkdir()
        save_byte_tokenizer(folder / name)
        edit_json(folder / name / "config.json", max_position_embeddings=30_000)
        template = name + "{% for m in messages %}{{ m.content }}{% endfor %}" + "!" * (name == "b")
        edit_json(folder / name / "tokenizer_config.json", chat_template=template)
    (folder / "config.toml").write_text(CONFIG.format(folder=folder))
    (folder / "tenants.toml").write_text(TENANTS)
    return f"--config={folder}/config.toml", f"--tenants={folder}/tenants.toml"


@contextmanager
def two_models(folder, *flags):
    files = write_files(folder)
    with ExitStack() as stack:
        workers = {name: worker_for(folder, name) for name in "ab"}
        stack.callback(lambda: [worker.stop() for worker in workers.values()])
        server = stack.enter_context(running("router", *files, *flags))
        eventually(lambda: health(server, "a") == health(server, "b") == "SERVING")
        yield SimpleNamespace(server=server, workers=workers, folder=folder)


@pytest.fixture(scope="module")
def traces():
    receiver = Receiver()
    yield receiver
    receiver.close()


@pytest.fixture(scope="module")
def shared(tmp_path_factory, traces):
    with two_models(tmp_path_factory.mktemp("m"), f"--otlp-endpoint={traces.endpoints['grpc']}") as both:
        yield both


@pytest.fixture
def server(shared):
    yield shared.server
    for worker in shared.workers.values():
        worker.allow(None)
    eventually(lambda: not any(shared.server.metrics()["ropeway_requests_live"].values()))


def health(server, name):
    reply = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest(service=name), timeout=10)
    return reply.ServingStatus.Name(reply.status)


def refusal(method, request, **options):
    with pytest.raises(grpc.RpcError) as caught:
        method(request, **options)
    return caught.value.code(), caught.value.details()


@contextmanager
def streams(server, count, **fields):
    """Keep so many requests live."""
    before = sum(server.metrics()["ropeway_requests_live"].values())
    calls = [server.start(max_tokens=LONG, **fields) for _ in range(count)]
    try:
        eventually(lambda: sum(server.metrics()["ropeway_requests_live"].values()) == before + count)
        yield
    finally:
        for each in calls:
            each.cancel()


def test_every_grpc_call_goes_to_the_model_that_it_names(server):
    stub = server.stub
    chat = {"messages": said("x")}
    infos = stub.ListModels(api.ListModelsRequest()).models

    assert [(each.model, each.max_context_tokens) for each in infos] == [("a", 30_000), ("b", 25_000)]
    for name, info, prompt in zip(("a", "b2"), infos, (b"ax", b"bx!"), strict=True):
        answer = server.generate(max_tokens=3, model=name)
        first = answer.responses[0]
        assert (answer.text, first.model, first.fingerprint) == (name[0] * 3, name, info.fingerprint)
        assert stub.GetModelInfo(api.GetModelInfoRequest(model=name)) == info
        assert bytes(stub.Tokenize(api.TokenizeRequest(model=name, chat=chat)).token_ids) == prompt
        assert stub.Detokenize(api.DetokenizeRequest(model=name, token_ids=prompt)).text == prompt.decode()
        [worker] = stub.GetStatus(api.GetStatusRequest(model=name)).workers
        assert worker.address.endswith("w" + name[0])


@LEGACY
@pytest.mark.parametrize("name", ["a", "b"])
def test_every_http_route_goes_to_the_model_that_it_names(server, name):
    client = client_of(server)
    claude = anthropic.Anthropic(base_url=f"http://{server.http_address}", api_key="none", max_retries=0)
    asked = {"model": name, "messages": said("x")}
    prompt_tokens = {"a": 2, "b": 3}[name]

    chat = client.chat.completions.create(**asked, max_tokens=2, n=2)
    assert (chat.model, [each.message.content for each in chat.choices]) == (name, [name * 2] * 2)
    chunks = list(client.completions.create(model=name, prompt="x", max_tokens=2, stream=True))
    assert "".join(each.choices[0].text for each in chunks) == name * 2
    assert client.responses.create(model=name, input="x", max_output_tokens=2).output_text == name * 2
    assert claude.messages.create(**asked, max_tokens=2).content[0].text == name * 2
    assert claude.messages.count_tokens(**asked).input_tokens == prompt_tokens
    tokenized = json.loads(call(server.http_address, asked, "/tokenize").text)
    assert (tokenized["count"], tokenized["max_model_len"]) == (
        prompt_tokens,
        client.models.retrieve(name).max_model_len,
    )
    assert [each.id for each in client.models.list()] == ["a", "b", "b2"]


def test_a_request_for_no_model_or_an_unknown_one_is_told_the_names(server):
    stub = server.stub
    for model, code, status in ("", StatusCode.INVALID_ARGUMENT, 400), ("secret", StatusCode.NOT_FOUND, 404):
        error = failure_of(server.start(model=model))
        assert (error.code(), error.details().rpartition("; ")[2]) == (code, "the names are a, b, b2")
        for method in ("Tokenize", "Detokenize", "GetModelInfo", "GetStatus"):
            request = getattr(api, f"{method}Request")(model=model)
            assert refusal(getattr(stub, method), request) == (code, error.details())
        for path, body in {
            CHAT: {"messages": said("x")},
            "/v1/responses": {"input": "x"},
            "/v1/messages": {"messages": said("x"), "max_tokens": 1},
            "/tokenize": {"prompt": "x"},
            "/detokenize": {"tokens": [1]},
        }.items():
            response = call(server.http_address, body | {"model": model}, path)
            assert (response.status, response.error["message"]) == (status, error.details())
    with pytest.raises(openai.NotFoundError) as caught:
        client_of(server).models.retrieve("secret")

    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")
    assert "secret" not in server.get("/metrics")[1]
    assert not any("secret" in line for line in server.log.splitlines() if "/v1/models/" not in line)


def test_an_answer_resumes_only_on_its_own_model(server):
    pinned = {"fingerprint": server.generate(model="a", max_tokens=1).responses[0].fingerprint}
    resumed = {"resume_token_ids": b"aa", "max_tokens": 4, **pinned}

    assert server.generate(model="a", **resumed).text == "aa"
    assert failure_of(server.start(model="b", **resumed)).code() == StatusCode.UNAVAILABLE


def test_metrics_logs_and_spans_carry_the_model(server, traces):
    before = server.metrics()
    server.generate(model="b2", max_tokens=7, tenant="counted")
    failure_of(server.start(model="none", tenant="counted"))
    refusal(server.stub.Detokenize, api.DetokenizeRequest(model="b2", token_ids=[9999]))
    eventually(lambda: len([each for each in server.usage() if each["tenant"] == "counted"]) == 2)
    after = server.metrics()

    tokens = after["ropeway_output_tokens_total"].items()
    assert {labels: count - before["ropeway_output_tokens_total"][labels] for labels, count in tokens} == {
        ("a",): 0,
        ("b",): 7,
    }
    requests = after["ropeway_tenant_requests_total"]
    assert {labels for labels in requests if "counted" in labels} == {("b", "counted"), ("", "counted")}
    assert [each.get("model") for each in server.usage() if each["tenant"] == "counted"] == ["b", None]
    records = [json.loads(line) for line in server.log.splitlines()]
    assert [each.get("model") for each in records if each["message"] == "Request refused"][-1] == "b"
    assert {each["model"] for each in records if each["message"].startswith("Connected to")} == {"a", "b"}
    span = eventually(lambda: [each for each in traces.spans if each.attributes.get("ropeway.tenant") == "counted"])[0]
    assert span.attributes["ropeway.model"] == "b"


def test_a_tenant_that_fills_one_models_slots_and_queue_is_still_served_by_the_other(server, shared):
    shared.workers["a"].allow(0)
    with streams(server, 4, model="a"):
        assert failure_of(server.start(model="a")).code() == StatusCode.RESOURCE_EXHAUSTED
        assert server.generate(model="b", max_tokens=3).text == "bbb"


def test_large_requests_that_wait_for_one_model_leave_memory_for_the_other(server, shared):
    """Each holds reasoning, which never becomes tokens. Together they are at a tenant's limit."""
    large = {"messages": [{"role": "user", "content": "x", "reasoning": "r" * (31 << 20)}]}
    shared.workers["b"].allow(0)
    with streams(server, 4, prompt=None, chat=large, model="b"):
        assert "bytes of requests" in failure_of(server.start(None, chat=large, model="b")).details()
        assert server.generate(None, chat=large, model="a", max_tokens=1).text == "a"


def test_a_tenants_quota_spans_the_models(server, shared):
    for worker in shared.workers.values():
        worker.allow(0)
    with streams(server, 1, model="a", tenant="two"), streams(server, 1, model="b", tenant="two"):
        for model in "ab":
            assert "max-concurrency" in failure_of(server.start(model=model, tenant="two")).details()


def test_one_models_outage_leaves_the_other_ready(server, shared):
    shared.workers["b"].allow(1)
    running_on_b = server.start(model="b", max_tokens=50)
    first = next(running_on_b)

    shared.workers["a"].stop()
    eventually(lambda: health(server, "a") == "NOT_SERVING")
    shared.workers["b"].allow(None)

    assert Answer([first, *running_on_b]).text == "b" * 50
    assert {health(server, name) for name in ("", "ropeway.v1.Inference", "b", "b2")} == {"SERVING"}
    assert (server.http("/readyz"), server.http("/health")) == (200, 200)
    assert failure_of(server.start(model="a")).code() == StatusCode.UNAVAILABLE
    assert failure_of(server.start(model="c")).code() == StatusCode.NOT_FOUND
    assert server.metrics()["ropeway_workers_ready"] == {("a",): 0, ("b",): 1}
    shared.workers["a"] = worker_for(shared.folder, "a")
    eventually(lambda: health(server, "a") == "SERVING")


def test_a_key_reaches_only_its_tenants_models_and_the_file_reloads(tmp_path):
    key = add_api_key(tmp_path / "keys.toml", "only-b")
    headers = {"authorization": f"Bearer {key}"}
    with two_models(tmp_path, f"--api-keys={tmp_path}/keys.toml") as both:
        server = both.server
        client = client_of(server, key)
        hidden, unknown = (failure_of(server.start(model=name, headers=headers)) for name in "ac")

        assert (hidden.code(), hidden.details()) == (unknown.code(), unknown.details().replace('"c"', '"a"'))
        assert hidden.details().endswith("the names are b, b2")
        assert [each.id for each in client.models.list()] == ["b", "b2"]
        listed = server.stub.ListModels(api.ListModelsRequest(), metadata=list(headers.items()))
        assert [each.model for each in listed.models] == ["b"]
        assert 'model="' not in server.get("/metrics")[1]

        (tmp_path / "tenants.toml").write_text('[defaults]\nmodels = ["a", "bee"]')
        server.logged(r"Keeping the old settings.*models has 'bee', which is not served; the names are a, b, b2")
        (tmp_path / "tenants.toml").write_text('[defaults]\nmodels = "a"')
        eventually(lambda: [each.id for each in client.models.list()] == ["a"])
        assert server.generate(model="a", max_tokens=1, headers=headers).text == "a"


@pytest.mark.parametrize("patience", [0, 600])
def test_a_model_is_served_while_another_is_starting_which_the_server_waits_only_so_long_for(
    fake_worker, text_only, monkeypatch, patience
):
    monkeypatch.setattr("ropeway.router.server._OTHER_MODELS_SECONDS", patience)
    quick = fake_worker()
    addresses = {"quick": quick.address, "slow": f"{quick.address}-slow"}
    models = [ServedModel(name, text_only, workers=(address,)) for name, address in addresses.items()]

    def call_meanwhile(router):
        server = Server(None, None)
        with grpc.insecure_channel(eventually(lambda: router.address)) as server.channel:
            server.stub = InferenceStub(server.channel)
            eventually(lambda: health(server, "quick") == "SERVING")
            assert server.generate(model="quick", max_tokens=2).text == "hi"
            assert health(server, "slow") == "NOT_SERVING"
            eventually(lambda: health(server, "") == ("NOT_SERVING" if patience else "SERVING"))
            fake_worker(addresses["slow"])
            eventually(lambda: health(server, "slow") == health(server, "") == "SERVING")

    async def serve():
        router = Router(models, RouterSettings(port=0, http_port=0))
        async with router.serving(own=True):
            await asyncio.to_thread(call_meanwhile, router)

    asyncio.run(serve())


def test_a_router_does_not_start_with_a_misspelt_model_in_its_tenants_file(tmp_path):
    files = write_files(tmp_path)
    (tmp_path / "tenants.toml").write_text('[tenants.x]\nmodels = ["A"]')

    with launched("router", *files, "--port=0", "--http-port=0") as server:
        assert server.process.wait(60) == 1
        assert "[tenants.x] models has 'A', which is not served" in server.log
