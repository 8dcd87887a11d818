"""`helm upgrade`, on a real API server whose real controllers roll the Deployments out."""

import json
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import grpc
import pytest
from api_server import api_server
from chart import CHART, helm
from checkpoints import save_llama
from cluster import Node, cluster_ip, controllers
from released_commands import FILES
from servers import Answer, eventually

from ropeway.protos.inference_pb2 import GenerateRequest
from ropeway.protos.inference_pb2_grpc import InferenceStub

[RELEASED_CHART] = FILES.glob("*.tgz")
CONTEXT = 1 << 18  # An answer of this length outlasts any rollout.
OUTLASTED = 13  # Seconds, well past the workers' drainTimeoutSeconds.


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as api, controllers(api):
        yield api


@pytest.fixture
def namespace(api):
    name = f"test-{secrets.token_hex(4)}"
    assert not api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    assert not api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}, name)
    return name


@pytest.fixture
def upgrade(api, namespace):
    def upgrade(chart, *flags, **values):
        options = f"--kubeconfig={api.kubeconfig}", f"--namespace={namespace}", *flags
        helm("upgrade", "--install", "ropeway", chart, *options, values=values)

    return upgrade


@pytest.mark.parametrize("flag", ["--reset-values", "--reuse-values"])
def test_the_released_charts_workers_keep_their_deployment_when_a_model_is_added(api, namespace, upgrade, flag):
    values = {"insecure": True, "model": "example/chat", "lora": {"enabled": True}, "cache": {"shared": True}}
    values["worker"] = {"replicas": 3, "tensorParallelSize": 2, "flags": {"kv-dtype": "fp8"}}

    def owners():
        """The Deployment of each ReplicaSet of workers, once the controller has seen the last change."""
        deployments = api.listed(namespace, "deployments").values()
        if all(each["status"].get("observedGeneration") == each["metadata"]["generation"] for each in deployments):
            found = [each["metadata"] for each in api.listed(namespace, "replicasets").values()]
            return {each["uid"]: each["ownerReferences"][0]["uid"] for each in found if "worker" in each["name"]}

    upgrade(RELEASED_CHART, **values)
    released = eventually(owners)
    upgrade(CHART, flag, **values)
    upgraded = eventually(owners)
    upgrade(CHART, flag, **values, models={"sql": {"model": "example/sql"}})
    with_two = eventually(owners)

    assert released.items() <= upgraded.items()
    assert set(upgraded.values()) == set(released.values())
    assert upgraded.items() <= with_two.items()
    [added] = with_two.keys() - upgraded.keys()
    assert with_two[added] == api.listed(namespace, "deployments")["ropeway-worker-sql"]["metadata"]["uid"]


def request(model, tokens):
    stopping = {"max_tokens": tokens, "ignore_eos": True}
    return GenerateRequest(model=model, prompt="hi", sampling={"temperature": 0}, stopping=stopping)


@contextmanager
def callers(stub, http_address, model):
    """Keeps asking the model, over connections that stay open, and never tries again. Yields its distinct answers."""
    answers = set()
    done = threading.Event()

    def call_grpc():
        while not done.wait(0.2):
            answers.add(tuple(Answer(list(stub.Generate(request(model, 8), timeout=100))).tokens))

    def call_http():
        body = json.dumps({"model": model, "prompt": "hi", "max_tokens": 2})
        with closing(HTTPConnection(http_address, timeout=100)) as connection:
            while not done.wait(0.2):
                connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                text = response.read()
                assert response.status == 200, text

    with ThreadPoolExecutor(2) as threads:
        tasks = [threads.submit(call_grpc), threads.submit(call_http)]
        try:
            yield answers
        finally:
            done.set()
    for task in tasks:
        task.result()


@pytest.mark.timeout(900)  # It starts a dozen processes, one after another.
def test_no_request_fails_while_a_model_is_added_and_both_are_replaced(api, namespace, upgrade, stack, tmp_path):
    """The first model's two workers fill the node, and the second's lone one has room beside it."""
    for name, layers, sign in ("chat-1", 2, 1), ("chat-2", 2, -1), ("sql", 1, 1):
        model = save_llama(tmp_path / name, max_position_embeddings=CONTEXT, num_hidden_layers=layers)
        model.lm_head.weight.data *= sign
        model.bfloat16().save_pretrained(tmp_path / name)
    flags = {"threads": 1, "speculation": "off", "kv-cache-tokens": CONTEXT + 1024}
    values = {
        "insecure": True,
        "model": str(tmp_path / "chat-1"),
        "router": {
            "replicas": 1,
            "maxConnectionAgeSeconds": 2,
            "drainDelaySeconds": 2,
            "flags": {"served-model-name": "chat"},
        },
        "worker": {"device": "cpu", "maxSurge": 0, "minReadySeconds": 5, "drainTimeoutSeconds": 1, "flags": flags},
        "kvCache": {"hostGiB": 0.1, "disk": {"enabled": True, "sizeGiB": 1}},
    }
    sql = {"model": str(tmp_path / "sql"), "worker": {"replicas": 1, "maxSurge": "auto"}}
    node = stack.enter_context(Node(api, namespace, tmp_path, room={"worker": 2}).running())

    upgrade(CHART, **values)
    node.wait_for_rollouts()
    first_workers = node.endpoints("ropeway-worker")
    address, http_address = (stack.enter_context(cluster_ip(node, "ropeway", port)) for port in ("grpc", "http"))
    stub = InferenceStub(stack.enter_context(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])))

    with callers(stub, http_address, "chat") as chat:
        upgrade(CHART, **values, models={"sql": sql})
        node.wait_for_rollouts()
        assert node.endpoints("ropeway-worker") == first_workers

        with callers(stub, http_address, "sql") as second:
            long = stub.Generate(request("chat", CONTEXT - 16), timeout=800)
            responses = [next(long)]
            values["model"] = str(tmp_path / "chat-2")
            sql["worker"]["flags"] = {"quantize": "int8"}
            upgrade(CHART, **values, models={"sql": sql})
            while any(time.monotonic() < pod.terminated + OUTLASTED for pod in first_workers):
                responses.append(next(long))
            long.cancel()
            node.wait_for_rollouts()

    assert len(Answer(responses).tokens) > 100
    assert len(chat) == 2, "the old weights answered, and then the new"
    assert chat.isdisjoint(second)
    assert set(node.endpoints("ropeway-worker")).isdisjoint(first_workers)
    assert len(node.endpoints("ropeway-worker")) == 2
