"""`generate`, `chat`, `batch` and `status`, against a real router whose model repeats its prompt."""

import json
import os
import pty
import select
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
from click.testing import CliRunner
from fake_fleet import scripted
from grpc import StatusCode
from servers import ROPEWAY, eventually, launched

from ropeway.cli.main import main
from ropeway.protos import inference_pb2 as api

DONE = {"token_ids": [1], "text": "ok", "finish": {"reason": api.FINISH_REASON_EOS}}


@pytest.fixture(scope="module")
def server(fleet):
    return fleet.router("--max-input-tokens=200")


@pytest.fixture
def worker(fleet):
    eventually(fleet.worker.empty)
    fleet.worker.runner.plans.clear()
    yield fleet.worker
    fleet.worker.allow(None)
    fleet.worker.delay = 0


@pytest.fixture
def run(server, monkeypatch, tmp_path):
    monkeypatch.setenv("ROPEWAY_TARGET", server.address)
    monkeypatch.setenv("GRPC_VERBOSITY", "")
    monkeypatch.delenv("GRPC_VERBOSITY")  # The commands set it, and this way it is taken away again.
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **options: CliRunner().invoke(main, arguments, catch_exceptions=False, **options)


@pytest.fixture
def batch(run, tmp_path):
    def batch(rows, *flags):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (tmp_path / "in.jsonl").write_text("\n".join(lines), errors="surrogateescape")
        return run("batch", "in.jsonl", "--out=out.jsonl", "--max-tokens=4", *flags)

    return batch


def results():
    with open("out.jsonl") as file:
        return sorted(map(json.loads, file), key=lambda each: each["line"])


def assert_one_line(result, text):
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1), result.stderr
    assert text in result.stderr


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor, self.seen, self._at = process, descriptor, b"", 0

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def expect(self, text):
        def arrived():
            if select.select([self._descriptor], [], [], 0)[0]:
                with suppress(OSError):
                    self.seen += os.read(self._descriptor, 1 << 16)
            return text.encode() in self.seen[self._at :]

        eventually(arrived)
        self._at = self.seen.index(text.encode(), self._at) + len(text.encode())


@contextmanager
def terminal(*arguments, command=ROPEWAY):
    ours, theirs = pty.openpty()
    command, environment = ["setsid", "--ctty", *command, *map(str, arguments)], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            yield Terminal(process, ours)
        finally:
            process.kill()
            os.close(theirs)
            os.close(ours)


def test_generate_takes_a_system_prompt_and_standard_input(run):
    assert run("generate", "hi", "--system=be", "--max-tokens=10").stdout == "s:be;u:hi;\n"
    assert run("generate", "--raw", "--max-tokens=6", input="\ufeffa\nb\r\n").stdout == "a\nba\nb\n"


