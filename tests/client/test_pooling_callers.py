"""The client, `ropeway batch` and the load tester, against one server with an embedder, a reranker and a generator."""

import json
from pathlib import Path

import numpy as np
import pytest
from adapters import save_adapter
from checkpoints import save_llama
from click.testing import CliRunner
from openai_calls import call
from pooling_checkpoints import save_encoder
from servers import free_port

import ropeway.local
from ropeway.cli.main import main
from ropeway.client import InvalidRequest, Unavailable

TEXTS = [f"text {number}" for number in range(2100)]  # More than a router takes in one call.
LONG = "x" * 200
OUT = Path("out.jsonl")
HTTP = f"127.0.0.1:{free_port()}"
SMALL_LOAD = "--rows=6", "--clients=2", "--repeats=1", "--min-token-id=0", "--max-token-id=255", "--prompt-median=12"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_encoder(folder / "embedder")
    save_encoder(folder / "reranker", labels=1)
    save_adapter(folder / "tuned", save_llama(folder / "generator"))
    tables = [
        f'[[models]]\nmodel = "{folder / name}"\nserved-model-name = "{name}"\n'
        for name in ("embedder", "reranker", "generator")
    ]
    (folder / "config.toml").write_text("".join(tables) + f'lora = "tuned={folder / "tuned"}"')
    with ropeway.local.serve(config=folder / "config.toml", http_port=HTTP.split(":")[1], kernel_check=False) as client:
        yield client


@pytest.fixture
def command(server, monkeypatch, tmp_path):
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")  # Or the command would set it for later tests.
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(main, words, catch_exceptions=False)


@pytest.fixture
def batch(server, command):
    def batch(rows, *flags):
        Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return command("batch", "in.jsonl", f"--out={OUT}", f"--target={server.address}", *flags)

    return batch


def results():
    return sorted(map(json.loads, OUT.read_text().splitlines()), key=lambda each: each["line"])


def over_http(url, **body):
    return json.loads(call(HTTP, body, url).text)


def test_a_private_server_is_given_once_every_model_is_ready(server):
    described = [(info.model, info.task, info.dimensions, info.ready_workers) for info in server.list_models()]

    assert described == [("embedder", "embed", 64, 1), ("reranker", "score", 0, 1), ("generator", "generate", 0, 1)]


def test_a_long_list_gets_the_vectors_that_its_texts_get_alone(connect, server):
    client = connect(server, model="embedder")

    whole = client.embed(iter(TEXTS))

    assert whole.usage.prompt_tokens == sum(len(text) + 2 for text in TEXTS)
    assert (len(whole.vectors), whole.fingerprint) == (len(TEXTS), client.model_info().fingerprint)
    for index in 0, 1023, 1024, 2099:
        [entry] = over_http("/v1/embeddings", model="embedder", input=TEXTS[index])["data"]
        assert whole.vectors[index] == entry["embedding"]


def test_a_long_list_of_documents_is_ranked_as_one(connect, server):
    client = connect(server, model="reranker")
    documents = TEXTS[:1100]

    best = client.rerank("q", documents, top_n=40).results

    expected = over_http("/v1/rerank", model="reranker", query="q", documents=documents, top_n=40)["results"]
    assert [(each.index, each.score) for each in best] == [(e["index"], e["relevance_score"]) for e in expected]


def test_options_and_token_ids_reach_the_server(connect, server):
    client = connect(server, model="embedder")
    [plain] = client.embed("ab").vectors

    assert client.embed(np.array([client.tokenize("ab")])).vectors == [plain]
    assert client.embed(["ab"], dimensions=8).vectors == [plain[:8]]
    assert client.embed(["abcd"], truncate_prompt_tokens=4).vectors == [plain]
    assert client.embed(["cdab"], truncate_prompt_tokens=4, truncation_side="left").vectors == [plain]
    assert client.embed([LONG], truncate_prompt_tokens=-1).usage.prompt_tokens == 128
    assert (client.embed([]).vectors, client.rerank("q", []).results) == ([], ())


def test_a_call_turns_to_the_next_router_and_keeps_to_its_fingerprint(connect, server):
    client = connect(f"127.0.0.1:{free_port()}", server, model="embedder", retries=0)

    assert len(client.embed(["a"]).vectors) == 1
    with pytest.raises(Unavailable, match="fingerprint"):
        client.embed(["a"], fingerprint="another")


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([*[""] * 1030, LONG], {}, r"^inputs\[1030\] has 202 tokens"),
        (["a", None], {}, r"inputs\[1\] is NoneType"),
        ([1, 2], {}, r"inputs\[0\] is int"),
        ({"a": 1}, {}, "must be a list, not dict"),
        (["\ud800"], {}, "valid Unicode"),
        (["a"], {"dimensions": -1}, "dimensions cannot be -1"),
        (["a"], {"truncate_prompt_tokens": True}, "or -1 for all that fit"),
        (["a"], {"model": "generator"}, "cannot embed"),
    ],
)
def test_a_bad_input_is_named(server, inputs, options, message):
    with pytest.raises(InvalidRequest, match=message):
        server.embed(inputs, **{"model": "embedder"} | options)


