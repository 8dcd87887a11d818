"""Embeddings and reranking through a real router, whose scripted workers answer with a hash of each input."""

import json
import math
import struct
from base64 import b64decode
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from types import SimpleNamespace

import grpc
import numpy as np
import openai
import pytest
from checkpoints import BOS, EOS, edit_json
from grpc import StatusCode
from otlp import Receiver
from pooling_checkpoints import save_pair_tokenizer
from scripted_pooling import WIDTH, ScriptedPooler, vector_of
from servers import FakeWorker, eventually, failure_of, running

from ropeway.protos import inference_pb2 as api

LIMIT = 128
MODEL = """
[[models]]
model = "{folder}/{name}"
served-model-name = ["{name}"]
worker-address = ["ipc://{folder}/{name}1", "ipc://{folder}/{name}2"]
max-queued-requests = 2
max-queued-tokens = 1000
"""
PASSAGES = [f"passage {index:04} " + "x" * (index % 50) for index in range(2048)]


def ids_of(text):
    return [BOS, *text.encode(), EOS]


def vectors_of(texts, **worker):
    return [vector_of(ids_of(text), **worker) for text in texts]


def logit_of(query, document):
    return vector_of([*ids_of(query), *document.encode(), EOS], len(ids_of(query)), width=1)[0]


def write_folders(root):
    for name in "embed", "rank", "chat":
        (root / name).mkdir()
        save_pair_tokenizer(root / name, token_types=True, chat_template="{{ messages }}" if name == "chat" else ...)
        edit_json(root / name / "config.json", max_position_embeddings=LIMIT, hidden_size=WIDTH)
    edit_json(
        root / "rank/config.json", model_type="bert", architectures=["BertForSequenceClassification"], num_labels=1
    )
    edit_json(root / "embed/config.json", model_type="bert")
    kinds = "Transformer", "Pooling", "Normalize"
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": "p" * (kind != kinds[0])} for kind in kinds]
    (root / "embed/modules.json").write_text(json.dumps(modules))
    (root / "embed/p").mkdir()
    (root / "embed/p/config.json").write_text("{}")
    (root / "embed/config_sentence_transformers.json").write_text('{"prompts": {"query": "Q: ", "document": "D: "}}')
    (root / "config.toml").write_text(
        "".join(MODEL.format(folder=root, name=name) for name in ("embed", "rank", "chat"))
    )
    (root / "tenants.toml").write_text("[tenants.slow]\ntokens-per-second = 1\n[tenants.one]\nmax-concurrency = 1\n")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("p")
    write_folders(root)
    with ExitStack() as stack:
        traces = stack.enter_context(closing(Receiver()))
        stack.callback(FakeWorker(f"ipc://{root}/chat1", root / "chat").stop)
        stack.callback(ScriptedPooler(f"ipc://{root}/rank1", root / "rank", api.TASK_SCORE, width=1).stop)
        flags = f"--config={root}/config.toml", f"--tenants={root}/tenants.toml", "--log-format=json"
        server = stack.enter_context(running("router", *flags, f"--otlp-endpoint={traces.endpoints['grpc']}"))
        eventually(lambda: ready(server, "rank") and ready(server, "chat"))
        yield SimpleNamespace(server=server, root=root)


@pytest.fixture
def server(shared):
    return shared.server


@pytest.fixture
def start_worker(shared):
    """Starts one of the embedding model's two workers."""
    workers = []

    def start(number, joins=True, **options):
        before = ready(shared.server, "embed")
        workers.append(ScriptedPooler(f"ipc://{shared.root}/embed{number}", shared.root / "embed", **options))
        eventually(lambda: ready(shared.server, "embed") == before + joins)
        return workers[-1]

    yield start
    for each in workers:
        each.stop()
    eventually(lambda: not ready(shared.server, "embed"))


@pytest.fixture
def worker(start_worker):
    return start_worker(1)


def ready(server, model):
    return server.stub.GetModelInfo(api.GetModelInfoRequest(model=model)).ready_workers


