"""`ropeway batch` with OpenAI's format and with other files, against a real router whose model repeats its prompt."""

import gzip
import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from fake_fleet import scripted
from grpc import StatusCode
from openai_calls import call, said

from ropeway.cli.main import main

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
DONE = {"token_ids": [1], "text": "ok", "finish": {"reason": "FINISH_REASON_EOS"}}
OUT = Path("out.jsonl")


@pytest.fixture(scope="module")
def server(fleet):
    return fleet.router("--max-context-tokens=200", "--served-model-name=ours", "--served-model-name=alias")


@pytest.fixture
def batch(server, monkeypatch, tmp_path):
    monkeypatch.setenv("ROPEWAY_TARGET", server.address)
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")  # Or the command would set it for later tests.
    monkeypatch.chdir(tmp_path)

    def batch(rows, *flags, name="in.jsonl"):
        Path(name).write_bytes(rows if isinstance(rows, bytes) else "\n".join(map(json.dumps, rows)).encode())
        return CliRunner().invoke(main, ["batch", name, f"--out={OUT}", *flags], catch_exceptions=False)

    return batch


def row(custom_id, url=TEXT, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body or {"prompt": custom_id}}


def records():
    return sorted(map(json.loads, OUT.read_text().splitlines()), key=lambda each: each["line"])


def steady(value):
    """Leaves out what differs between two answers to one request."""
    if isinstance(value, dict):
        varying = "id", "created", "created_at", "cached_tokens"
        return {name: steady(each) for name, each in value.items() if name not in varying}
    return list(map(steady, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("url", "body", "status"),
    [
        (CHAT, {"model": "alias", "messages": said("hi"), "max_completion_tokens": 5}, 200),
        (CHAT, {"messages": said("????"), "max_tokens": 6, "n": 3, "seed": 7, "return_token_ids": True}, 200),
        (CHAT, {"messages": said("é"), "max_tokens": 4, "logprobs": True, "top_logprobs": 1}, 200),
        (TEXT, {"prompt": ["ab", "cd"], "n": 2, "stop": "d"}, 200),
        (TEXT, {"prompt": [256, 97, 98], "echo": True, "logprobs": 1, "max_tokens": 2}, 200),
        (TEXT, {"prompt": "word " * 40_000, "truncate_prompt_tokens": 3, "echo": True, "max_tokens": 2}, 200),
        ("/v1/responses", {"input": "hi", "max_output_tokens": 5}, 200),
        (CHAT, {"messages": said("x" * 300)}, 400),
        (CHAT, {"messages": said("hi"), "temperature": -1}, 400),
        (CHAT, {"messages": said("hi"), "\x1b[2J": 1}, 400),
        (TEXT, {"prompt": ["a", "x" * 300]}, 400),
        (TEXT, {"prompt": "\ud83d"}, 400),
        (TEXT, {"prompt": "a", "model": "gpt-4o"}, 404),
    ],
)
def test_a_row_gets_what_the_http_api_gives(batch, server, url, body, status):
    result = batch([row("a", url, **body)])

    [record] = records()
    response = record["response"]
    assert (record["custom_id"], response["status_code"]) == ("a", status)
    assert steady(response["body"]) == steady(json.loads(call(server.http_address, body, url).text))
    assert (bool(record["error"]), result.exit_code) == ((False, 0) if status == 200 else (True, 1))
    assert "\x1b" not in result.stderr


def test_a_failed_row_gets_an_error_record_until_it_is_mended(batch, fleet):
    result = batch([row("a", "/v1/moderations", input="a"), row("b"), row("c", prompt="c", top_p=9)], "--concurrency=1")

    assert "has 1 of 3 results, and error records for 2" in result.stderr
    assert [each["error"] and each["error"]["code"] for each in records()] == ["unknown_url", None, "invalid_value"]
    kept = records()[1]
    OUT.chmod(0o640)
    fleet.worker.runner.plans.clear()

    assert batch([row("a"), row("b"), row("c")], "--concurrency=1").exit_code == 0
    assert [(each["custom_id"], each["error"]) for each in records()] == [("a", None), ("b", None), ("c", None)]
    assert (records()[1], fleet.worker.prompts_run()) == (kept, ["a", "c"])
    assert (OUT.stat().st_mode & 0o777, sorted(map(str, Path().iterdir()))) == (0o640, ["in.jsonl", "out.jsonl"])
    assert "line 2 of the input, or a flag, has changed" in batch([row("a"), row("b", prompt="x"), row("c")]).stderr


def test_flags_give_defaults_and_a_stream_is_answered_whole(batch):
    rows = [
        row("a", "/chat/completions", messages=said("hi"), stream=True, max_tokens=None),
        row("b", CHAT, messages=said("hi"), max_completion_tokens=4),
        row("c", "/v1/responses", input="hi"),
    ]

    assert batch(rows, "--max-tokens=2", "--temperature=0").exit_code == 0
    *chats, response = (each["response"]["body"] for each in records())
    assert [each["choices"][0]["message"]["content"] for each in chats] == ["u:", "u:hi"]
    assert (chats[0]["object"], response["usage"]["output_tokens"]) == ("chat.completion", 2)
    assert "--system does not apply to OpenAI's format" in batch(rows, "--system=be").stderr


def test_a_row_outlives_its_router_and_only_a_fault_of_its_own_is_recorded(batch):
    broken = [{"token_ids": [1], "text": "a", "seed": 5}, (StatusCode.UNAVAILABLE, "gone")]
    scripts = broken, [DONE | {"index": 1}], [(StatusCode.INTERNAL, "fault")], [(StatusCode.UNAUTHENTICATED, "revoked")]
    with scripted(*scripts) as other:
        result = batch(map(row, "abcd"), "--concurrency=1", "--priority=low", "--target", other.address)

    resumed, failed = (each["response"] for each in records())
    assert (resumed["body"]["choices"][0]["text"], failed["status_code"]) == ("aok", 500)
    assert (other.requests[1].resume_token_ids, other.requests[1].priority) == ([1], 1)
    assert "Run it again to go on" in result.stderr


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (row("a"), "its custom_id is also that of line 1"),
        (row("b") | {"custom_id": None}, "custom_id must be"),
        (row("b") | {"method": "GET"}, "method must be POST"),
        (row("b") | {"url": None}, "url must be"),
        (row("b") | {"body": "{}"}, "body must be an object"),
        (row("b") | {"bdy": {}}, "'bdy' is not a field"),
        (row("b") | {"max_tokens": 1}, "'max_tokens' is not a field; put it in body"),
        ({"prompt": "b"}, "it is not in OpenAI's format, unlike the rows before it"),
        ({"custom_id": "b", "params": {}}, "it is in Anthropic's batch format"),
        ({"custom_id": "b", "response": {}}, "it is a result"),
    ],
)
def test_a_row_that_is_no_request_is_named_before_any_runs(batch, second, cause):
    assert f"in.jsonl, line 2: {cause}" in batch([row("a"), second]).stderr
    assert not OUT.exists()


