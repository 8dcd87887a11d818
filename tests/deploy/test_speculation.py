"""Speculation through real routers and workers, on small random models."""

import asyncio
import json
import shutil
import signal
import subprocess

import pytest
from checkpoints import edit_json, edit_weights, save_llama, save_sentencepiece_tokenizer
from fake_model import run_to_end
from model_oracle import load, load_drafting
from servers import ROPEWAY, Answer, eventually, free_port, launched, running
from tokenizers import Tokenizer

from ropeway.client import Client
from ropeway.kernels.errors import UnsupportedError
from ropeway.loadtest.benchmarks.speculation import throughput
from ropeway.loadtest.comparison import run_loadtest
from ropeway.loadtest.drivers.credentials import read_credentials
from ropeway.loadtest.drivers.http import connect_http
from ropeway.loadtest.settings import Settings
from ropeway.loadtest.target import Target
from ropeway.loadtest.workload import Recipe
from ropeway.protos import inference_pb2 as api
from ropeway.worker.scheduling.sequence import Key, Request, Sampling
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.start import start

ONE_THREAD = ("--device=cpu", "--threads=1")
# Two letters, so that the answer has much to look up.
REPEATING = {"ignore_eos": True, "logit_bias": {97: 30, 98: 30}, "top_logprobs": 2, "seed": 1}


@pytest.fixture(scope="module")
def server(tiny):
    with running("serve", tiny, *ONE_THREAD) as server:
        yield server


def counts(server):
    metrics = server.metrics()
    return [sum(metrics[f"ropeway_{name}_tokens_total"].values()) for name in ("drafted", "accepted", "output")]


def test_a_cpu_speculates_unless_a_request_says_not_to(server):
    before = counts(server)
    with Client(server.address) as client:
        plain = client.generate("hi", max_tokens=300, temperature=0, speculate=False, **REPEATING)
    unchanged = counts(server)
    drafted = server.generate(max_tokens=300, temperature=0, **REPEATING)

    assert drafted.tokens == list(plain.token_ids)
    assert [each.logprob for each in drafted.logprobs] == [each.logprob for each in plain.logprobs]
    assert unchanged[:2] == before[:2]
    sent, accepted, output = (now - then for now, then in zip(counts(server), unchanged, strict=True))
    assert sent >= accepted > 0
    assert output == 300


def test_a_stop_string_among_accepted_drafts_ends_the_answer_there(server):
    fields = {"max_tokens": 400, "ignore_eos": True, "logit_bias": {97: 100}, "stop": ["a" * 150], "top_logprobs": 0}
    server.generate(max_tokens=700, ignore_eos=True, speculate=False)  # The worker forgets what drafts cost.
    before = counts(server)

    answer = server.generate(**fields)

    assert (answer.tokens, len(answer.logprobs), answer.finish.usage.output_tokens) == ([97] * 150, 150, 150)
    _, accepted, output = (now - then for now, then in zip(counts(server), before, strict=True))
    assert (accepted > 0, output) == (True, 150)


@pytest.mark.parametrize("over_http", [False, True])
def test_the_load_tester_asks_for_drafts_on_text_and_for_none_on_random_prompts(server, tmp_path, over_http):
    target = Target.parse(f"http://{server.http_address}/v1" if over_http else server.address)
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"id": n, "prompt": f"Say {n} again."}) + "\n" for n in range(4)))

    def run(recipe):
        before = counts(server)[0]
        summary = run_loadtest([target], Settings(recipe, 1, seed=over_http, token_ids=range(256)))["targets"][0][
            "summary"
        ]
        assert summary["completed_requests"] == 4
        return counts(server)[0] - before, summary["server"]

    on_random, _ = run(Recipe(rows=4, prompt_median=20, output_median=70))
    on_text, figures = run(Recipe(workload=prompts))

    assert on_random == 0 < on_text
    assert over_http or figures["accepted_tokens"] < figures["drafted_tokens"] <= on_text


@pytest.mark.parametrize("over_http", [False, True])
def test_no_round_of_the_load_tester_finds_the_answers_of_another(server, tmp_path, over_http):
    """With one seed the prompts are the same. Earlier answers are shared only where cached prefixes are."""
    target = Target.parse(f"http://{server.http_address}/v1" if over_http else server.address)
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(json.dumps({"id": 0, "prompt": "Say it again. " * 5}) + "\n")
    settings = Settings(Recipe(workload=prompts), 1, token_ids=range(256))

    runs = [run_loadtest([target], settings)["targets"][0]["rounds"][0]["requests"][0] for _ in range(2)]

    assert [run["cached_tokens"] for run in runs] == [0, 0]


def accepted_during(server, action):
    before = counts(server)
    action()
    _, accepted, output = (now - then for now, then in zip(counts(server), before, strict=True))
    return accepted / output


def test_a_repeated_answer_is_guessed_only_for_the_same_tenant_and_salt(server):
    answers = set()

    def share(tenant, salt=None):
        with Client(server.address, tenant=tenant) as client:
            fields = {"max_tokens": 200, "temperature": 2, "seed": 5, "ignore_eos": True, "cache_salt": salt}
            return accepted_during(server, lambda: answers.add(tuple(client.generate("hi", **fields).token_ids)))

    assert max(share("one"), share("two"), share("one", "salt")) < 0.2
    for salt in (None, "salt"):  # A busy machine can make drafts look dear for several answers.
        assert any(share("one", salt) > 0.5 for _ in range(10))
    assert len(answers) == 1


