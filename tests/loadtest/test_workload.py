import statistics

import pytest

from ropeway.loadtest import workload
from ropeway.loadtest.prompts import random_requests
from ropeway.loadtest.workload import Lengths, WorkloadError, generate_workload, read_workload

HEADER = b"prompt_tokens,output_tokens\n"


@pytest.fixture
def read(tmp_path):
    def read(content, rows=None):
        path = tmp_path / "lengths.csv"
        path.write_bytes(content)
        return read_workload(path, rows).rows

    return read


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(HEADER + b"96,72\n1024,5\n", id="clean"),
        pytest.param(b"TIMESTAMP,ContextTokens,GeneratedTokens\r\n0.1,96,72\r\n0.2,1024,5", id="azure"),
        pytest.param(b"\xef\xbb\xbfPrompt Tokens;OUTPUT-TOKENS\r\n96,0;72,00\r\n;\r\n1024;5\r\n", id="spreadsheet"),
        pytest.param(b"output_tokens\tnote\tprompt_tokens\n72\tcaf\xe9, b\t96\n5\t\t1024\n", id="reordered tabs"),
        pytest.param(b'"Peak; hour, 2\n\n' + HEADER + b"\n96,72,\n1024,5\n\n", id="title"),
        pytest.param(b'"prompt_tokens", "output_tokens"\r"96.0", "72" \r1.024E+03,5\r', id="quoted"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == (Lengths(96, 72), Lengths(1024, 5))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "names both prompt_tokens and output_tokens"),
        ("prompt_tokens,output_tokens\n1,2\n".encode("utf-16"), "UTF-8"),
        (HEADER, "no rows below the header on line 1"),
        (b"Title\n\n" + HEADER + b"1,2\n\n3,x\n", "line 6: output_tokens is 'x'"),
        (HEADER + b"1.000,2\n", "line 2: prompt_tokens is '1.000'.*thousands separator"),
        (HEADER + b"1,024,72\n", "line 2: more values than the header"),
        (HEADER + b"96.5,2\n", "line 2: prompt_tokens is '96.5'"),
        (HEADER + b"96,0\n", "line 2: output_tokens is '0'"),
        (HEADER + b"96\n", "line 2: output_tokens is ''"),
        (HEADER + b"1000001,1\n", "from 1 to 1000000"),
        (HEADER + b"1e999,1\n", "from 1 to 1000000"),
        (b"prompt_tokens,ContextTokens,output_tokens\n1,2,3\n", "line 1: 2 columns give prompt_tokens"),
        (b"id," + HEADER + b"a,1,2\nTotal,1,2\n", "line 3: 'Total' marks a summary"),
        (b'prompt_tokens,output_tokens,note\n1,2,"open\n3,4,\n', "line 2: .*quotes"),
    ],
)
def test_a_bad_or_ambiguous_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(WorkloadError, match=message):
        read(content)


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 2), ("MAX_CHARACTERS", len(HEADER) + 8)])
def test_a_file_may_reach_a_size_limit_but_not_pass_it(read, monkeypatch, limit, value):
    monkeypatch.setattr(workload, limit, value)

    assert len(read(HEADER + b"1,2\n" * 2)) == 2
    with pytest.raises(WorkloadError, match=f"limit of {value}"):
        read(HEADER + b"1,2\n" * 3)


def test_rows_keeps_the_start_of_a_file_and_never_falls_short(read):
    assert read(HEADER + b"1,2\n3,4\n", rows=1) == (Lengths(1, 2),)
    with pytest.raises(WorkloadError, match="has 2"):
        read(HEADER + b"1,2\n3,4\n", rows=3)


def test_generated_lengths_have_the_stated_medians_and_bounds():
    rows = generate_workload(10_000).rows
    prompts, outputs = [row.prompt_tokens for row in rows], [row.output_tokens for row in rows]

    assert (statistics.median(prompts), statistics.median(outputs)) == pytest.approx((96, 72), rel=0.04)
    assert (max(prompts), max(outputs)) == (512, 320)
    assert min(row.output_tokens for row in generate_workload(output_median=1).rows) == 1


def test_a_seed_fixes_the_generated_rows_whatever_their_number():
    assert generate_workload(50, seed=1).rows[:5] == generate_workload(5, seed=1).rows
    assert generate_workload(5, seed=1).rows != generate_workload(5, seed=2).rows


def test_prompts_stay_in_range_and_share_no_first_token_until_the_range_is_used_up():
    def prompts(seed, first):
        return [request.prompt for request in random_requests([Lengths(6, 1)] * 50, range(100, 200), seed, first)]

    two_rounds = prompts(seed=1, first=0) + prompts(seed=1, first=50)

    assert sorted(prompt[0] for prompt in two_rounds) == list(range(100, 200))
    assert all(100 <= token < 200 for prompt in two_rounds for token in prompt)
    assert prompts(seed=1, first=0) == two_rounds[:50] != prompts(seed=2, first=0)