def test_every_flag_of_a_request_reaches_the_server(run):
    sampling = {"temperature": 0, "top_p": 0.5, "top_k": 0, "min_p": 0.25, "seed": 0, "repetition_penalty": 2}
    sampling |= {"presence_penalty": 1, "frequency_penalty": -1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    more = "--logit-bias=7=-3 --max-tokens=9 --min-tokens=2 --stop=a --stop=b --stop-token-id=5 --ignore-eos"
    with scripted([DONE]) as server:
        run("generate", "hi", *flags, *more.split(), "--priority=low", "--tenant=a", "--target", server.address)

    stopping = {"max_tokens": 9, "min_tokens": 2, "stop": ["a", "b"], "stop_token_ids": [5], "ignore_eos": True}
    sampling["logit_bias"] = {7: -3}
    assert server.requests == [api.GenerateRequest(prompt="hi", sampling=sampling, stopping=stopping, priority=1)]
    assert server.headers[0]["x-tenant"] == "a"


def test_a_mistake_gets_one_line(run, server):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        absent = f"--target=127.0.0.1:{nobody.getsockname()[1]}"
        for command in ["generate", "hi"], ["chat"], ["status"]:
            assert_one_line(run(*command, absent), "Is `ropeway serve` running")
        assert run("generate", "hi", "--max-tokens=1", absent, "--target", server.address).stdout == "u\n"
    assert_one_line(run("status", "--target=http://127.0.0.1"), "HOST:PORT")
    assert_one_line(run("status", "--ca-cert", __file__), "certificates in PEM")
    assert_one_line(run("status", "--ca-cert=absent"), "cannot read absent")
    assert_one_line(run("generate"), "standard input is empty")
    assert_one_line(run("generate", input=b"\xff"), "not valid UTF-8")
    assert_one_line(run("generate", "hi", "--raw", "--system=be"), "--raw")
    assert_one_line(run("generate", "hi", "--raw", "--no-thinking"), "--no-thinking needs the chat template")
    assert_one_line(run("generate", "x" * 300), "the limit is 200")
    assert_one_line(run("batch", "absent", "--out=out"), "cannot read absent")


def test_the_variable_that_says_what_to_serve_is_no_choice_on_a_server_with_one_model(fleet, run):
    named = fleet.router("--served-model-name=ours")
    asking = "generate", "hi", "--raw", "--max-tokens=2", f"--target={named.address}"

    assert run(*asking, env={"ROPEWAY_MODEL": "org/model"}).stdout == run(*asking, "--model=ours").stdout == "hi\n"
    assert_one_line(run(*asking, "--model=org/model"), "the names are ours")


def test_a_closed_pipe_ends_it_quietly_and_ctrl_c_with_one_line(run, worker):
    worker.delay = 0.01
    for end, line, status in (
        (lambda process: process.stdout.close(), "", 141),
        (lambda process: process.send_signal(signal.SIGINT), "Interrupted.", 130),
    ):
        with launched("generate", "hi", stdout=subprocess.PIPE) as command, command.process.stdout as output:
            output.read(1)
            end(command.process)
            assert (command.process.wait(20), command.log.strip()) == (status, line)


def test_a_secured_server_is_reached_by_commands_and_the_load_tester(run, fleet, monkeypatch):
    server, key = fleet.secured_router(mutual=True)
    files = {"ca-cert": "ca.pem", "client-cert": "cert.pem", "client-key": "key.pem"}
    flags = "--target", server.address, *(f"--{flag}={fleet.folder / name}" for flag, name in files.items())

    assert_one_line(run("status", *flags, "--api-key=wrong"), "check --api-key")
    assert run("generate", "hi", "--max-tokens=2", *flags, env={"ROPEWAY_API_KEY": key}).stdout == "u:\n"
    with launched("status", "--tls", "--target", server.address) as untrusting:
        assert (untrusting.process.wait(20), untrusting.log.count("\n")) == (1, 1)

    targets = f"--target=grpcs://{server.address}", f"--target=https://{server.http_address}/v1"
    for plain, scheme in (server.address, "grpcs://"), (f"http://{server.http_address}/v1", "https://"):
        assert_one_line(run("loadtest", "--target", plain), f"write {scheme}")
    assert_one_line(run("loadtest", targets[1]), "ROPEWAY_TARGET_CA_CERT")
    for flag, name in files.items():
        monkeypatch.setenv(f"ROPEWAY_TARGET_{flag.upper().replace('-', '_')}", str(fleet.folder / name))
    for target in targets:
        assert_one_line(run("loadtest", target), "check ROPEWAY_TARGET_API_KEY")
    monkeypatch.setenv("ROPEWAY_TARGET_API_KEY", key)
    load = "--rows=2 --clients=1 --repeats=1 --output-median=4 --min-token-id=0 --max-token-id=255 --json=run.json"
    for seed, target in enumerate(targets):
        with launched("loadtest", target, f"--seed={seed}", *load.split()) as command:
            assert command.process.wait(60) == 0, command.log
        with open("run.json") as saved:
            assert key not in saved.read()
    monkeypatch.setenv("ROPEWAY_TARGET_CLIENT_KEY", "absent.pem")
    assert_one_line(run("loadtest", *targets), "absent.pem")


def test_status_shows_the_load(run, server, worker):
    worker.delay, live = 0.01, server.start()
    next(live)

    table, document = run("status").stdout, json.loads(run("status", "--json").stdout)

    live.cancel()
    assert table.splitlines()[-1].split()[:4] == [worker.address.rpartition("/")[2], "serving", "1/8", "0"]
    assert (document["ready_workers"], document["workers"][0]["running"]) == (1, 1)
    assert document["workers"][0]["address"] == worker.address


def test_a_servers_words_cannot_drive_the_terminal(run):
    title = "\x1b]0;title\x07\x9b"
    with scripted([DONE | {"text": title, "finish": None}, (StatusCode.INTERNAL, title + "\nend")], model=title) as bad:
        with terminal("generate", "hi", "--target", bad.address) as screen:
            screen.expect(" end")
        shown = screen.seen.decode() + run("status", "--target", bad.address, color=True).stdout

    assert shown.count("title") == 4
    assert not set("\x1b\x07\x9b") & set(shown)


def test_progress_is_drawn_on_a_terminal_and_logged_in_json_logs_and_pipes():
    code = """if True:
        import sys
        from ropeway.cli.terminal.progress import downloading, waiting
        from ropeway.telemetry.logs import TelemetrySettings, log_to_stderr
        log_to_stderr(TelemetrySettings(sys.argv[1]))
        with waiting("Loading"):
            pass
        with downloading("weights") as tqdm, tqdm(total=2_000_000, initial=1_000_000, unit="B"):
            pass
        print("done")"""
    command = [sys.executable, "-c", code]

    with terminal("text", command=command) as text, terminal("json", command=command) as logged:
        piped = subprocess.run([*command, "text"], capture_output=True, env=os.environ | {"FORCE_COLOR": "1"})
        for shown in "Loading", "Downloading weights", "1.0/2.0 MB":
            text.expect(shown)
        logged.expect("done")

    record, last = logged.seen.splitlines()
    assert (json.loads(record)["message"], last) == ("Downloading weights: 1 of 2 MB", b"done")
    assert piped.stdout == b"done\n"
    assert piped.stderr.endswith(b"Downloading weights: 1 of 2 MB\n")
    assert b"\x1b" not in piped.stderr


def test_a_piped_chat_remembers_its_turns_and_says_when_it_is_full(run, worker):
    result = run("chat", "--system=s", "--max-tokens=2", input="a\r\n\nb\n/clear\nc")

    assert (result.stdout, result.stderr) == ("s:\n" * 3, "")
    assert worker.prompts_run() == ["s:s;u:a;", "s:s;u:a;a:s:;u:b;", "s:s;u:c;"]
    assert_one_line(run("chat", "--max-tokens=2", input=("x" * 150 + "\n") * 2), "200 fit. Send /clear")


def test_in_a_chat_ctrl_c_stops_an_answer_and_ctrl_d_leaves(run, worker):
    worker.allow(3)
    with terminal("chat", "--max-tokens=9") as screen:
        screen.expect("> ")
        screen.type("hello\n")
        screen.expect("u:h")
        screen.type("\x03")
        screen.expect("> ")
        worker.allow(None)
        screen.type("x" * 300 + "\n")
        screen.expect("Send /clear")
        screen.expect("> ")
        screen.type("again\n")
        screen.expect("u:hello;a")
        screen.expect("> ")
        screen.type("\x04")

        assert screen.process.wait(20) == 0
    assert worker.prompts_run()[-1] == "u:hello;a:u:h;u:again;"


def test_a_batch_takes_every_kind_of_row(batch):
    rows = [
        '\ufeff{"prompt": "a", "id": "007", "max_tokens": 8.0, "seed": null}\r',
        "",
        {"messages": [{"role": "system", "content": "own"}], "id": 7},
        {"prompt": list("\u2028".encode()), "top_logprobs": 1, "logit_bias": {"5": 1}, "max_tokens": "3"},
    ]

    result = batch(rows, "--system=s")

    assert (result.exit_code, result.output) == (0, "out.jsonl has 3 of 3 results.\n")
    expected = [(1, "007", "s:s;u:a;"), (3, 7, "s:ow"), (4, None, "\u2028")]
    assert [(each["line"], each["id"], each["text"]) for each in results()] == expected
    assert len(results()[-1]["logprobs"]) == 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": "a"', "it is not JSON"),
        ('{"prompt": "\udce9"}', "it is not UTF-8"),
        ('{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        ({"prompt": "\ud83d"}, "it holds text that is not valid Unicode"),
        ({"prompt": "a", "max_token": 1}, "'max_token' is not a field; did you mean max_tokens?"),
        ({"prompt": "a", "Top-P": 1}, "'Top-P' is not a field; did you mean top_p?"),
        ({"prompt": "a", "max_new_tokens": 1}, "'max_new_tokens' is not a field; write it as max_tokens"),
        ({"prompt": "a", "System": "s"}, "'System' is not a field; put it in messages"),
        ({"prompt": "a", "max_tokens": 1.5}, "max_tokens: Expected"),
        ({"messages": [{"role": "user"}]}, "message 0 has no content"),
        ('{"prompt": "a"}\r{"prompt": "b"}', "its rows end with CR alone"),
        ({"prompt": "a", "response_format": {}}, "'response_format' is not a field; write it as json_schema"),
        ({"prompt": "a", "json_schema": [1]}, "json_schema must be a JSON object"),
        ({"prompt": "a", "tools": [{"description": "d"}]}, "tool 0 has no name"),
        ({"id": 1}, "it must have either prompt or messages"),
        (["a"], "it must be one object"),
    ],
)
def test_a_bad_row_is_named_before_any_runs(batch, row, cause):
    assert_one_line(batch([{"prompt": "a"}, "", row]), f"in.jsonl, line 3: {cause}")
    assert not os.path.exists("out.jsonl")


