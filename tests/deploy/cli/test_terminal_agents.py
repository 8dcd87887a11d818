"""Structured output, tools, reasoning and scoring in `generate`, `chat` and `batch`, with a scripted server."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from fake_fleet import scripted
from grpc import StatusCode

from ropeway.cli.main import main
from ropeway.protos import inference_pb2 as api

SCHEMA = '{"type": "object", "properties": {"é": {}, "a": {}}}'
TOOL = '{"type": "function", "function": {"name": "look"}}'
CALLS = [
    {"index": 0, "id": "c0", "name": "look", "arguments": '{"at":\n1.50}'},
    {"index": 1, "id": "c1", "name": "look", "arguments": "{}"},
]
CALL_LINES = '{"id": "c0", "name": "look", "arguments": {"at": 1.50}}\n{"id": "c1", "name": "look", "arguments": {}}\n'
SCORES = [{"token_id": 5}, {"position": 1, "token_id": 6, "logprob": -2, "top": [{"token_id": 7, "logprob": -1}]}]
SCORES_AS_JSON = [
    {"position": 0, "token_id": 5, "logprob": None, "top": {}},
    {"position": 1, "token_id": 6, "logprob": -2, "top": {"7": -1}},
]


def whole(reason="EOS", **fields):
    return [{"token_ids": [1], "finish": {"reason": f"FINISH_REASON_{reason}"}, **fields}]


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Returns the command's result, with what the server received as its `requests`."""
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")  # Or the commands would set it for later tests.
    monkeypatch.chdir(tmp_path)

    def run(*arguments, answers=(), typed=None):
        with scripted(*answers or [whole()], has_chat_template=True, max_context_tokens=99) as server:
            command = [*arguments, f"--target={server.address}"]
            result = CliRunner().invoke(main, command, input=typed, catch_exceptions=False)
        result.requests = server.requests
        return result

    return run


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        (["--json-schema", SCHEMA], {"structured_output": {"json_schema": SCHEMA}}),
        (["--json-object"], {"structured_output": {"json_object": True}}),
        (["--regex=a+"], {"structured_output": {"regex": "a+"}}),
        (["--choice=a", "--choice=b c"], {"structured_output": {"choice": {"options": ["a", "b c"]}}}),
        (["--separate-reasoning"], {"reasoning": {"separate": True}}),
        (["--reasoning-effort=low"], {"chat": {"reasoning_effort": "low"}}),
        (["--no-separate-reasoning", "--max-reasoning-tokens=0"], {"reasoning": {"separate": False, "max_tokens": 0}}),
        (
            ["--tools", TOOL, "--tool-choice=look", "--no-parallel-tool-calls"],
            {"chat": {"tools": [{"name": "look"}], "tool_choice": {"name": "look"}, "parallel_tool_calls": False}},
        ),
    ],
)
def test_a_flag_reaches_the_server_from_each_command(run, flags, fields):
    Path("rows").write_text('{"prompt": "hi"}')
    expected = api.GenerateRequest(**fields)
    expected.chat.messages.add(role="user", content="hi")

    for command in ["generate"], ["chat"], ["batch", "rows", "--out=out"]:
        assert run(*command, *flags, typed="hi").requests == [expected]


@pytest.mark.parametrize(
    ("flag", "clean", "variant"),
    [
        ("--json-schema", SCHEMA, SCHEMA.encode("utf-8-sig")),
        ("--json-schema", SCHEMA, SCHEMA.encode("utf-16")),
        ("--json-schema", SCHEMA, f'{{"name": "n", "schema": {SCHEMA}}}'.encode()),
        ("--tools", f"[{TOOL}]", TOOL.encode()),
        ("--tools", f"[{TOOL}]", f'{{"model": "m", "tools": [{TOOL}]}}'.encode()),
        ("--grammar", '// é\nstart: "a"\n', '// é\r\nstart: "a"\r\n'.encode("utf-8-sig")),
        ("--grammar", '// a\nstart: "a"\n', b'// a\rstart: "a"\r'),
    ],
)
def test_a_file_saved_another_way_makes_the_same_request(run, flag, clean, variant):
    Path("clean").write_bytes(clean.encode())
    Path("variant").write_bytes(variant)

    assert run("generate", "hi", flag, "variant").requests == run("generate", "hi", flag, "clean").requests != []


@pytest.mark.parametrize(
    ("flags", "content", "cause"),
    [
        ("--json-schema=absent", b"", "cannot read absent"),
        ("--json-schema=file", b" \n", "file is empty"),
        ("--json-schema=file", b'{\n"type": "object",}', "line 2, column"),
        ("--json-schema=file", b'{"name": "Ada"}', 'has no "type" or "properties"'),
        ("--json-schema=file", b'{"type": "null", "type": "string"}', "'type' is given twice"),
        pytest.param("--json-schema=file", b"[" * 1_000_000, "nested too deeply", id="deep"),
        ("--tools=file", b"[]", "must hold a list of tools"),
        ("--tools=file", b'[{"description": "d"}]', "tool 0 has no name"),
        ("--grammar=file", b'start: "\xe9"', "not UTF-8"),
        ("--json-object --regex=a", b"", "--json-object and --regex cannot be used together"),
        ("--separate-reasoning --no-separate-reasoning", b"", "cannot be used together"),
        ("--tool-choice=required", b"", "--tool-choice needs --tools"),
        ("--max-tokens=0", b"", "only for scoring"),
    ],
)
def test_a_bad_file_or_flag_is_named_before_anything_is_sent(run, flags, content, cause):
    Path("file").write_bytes(content)

    result = run("generate", "hi", *flags.split())

    assert (result.exit_code, result.requests) == (2, [])
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("field", "option"),
    [
        ("structured_output.regex", "regex"),
        ("chat.tools[2].parameters", "tools[2].parameters"),
        ("reasoning.max_tokens", "max_reasoning_tokens"),
    ],
)
def test_a_refusal_names_the_option_as_the_user_knows_it(run, field, option):
    result = run("generate", "hi", answers=[[(StatusCode.INVALID_ARGUMENT, f"{field} is wrong")]])

    assert result.stderr == f"Error: {option} is wrong\n"