def begin(server, texts=(), tenant="anyone", headers=(), **fields):
    request = api.EmbedRequest(**{"model": "embed", "texts": texts} | fields)
    return server.stub.Embed.future(request, timeout=60, metadata=[("x-tenant", tenant), *headers])


def values(call):
    return [list(each.values) for each in call.result().embeddings]


def post(server, path, **body):
    with closing(HTTPConnection(server.http_address, timeout=60)) as connection:
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def record_of(server, request_id):
    return eventually(lambda: [each for each in server.usage() if each["request_id"] == request_id])[0]


def test_2048_inputs_come_back_in_order_from_both_workers_though_the_queue_is_far_smaller(server, start_worker):
    workers = start_worker(1), start_worker(2)
    texts = ["", *PASSAGES[1:]]

    call = begin(server, texts)

    assert values(call) == vectors_of(texts)
    assert call.result().usage.prompt_tokens == sum(len(ids_of(text)) for text in texts)
    assert call.result().fingerprint == server.stub.GetModelInfo(api.GetModelInfoRequest(model="embed")).fingerprint
    assert all(each.answered for each in workers)
    assert sum(len(each.answered) for each in workers) == len(texts)


def test_the_openai_client_gets_the_same_bits_from_texts_and_ids_as_floats_and_in_base64(server, worker):
    client = openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="none")
    texts = ["one", "", "thrée"]

    for form in openai.omit, "float":
        for given in texts, list(map(ids_of, texts)):
            answer = client.embeddings.create(model="embed", input=given, encoding_format=form, user="someone")
            assert [each.embedding for each in answer.data] == vectors_of(texts)
            assert [each.index for each in answer.data] == [0, 1, 2]
            assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == ("embed", 15, 15)
    for given in "one", ids_of("one"):
        [only] = client.embeddings.create(model="embed", input=given, encoding_format="base64").data
        assert [list(struct.unpack(f"<{WIDTH}f", b64decode(only.embedding)))] == vectors_of(["one"])
    assert [each.embedding for each in client.embeddings.create(model="embed", input=PASSAGES).data] == vectors_of(
        PASSAGES
    )


def test_fewer_dimensions_are_normalised_again(server, worker):
    kept = np.array(vectors_of(["one"])[0][:3])

    _, answer = post(server, "/v1/embeddings", model="embed", input="one", dimensions=3)

    assert answer["data"][0]["embedding"] == pytest.approx(kept / np.linalg.norm(kept), abs=1e-7)
    assert [answer["data"][0]["embedding"]] == values(begin(server, ["one"], dimensions=3))


def test_a_named_prompt_goes_before_each_text(server, worker):
    assert values(begin(server, ["a", "b"], prompt_name="query")) == vectors_of(["Q: a", "Q: b"])


@pytest.mark.parametrize("length", [LIMIT - 1, 200_000])
def test_an_input_over_the_limit_is_refused_unless_truncation_is_asked_for(server, worker, length):
    text = "a" + "x" * (length - 2) + "z"

    status, answer = post(server, "/v1/embeddings", model="embed", input=["x" * (LIMIT - 2), text])

    assert (status, answer["error"]["code"], answer["error"]["param"]) == (400, "context_length_exceeded", "input")
    assert answer["error"]["message"].startswith("input[1] has")
    assert f"{LIMIT} tokens" in answer["error"]["message"]
    assert not worker.submits
    for options, kept in (
        ({"truncate_prompt_tokens": -1}, text[: LIMIT - 2]),
        ({"truncate_prompt_tokens": 10_000}, text[: LIMIT - 2]),
        ({"truncate_prompt_tokens": 5, "truncation_side": "left"}, "xxz"),
    ):
        _, answer = post(server, "/v1/embeddings", model="embed", input=text, **options)
        assert [answer["data"][0]["embedding"]] == vectors_of([kept])