def test_columns_of_the_users_own_are_named_once_and_change_nothing(batch):
    own = {"topic": "rivers", "prompt_id": 7, "message_id": None, "priority": 3, "a\nb": []}

    result = batch([{"prompt": "a"} | own, {"prompt": "b", "topic": "hills", "n": None}])

    assert result.output.splitlines() == [
        "These columns are not options, and are left alone: 'topic', 'prompt_id', 'priority', 'a\\nb'",
        "out.jsonl has 2 of 2 results.",
    ]
    assert batch([{"prompt": "a"}, {"prompt": "b"}]).output.endswith("2 of them from an earlier run.\n")


def test_a_refused_row_can_be_mended_and_runs_alone(batch, worker):
    result = batch([{"prompt": "x" * 300}, {"prompt": "b"}])
    assert (result.exit_code, result.stderr.startswith("Line 1 failed: chat has 303 tokens")) == (1, True)

    assert batch([{"prompt": "a"}, {"prompt": "b"}]).exit_code == 0
    assert worker.prompts_run() == ["u:b;", "u:a;"]


def test_a_killed_batch_goes_on_from_a_half_written_line(batch, worker, tmp_path):
    rows, out = [{"prompt": f"{number:02}"} for number in range(20)], tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    worker.allow(20)
    with terminal("batch", "in.jsonl", "--out=out.jsonl", "--max-tokens=4", "--concurrency=2") as screen:
        eventually(lambda: out.exists() and out.read_bytes().count(b"\n") >= 4)
        screen.expect("/20")
        assert_one_line(batch(rows), "another `ropeway batch` is writing")
    assert max(len(plan.sampling) for plan in worker.runner.plans) <= 2
    worker.allow(None)
    *kept, last = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join(kept) + last[:60])

    assert f"{len(kept)} of them from an earlier run" in batch(rows).stderr
    assert out.read_bytes().startswith(b"".join(kept))
    assert [each["text"] for each in results()] == [f"u:{number:02}" for number in range(20)]