def test_the_benchmark_repeats_no_prompt_to_a_tenant(server, monkeypatch):
    sent, ask = [], throughput.ask
    monkeypatch.setattr(throughput, "ask", lambda *args: sent.append(args[:3]) or ask(*args))

    async def measure():
        url, credentials = f"http://{server.http_address}", read_credentials()
        async with connect_http(url, "a", credentials) as a, connect_http(url, "b", credentials) as b:
            return await throughput.many_clients({"a": a, "b": b}, ["x", "y", "x", "z"], 8, [1, 4], 2, seconds=1)

    _, _, *rows = asyncio.run(measure())

    assert len(set(sent)) == len(sent)
    assert [(row.split(" | ")[:2], row.count("±")) for row in rows] == [([f"| {c}", t], 2) for c in "14" for t in "01"]


def test_streams_move_unchanged_between_workers_that_differ_in_speculation(tiny, stack):
    variants = [["--speculation=lookup"], ["--speculation=off"], [f"--draft-model={tiny}"]]
    addresses = [f"127.0.0.1:{free_port()}" for _ in variants]
    workers = [
        stack.enter_context(launched("worker", tiny, *ONE_THREAD, f"--listen={address}", *flags))
        for address, flags in zip(addresses, variants, strict=True)
    ]
    router = stack.enter_context(running("router", tiny, *(f"--worker-address={address}" for address in addresses)))
    eventually(lambda: router.info().ready_workers == 3, seconds=100)
    styles = [{"prompt": f"{n}", "max_tokens": 1500, "temperature": n % 2, **REPEATING} for n in range(6)]
    expected = [Answer(list(call)) for call in [router.start(speculate=False, **style) for style in styles]]
    calls = [router.start(**style) for style in styles]
    firsts = [next(call) for call in calls]

    for worker in workers[:2]:
        worker.process.send_signal(signal.SIGKILL)
        eventually(lambda worker=worker: worker.process.poll() is not None)

    answers = [Answer([first, *call]) for first, call in zip(firsts, calls, strict=True)]
    assert [(each.tokens, each.logprobs) for each in answers] == [(each.tokens, each.logprobs) for each in expected]
    assert sum(bool(each.finish.timings.migrations) for each in answers) >= 3
    assert any(worker.totals.accepted_tokens for worker in router.stub.GetStatus(api.GetStatusRequest()).workers)


@pytest.mark.parametrize("draft_has_their_rows", [False, True])
def test_a_draft_model_may_lack_the_models_added_tokens(tmp_path, draft_has_their_rows):
    """The draft model is the model before two tokens were added to it, so nearly all its guesses are right."""
    model, draft = tmp_path / "model", tmp_path / "draft"
    save_llama(model, vocab_size=260)
    shutil.copytree(model, draft)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.save(str(model / "tokenizer.json"))
    if not draft_has_their_rows:
        edit_json(draft / "config.json", vocab_size=258)
        edit_weights(
            draft, lambda all: all.update({name: each[:258] for name, each in all.items() if len(each) == 260})
        )
    sampling = Sampling(260, seed=1, temperature=1, logit_bias={259: 3, 97: 6}, top_logprobs=1)
    request = Request(Key(b"", 0), (1, 258, 2), 200, sampling, (259,), 200, frozenset([258]), speculate=True)
    engine = load_drafting(model, draft_model=str(draft))

    drafted, plain = run_to_end(engine, [request]), run_to_end(load(model, speculation="off").engine, [request])

    assert (drafted.outputs, drafted.logprobs) == (plain.outputs, plain.logprobs)
    assert 259 in drafted.outputs[0][1:]
    assert engine.totals.accepted_tokens > 50


def test_a_draft_model_with_another_tokenizer_stops_the_start_with_the_reason(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    save_sentencepiece_tokenizer(tmp_path)

    done = subprocess.run(
        [*ROPEWAY, "serve", tiny, *ONE_THREAD, "--port=0", "--http-port=0", f"--draft-model={tmp_path}"],
        capture_output=True,
        text=True,
        timeout=100,
    )

    assert done.returncode == 1
    assert "--draft-model must have the model's tokenizer" in done.stderr
    assert "id 3 is 'ă' in the model and '<0x00>' in the draft model" in done.stderr


@pytest.mark.parametrize(
    ("damage", "flags", "message"),
    [
        (lambda folder: (folder / "tokenizer.json").unlink(), {}, "needs both tokenizers, but .* cannot be read"),
        (lambda folder: edit_json(folder / "config.json", model_type="bert"), {}, "^--draft-model: .*bert"),
        (lambda folder: edit_weights(folder, lambda all: all.pop("model.norm.weight")), {}, "^--draft-model: .*norm"),
        (lambda folder: None, {"speculation": "lookup"}, "--draft-model needs --speculation draft"),
        (lambda folder: None, {"speculation": "draft", "draft_model": None}, "--speculation draft needs --draft-model"),
    ],
)
def test_any_other_fault_of_the_draft_model_is_named_as_its_own(tiny, tmp_path, damage, flags, message):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    damage(tmp_path)

    with pytest.raises(UnsupportedError, match=message):
        start(tiny, WorkerSettings("cpu", **{"draft_model": str(tmp_path)} | flags))