BAD_REQUESTS = [
    ("/v1/embeddings", {}, "input", "is required"),
    ("/v1/embeddings", {"input": []}, "input", "1 to 2048"),
    ("/v1/embeddings", {"input": [""] * 2049}, "input", "2048"),
    ("/v1/embeddings", {"input": [[1]] * 2049}, "input", "2048"),
    ("/v1/embeddings", {"input": [[1], []]}, "input", "input[1] has 0 tokens"),
    ("/v1/embeddings", {"input": [1] * (LIMIT + 1)}, "input", f"has {LIMIT + 1} tokens"),
    ("/v1/embeddings", {"input": [259]}, "input", "the highest is 258"),
    ("/v1/embeddings", {"input": [-1]}, "input[0]", ">= 0"),
    ("/v1/embeddings", {"input": ["a", 1]}, "input[1]", "str"),
    ("/v1/embeddings", {"input": "\ud800"}, "input", "surrogate"),
    ("/v1/embeddings", {"input": "a", "dimensions": 9}, "dimensions", "vectors have 8"),
    ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions", ">= 1"),
    ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format", "hex"),
    ("/v1/embeddings", {"input": "a", "prompt_name": "q"}, "prompt_name", "document, query"),
    ("/v1/embeddings", {"input": [1], "prompt_name": "query"}, "prompt_name", "token ids"),
    ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "truncate_prompt_tokens", "special tokens"),
    ("/v1/embeddings", {"input": "a", "dimension": 2}, "dimension", "did you mean dimensions"),
    ("/v1/embeddings", {"messages": [{"role": "user", "content": "a"}]}, "messages", "send texts in input"),
    ("/v1/rerank", {"documents": ["a"]}, "query", "is required"),
    ("/v1/rerank", {"query": "a", "documents": []}, "documents", "1 to 2048"),
    ("/v1/rerank", {"query": "a" * 70, "documents": ["b" * 70], "model": "rank"}, "documents", "with the query"),
    ("/v1/rerank", {"query": "a" * 9000, "documents": ["b"] * 2048, "model": "rank"}, None, "characters in all"),
    ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "text_1", "as many as text_2"),
    ("/v1/score", {"queries": ["a", "b" * LIMIT], "items": ["c", "d"]}, "queries", "queries[1] has"),
]


def test_a_bad_request_is_refused_by_the_name_of_its_parameter(server, worker):
    for path, body, param, words in BAD_REQUESTS:
        status, answer = post(server, path, **{"model": "embed"} | body)

        assert (status, answer["error"]["param"]) == (400, param), answer
        assert words in answer["error"]["message"]
    assert not worker.submits


def test_a_request_for_another_task_is_refused_with_what_the_model_can_do(server, worker):
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1, "stream": True}
    for path, body, can in (
        ("/v1/chat/completions", chat | {"model": "embed"}, "/v1/embeddings"),
        ("/v1/messages", chat | {"model": "rank"}, "/v1/rerank"),
        ("/v1/embeddings", {"model": "chat", "input": "a"}, "/v1/chat/completions"),
        ("/v1/embeddings", {"model": "rank", "input": "a"}, "/v1/rerank"),
        ("/rerank", {"model": "chat", "query": "a", "documents": ["b"]}, "/v1/chat/completions"),
    ):
        status, answer = post(server, path, **body)
        assert status == 400
        assert can in answer["error"]["message"]
    assert "cannot generate; it embeds" in failure_of(server.start(model="embed")).details()
    assert begin(server, ["a"], model="chat").code() == StatusCode.INVALID_ARGUMENT


def test_these_models_are_described_and_tokenize(server, worker):
    infos = server.stub.ListModels(api.ListModelsRequest()).models

    assert [(each.task, each.dimensions, each.prompt_names, each.max_input_tokens) for each in infos] == [
        (api.TASK_EMBED, WIDTH, ["document", "query"], LIMIT),
        (api.TASK_SCORE, 0, [], LIMIT),
        (api.TASK_GENERATE, 0, [], LIMIT - 1),
    ]
    assert json.loads(server.get("/v1/models/embed")[1])["max_model_len"] == LIMIT
    assert post(server, "/tokenize", model="embed", prompt="hi")[1]["tokens"] == ids_of("hi")