def test_a_batch_adds_to_no_file_but_its_own(batch, run, tmp_path):
    rows, out = [{"prompt": "a"}, {"prompt": "b"}], tmp_path / "out.jsonl"
    batch(rows)
    own = out.read_bytes() + b'{"row_d'
    out.write_bytes(own)

    assert_one_line(batch([rows[0], {"prompt": "c"}]), "line 2 of the input, or a flag, has changed")
    assert_one_line(batch(rows[:1]), "line 2 of the input")
    assert_one_line(batch(rows, "--temperature=0"), "or a flag")
    with scripted() as other:
        assert_one_line(batch(rows, "--target", other.address), "the server has scripted")
    assert out.read_bytes() == own
    for foreign in "notes", '{"line": 1}\n', "\n":
        out.write_text(foreign)
        assert_one_line(batch(rows), "is not a result")
        assert out.read_text() == foreign
    assert_one_line(run("batch", "in.jsonl", "--out=in.jsonl"), "is not a result")


def test_a_batch_stops_when_no_row_could_succeed(batch):
    with scripted([DONE], [(StatusCode.UNAUTHENTICATED, "revoked")]) as server:
        result = batch([{"prompt": "a"}] * 9, "--concurrency=1", "--target", server.address)

    assert_one_line(result, "has 1 of 9 results. Run it again")