def test_a_table_with_gaps_and_a_column_of_its_own_is_answered(batch):
    result = batch([row("a", prompt="ab", max_tokens=3.0) | {"topic": "rivers"}, row("b") | {"topic": "hills"}])

    assert (result.exit_code, result.stderr.count("'topic'")) == (0, 1)
    assert records()[0]["response"]["body"]["choices"][0]["text"] == "aba"


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("in.jsonl", b"id,prompt\n1,Hello\n", "CSV"),
        ("in.CSV", b'"prompt"\n"Hello"\n', "CSV"),
        ("in.txt", b"id\tprompt\n1\tHello\n", "CSV"),
        ("in.txt", b"Hello, world.\nName a river.\n", "CSV or other text"),
        ("in.json", b'[{"prompt": "a"}]', "a JSON array"),
        ("in.json", b'\xef\xbb\xbf[\n {"prompt": "a"}\n]', "a JSON array"),
        ("in.json", b'{\n "prompt": "a"\n}', "indented JSON"),
        ("in.xlsx", b"PK\x03\x04\x14\0", "binary, as a spreadsheet"),
        ("in", b"PAR1\x15\0", "binary"),
        ("in.gz", gzip.compress(b"{}", mtime=0), "binary"),
        ("in.jsonl", '{"prompt": "a"}'.encode("utf-16"), "binary, as a spreadsheet, a compressed file or UTF-16 is"),
    ],
)
def test_another_kind_of_file_is_named(batch, name, content, kind):
    result = batch(content, name=name)

    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert f"{name} is not JSON Lines but {kind}" in result.stderr


def test_results_of_the_first_release_still_resume(batch):
    stored = (Path(__file__).parent / "first_format_results.jsonl").read_bytes()
    rows = [
        {"prompt": "a", "id": "007", "logit_bias": {"5": 1}},
        {"messages": said("é"), "stop": ["x"], "temperature": 0},
        {"prompt": [97], "top_logprobs": 0},
        {"prompt": "new"},
    ]
    OUT.write_bytes(stored)

    with scripted([DONE]) as other:
        result = batch(rows, "--max-tokens=4", "--seed=1", "--target", other.address)

    assert result.stderr == "out.jsonl has 4 of 4 results, 3 of them from an earlier run.\n"
    assert OUT.read_bytes().startswith(stored)


def test_a_flag_that_a_rows_route_lacks_stops_the_run_before_it_begins(batch):
    result = batch([row("a"), row("b", "/v1/responses", input="hi")], "--stop=x")

    assert (result.exit_code, OUT.exists()) == (1, False)
    assert "line 2: /v1/responses has no parameter for --stop" in result.output