def test_every_rerank_route_gives_the_best_documents_first(server):
    documents = ["a", "b", "a", "", "c"]
    logits = [logit_of("q", each) for each in documents]
    best = sorted(range(5), key=lambda index: -logits[index])

    response = server.stub.Rerank(api.RerankRequest(model="rank", query="q", documents=documents))

    assert [each.index for each in response.results] == best
    assert [each.score for each in response.results] == pytest.approx([1 / (1 + math.exp(-logits[i])) for i in best])
    results = [{"index": each.index, "relevance_score": each.score} for each in response.results]
    for path in "/v1/rerank", "/v2/rerank", "/rerank":
        _, answer = post(server, path, model="rank", query="q", documents=documents, top_n=2)
        assert answer["results"] == [each | {"document": {"text": documents[each["index"]]}} for each in results[:2]]
        assert answer["usage"]["total_tokens"] == response.usage.prompt_tokens == 24
    objects = [{"text": each, "title": "left out"} for each in documents]
    _, answer = post(server, "/v1/rerank", model="rank", query="q", documents=objects, return_documents=False)
    assert answer["results"] == results


def test_score_pairs_one_text_with_many_or_each_with_its_own(server):
    def scores(**body):
        return [
            each["score"] for each in post(server, "/v1/score", model="rank", use_activation=False, **body)[1]["data"]
        ]

    assert scores(text_1="q", text_2=["a", "b"]) == [logit_of("q", "a"), logit_of("q", "b")]
    assert scores(queries=["q", "r"], documents=["a", "b"]) == [logit_of("q", "a"), logit_of("r", "b")]
    assert scores(text_1="q", text_2="abcdef" * 100, max_tokens_per_doc=3) == [logit_of("q", "abc")]
    assert scores(text_1="q", text_2="a" * 600, max_tokens_per_doc=4000) == [logit_of("q", "a" * (LIMIT - 4))]


def test_an_embedding_model_reranks_by_the_cosine_of_a_query_and_a_document(server, worker):
    query, *documents = (np.array(each) / np.linalg.norm(each) for each in vectors_of(["Q: q", "D: a", "D: b"]))

    _, answer = post(server, "/v1/score", model="embed", text_1="q", text_2=["a", "b"])

    assert [each["score"] for each in answer["data"]] == pytest.approx([query @ each for each in documents], abs=1e-7)


def test_a_query_waits_only_behind_the_few_parts_that_an_indexing_job_has_sent_ahead(server, worker):
    worker.allowed = 0
    indexing = begin(server, PASSAGES, tenant="indexer")
    eventually(lambda: len(worker.submits) == 2)

    query = begin(server, ["a query"], tenant="searcher")
    eventually(lambda: len(worker.submits) == 3)

    assert [each.tenant for each in worker.submits] == ["indexer", "indexer", "searcher"]
    assert max(len(each.prompt) for each in worker.submits) <= 1000
    indexing.cancel()
    eventually(lambda: len(worker.cancels) == 2)
    worker.allowed = None
    assert values(query) == vectors_of(["a query"])
    assert len(worker.submits) == 3


def test_queries_go_at_once_to_a_worker_that_an_indexing_job_has_filled(server, start_worker):
    worker = start_worker(1, slots=1)
    worker.allowed = 0
    indexing = begin(server, PASSAGES, tenant="indexer")
    eventually(lambda: len(worker.submits) == 2)

    queries = [begin(server, [text], tenant="searcher") for text in "ab"]

    eventually(lambda: [each.tenant for each in worker.submits[2:]] == ["searcher"] * 2)
    indexing.cancel()
    worker.allowed = None
    assert [values(query) for query in queries] == [vectors_of("a"), vectors_of("b")]


def test_a_large_call_takes_one_place_in_a_full_queue(server, start_worker):
    worker = start_worker(1, slots=1)
    worker.allowed = 0
    texts = ["aa"] * 2048
    calls = [begin(server, texts)]
    eventually(lambda: len(worker.submits) == 2)
    calls += [begin(server, texts) for _ in range(3)]

    eventually(lambda: any(call.done() for call in calls))
    worker.allowed = None

    assert sorted(call.code().name for call in calls) == ["OK", "OK", "OK", "RESOURCE_EXHAUSTED"]