def test_a_batch_embeds_reranks_and_generates_and_goes_on_where_it_stopped(batch, server):
    rows = [
        {"id": "one", "input": "ab", "url": "https://example.com/its-source", "prompt": None},
        {"input": ["ab", LONG], "truncate_prompt_tokens": -1, "dimensions": "8"},
        {"model": "reranker", "query": "q", "documents": ["a", "b", "c"], "top_n": 2},
        {"model": "generator", "prompt": "hi", "input": "a column of the user's own"},
    ]
    flags = "--model=embedder", "--max-tokens=2"

    failed = batch([*rows, {"input": LONG}], *flags)

    assert (failed.exit_code, "Line 5 failed: inputs[0] has 202 tokens" in failed.stderr) == (1, True)
    assert "left alone: 'url', 'input'" in failed.stderr
    one, many, ranked, generated = results()
    [vector] = server.embed("ab", model="embedder").vectors
    assert (one["id"], one["embedding"], many["embeddings"][0]) == ("one", vector, vector[:8])
    ranking = server.rerank("q", ["a", "b", "c"], model="reranker", top_n=2)
    assert ranked["results"] == [{"index": each.index, "score": each.score} for each in ranking.results]
    assert (ranked["fingerprint"], generated["model"]) == (ranking.fingerprint, "generator")
    assert "5 of 5 results, 4 of them from an earlier run" in batch([*rows, {"input": ""}], *flags).stderr
    edited = [{"id": "one", "input": "ba"}, *rows[1:], {"input": ""}]
    assert "line 1 of the input, or a flag, has changed" in batch(edited, *flags).stderr


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input": "a", "dimension": 8}, "did you mean dimensions?"),
        ({"input": []}, "input: Expected `array` of length >= 1"),
        ({"documents": ["a"]}, "it has documents, but no query"),
        ({"query": "q", "documents": "a"}, "documents: Expected `array`"),
        ({"input": "a", "query": "q", "documents": ["a"]}, "either input, to embed, or documents"),
        ({"text": "a"}, "or else input to embed"),
    ],
)
def test_a_bad_row_stops_a_batch_before_it_starts(batch, row, message):
    result = batch([row], "--model=embedder")

    assert (result.exit_code, message in result.stderr, OUT.exists()) == (1, True, False)


def test_rows_in_openais_format_get_what_http_gives(batch):
    pairs = {"model": "reranker", "text_1": ["p", "q"]}
    ranked = {"model": "reranker", "query": "q", "documents": ["a", {"text": "b"}, "c"], "top_n": 2}
    requests = [
        ("/v1/embeddings", {"model": "embedder", "input": ["a", ""], "dimensions": 4}),
        ("/v1/embeddings", {"model": "embedder", "input": [1, 2], "encoding_format": "base64"}),
        ("/v1/rerank", ranked),
        ("/v2/rerank", ranked),
        ("/rerank", ranked | {"model": "embedder"}),
        ("/v1/score", pairs | {"text_2": ["a", "b"]}),
        ("/score", pairs | {"text_1": "q", "text_2": ["a", "b", "c"]}),
        ("/v1/score", pairs | {"text_2": ["a", LONG]}),
        ("/v1/embeddings", {"model": "embedder", "input": ["a", LONG]}),
        ("/v1/embeddings", {"model": "reranker", "input": "a"}),
        ("/v1/rerank", ranked | {"model": "generator"}),
    ]
    rows = [{"custom_id": f"r{number}", "url": url, "body": body} for number, (url, body) in enumerate(requests)]

    def steady(body):
        return {name: value for name, value in body.items() if name not in ("id", "created")}

    assert "7 of 11 results, and error records for 4" in batch(rows, "--max-tokens=5").stderr
    assert [steady(each["response"]["body"]) for each in results()] == [
        steady(over_http(url, **body)) for url, body in requests
    ]
    assert "7 of them from an earlier run" in batch(rows).stderr


@pytest.fixture
def loadtest(server, command):
    def run(model, *flags):
        targets = f"--target={server.address}#{model}", f"--target=http://{HTTP}/v1#{model}"
        result = command("loadtest", *targets, *SMALL_LOAD, "--json=run.json", "--html=run.html", *flags)
        assert result.exit_code == 0, result.output
        document = json.loads(Path("run.json").read_text())
        return result.stdout, document, [target["rounds"][0]["requests"] for target in document["targets"]]

    return run


def test_the_load_tester_embeds_with_both_drivers(loadtest, command):
    printed, document, (by_grpc, by_http) = loadtest("embedder", "--embed=3")

    assert [each["digest"] for each in by_grpc] == [each["digest"] for each in by_http]
    assert len({each["digest"] for each in by_grpc}) == 6
    assert sum(each["prompt_tokens"] for each in by_http) == 3 * document["settings"]["workload"]["prompt_tokens"]
    assert ("Inputs/s" in printed, document["settings"]["requests"]) == (True, {"embed_inputs": 3})
    assert "Input tokens/s" in Path("run.html").read_text()
    assert command("compare", "run.json").exit_code == 0
    assert "--turns is for generated answers" in command("loadtest", "--embed=1", "--turns=2").stderr


def test_the_load_tester_sends_a_schema_with_both_drivers(loadtest):
    _, _, targets = loadtest("generator", '--json-schema={"const": 1234}', "--output-median=40", "--sigma=0")

    assert {each["output_tokens"] for requests in targets for each in requests} == {len("1234") + 1}


def test_the_load_tester_gives_adapters_turns_with_both_drivers(loadtest):
    # A shared prefix has both drivers hash the ids, and lets a prompt be sent again.
    flags = "--output-median=16", "--sigma=0", "--seed=1", "--prefix-groups=1", "--prefix-tokens=4"
    plain = loadtest("generator", *flags)[2]

    mixed = loadtest("generator", *flags, "--adapter=generator", "--adapter=tuned")[2]

    for before, after in zip(plain, mixed, strict=True):
        assert [a["digest"] == b["digest"] for a, b in zip(before, after, strict=True)] == [True, False] * 3