def test_calls_are_lines_of_json_and_reasoning_goes_to_standard_error(run):
    answer = whole("TOOL_CALLS", reasoning="hm\x1b", text="Looking.", tool_calls=CALLS)

    result = run("generate", "hi", "--tools", TOOL, answers=[answer])

    assert (result.exit_code, result.stdout, result.stderr) == (0, f"Looking.\n{CALL_LINES}", "hm\ufffd\n")


@pytest.mark.parametrize(
    ("flags", "fields", "where"),
    [
        (["--json-object"], {"text": "{"}, "before it had the form"),
        (["--tools", TOOL], {"tool_calls": CALLS}, "among its tool calls"),
        (["--separate-reasoning"], {"reasoning": "hm"}, "while the model was reasoning"),
    ],
)
def test_an_answer_that_is_of_no_use_in_part_fails_when_it_is_cut_short(run, flags, fields, where):
    for command in "generate", "chat":
        result = run(command, *flags, typed="hi", answers=[whole("LENGTH", **fields)])

        assert (result.exit_code, result.stdout.strip()) == (1, fields.get("text", ""))
        assert where in result.stderr


def test_scores_are_lines_of_json_with_their_sum_on_standard_error(run):
    flags = "--raw", "--max-tokens=0", "--prompt-logprobs=1"

    result = run("generate", "hi", *flags, answers=[whole("LENGTH", token_ids=[], prompt_logprobs=SCORES)])

    assert result.requests == [
        api.GenerateRequest(prompt="hi", stopping={"max_tokens": 0}, scoring={"top_logprobs": 1})
    ]
    assert [json.loads(line) for line in result.stdout.splitlines()] == SCORES_AS_JSON
    assert (result.exit_code, result.stderr) == (0, "Scored 1 tokens: log-probability -2.0000, perplexity 7.38906.\n")


def test_a_chat_takes_a_line_as_the_result_of_each_call(run):
    answers = whole("TOOL_CALLS", reasoning="hm", tool_calls=CALLS), whole(text="Sunny."), whole(text="Bye.")

    result = run("chat", "--tools", TOOL, "--tool-choice=required", typed="hi\nsun\nwind\nthanks\n", answers=answers)

    assert result.stdout == f"{CALL_LINES}Sunny.\nBye.\n"
    calls = [{key: call[key] for key in ("id", "name", "arguments")} for call in CALLS]
    assert list(result.requests[-1].chat.messages) == [
        api.ChatMessage(role="user", content="hi"),
        api.ChatMessage(role="assistant", reasoning="hm", tool_calls=calls),
        api.ChatMessage(role="tool", tool_call_id="c0", content="sun"),
        api.ChatMessage(role="tool", tool_call_id="c1", content="wind"),
        api.ChatMessage(role="assistant", content="Sunny."),
        api.ChatMessage(role="user", content="thanks"),
    ]
    required = [each.chat.tool_choice.mode == api.ToolChoice.MODE_REQUIRED for each in result.requests]
    assert required == [True, False, True]


def test_a_rows_fields_outrank_the_flags_and_add_to_its_result(run):
    rows = [
        {"prompt": "a", "reasoning_effort": "high"},
        {"prompt": "b", "choices": ["x"], "max_reasoning_tokens": 3},
        {"prompt": "c", "json_object": False, "tools": [json.loads(TOOL)]},
        {"prompt": [5, 6], "prompt_logprobs": 1},
    ]
    Path("rows").write_text("\n".join(map(json.dumps, rows)))
    answers = whole(), whole(reasoning="hm"), whole("TOOL_CALLS", tool_calls=CALLS[1:]), whole(prompt_logprobs=SCORES)

    result = run("batch", "rows", "--out=out", "--concurrency=1", "--regex=a", answers=answers)

    assert [each.structured_output.WhichOneof("kind") for each in result.requests] == ["regex", "choice", None, "regex"]
    assert result.requests[0].chat.reasoning_effort == "high"
    plain, *others = map(json.loads, Path("out").read_text().splitlines())
    assert [{key: each[key] for key in each.keys() - plain.keys()} for each in others] == [
        {"reasoning": "hm"},
        {"tool_calls": [{"id": "c1", "name": "look", "arguments": "{}"}]},
        {"prompt_logprobs": SCORES_AS_JSON},
    ]


@pytest.mark.parametrize(("flag", "content"), [("--json-schema", "%s"), ("--tools", '{"name": "n", "parameters": %s}')])
def test_a_batch_notices_that_the_order_of_a_schemas_properties_has_changed(run, flag, content):
    Path("rows").write_text('{"prompt": "a"}')
    command = "batch", "rows", "--out=out", flag, "file"
    Path("file").write_text(content % '{"properties": {"a": {}, "b": {}}}')
    run(*command)
    assert "1 of them from an earlier run" in run(*command).stderr

    Path("file").write_text(content % '{"properties": {"b": {}, "a": {}}}')

    assert "or a flag, has changed" in run(*command).stderr