def test_quotas_count_a_call_once_and_all_its_tokens(server, worker):
    assert len(values(begin(server, PASSAGES[:500], tenant="one"))) == 500
    assert len(values(begin(server, PASSAGES[:500], tenant="slow"))) == 500

    assert "tokens-per-second" in begin(server, ["a"], tenant="slow").details()


def test_a_failover_sends_only_the_inputs_that_have_no_vector_even_after_a_time_with_no_worker(server, start_worker):
    first = start_worker(1)
    first.allowed = 7
    call = begin(server, PASSAGES[:300])
    eventually(lambda: len(first.answered) == 7 and server.metrics())

    first.stop()
    eventually(lambda: not ready(server, "embed"))
    second = start_worker(2)

    assert values(call) == vectors_of(PASSAGES[:300])
    assert sorted(first.answered + second.answered) == sorted(map(ids_of, PASSAGES[:300]))
    assert record_of(server, call.result().request_id)["migrations"] == 1


def test_one_answer_comes_from_one_version_which_a_caller_may_name(server, start_worker):
    start_worker(1, fingerprint="old")
    old = begin(server, ["a"]).result().fingerprint
    start_worker(2, fingerprint="new")

    for _ in range(4):
        call = begin(server, PASSAGES[:300])
        assert values(call) == vectors_of(
            PASSAGES[:300], fingerprint="old" if call.result().fingerprint == old else "new"
        )
        assert values(begin(server, ["a"], fingerprint=old)) == vectors_of(["a"], fingerprint="old")
    assert begin(server, ["a"], fingerprint="other").code() == StatusCode.UNAVAILABLE


def test_a_call_whose_version_is_replaced_begins_again_on_the_new_one(server, start_worker):
    old = start_worker(1, fingerprint="old")
    old.allowed = 70
    call = begin(server, PASSAGES[:300])
    eventually(lambda: len(old.answered) == 70)
    start_worker(2, fingerprint="new")

    old.stop()

    assert values(call) == vectors_of(PASSAGES[:300], fingerprint="new")
    assert call.result().fingerprint == server.stub.GetModelInfo(api.GetModelInfoRequest(model="embed")).fingerprint


def test_an_input_that_crashes_workers_is_quarantined_with_its_part(server, worker):
    worker.poison = ord("!")
    texts = [*["fine"] * 70, *["good"] * 20, "bad!"]

    first = begin(server, texts)
    assert first.code() == StatusCode.INVALID_ARGUMENT
    assert first.details().startswith("among inputs 64 to 90, 3 workers crashed")

    eventually(lambda: ready(server, "embed"))
    assert "is refused for" in begin(server, texts).details()
    assert values(begin(server, texts[:-1])) == vectors_of(texts[:-1])


def test_a_worker_that_reads_its_folder_as_another_task_is_not_used(server, start_worker):
    start_worker(1, joins=False, task=api.TASK_GENERATE, width=0)

    refused = eventually(lambda: server.stub.GetStatus(api.GetStatusRequest(model="embed")).refused_workers)

    assert "TASK_GENERATE of width 0, not TASK_EMBED of width 8" in str(refused)
    with pytest.raises(grpc.RpcError, match="no worker is ready"):
        begin(server, ["a"]).result()


def test_a_call_is_one_request_in_the_metrics_the_log_and_the_trace(server, worker):
    texts = PASSAGES[:200]
    tokens = sum(len(ids_of(text)) for text in texts)
    trace = "ab" * 16

    call = begin(server, texts, tenant="counted", headers=[("traceparent", f"00-{trace}-{'cd' * 8}-01")], priority=1)

    record = record_of(server, call.result().request_id)
    expected = {"model": "embed", "outcome": "complete", "inputs": 200, "prompt_tokens": tokens, "trace_id": trace}
    assert record | expected == record
    assert server.metrics()["ropeway_tenant_requests_total"]["embed", "counted"] == 1
    assert server.metrics()["ropeway_tenant_tokens_total"]["prompt", "embed", "counted"] == tokens
    assert {(trace in each.traceparent, each.priority) for each in worker.submits} == {(True, 0)}
    assert "passage" not in server.log
