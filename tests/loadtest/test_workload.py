import json

import pytest

from ropeway.loadtest.workload import Row, Segment, WorkloadError, read_workload, trace

HEADER = b"prompt_tokens,output_tokens\n"


@pytest.fixture
def read(tmp_path):
    def read(content, rows=None, timed=False):
        path = tmp_path / "lengths.csv"
        path.write_bytes(content)
        return read_workload(path, rows, timed=timed).rows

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
    assert read(content) == (Row(96, 72), Row(1024, 5))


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
        (b"tenant," + HEADER + b"caf\xc3\xa9,1,2\n", "line 2: tenant is 'caf.', but must be .* ASCII"),
        (b'{"turns": ["a"]}\n\n{"turns": ["a"\n', "line 3: .* one JSON object"),
        (b'{"turns": ["a"]}\n[1]\n', "line 2: each line must be one JSON object"),
        (b'{"turns": ["a", 1]}', "line 1: turns is"),
        (b'{"turns": ["caf\xe9"]}', "line 1: .* not UTF-8"),
        (b'{"turns": ["a"]}\n{"input_length": 1, "output_length": 1}', "line 2: .* both text and lengths"),
        (b'{"input_length": 1}', "line 1: a row needs"),
        (b'{"input_length": true, "output_length": 1}', "line 1: prompt_tokens is true"),
        (b'{"input_length": 9, "output_length": 1, "hash_ids": [1.5]}', "line 1: hash_ids is"),
        (b'{"input_length": 512, "output_length": 1, "hash_ids": [1, 2]}', "line 1: 2 hash_ids are too many"),
        (b'prompt_tokens,output_tokens,note\n1,2,"open\n3,4,\n', "line 2: .*quotes"),
    ],
)
def test_a_bad_or_ambiguous_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(WorkloadError, match=message):
        read(content)


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 2), ("MAX_CHARACTERS", len(HEADER) + 8)])
def test_a_file_may_reach_a_size_limit_but_not_pass_it(read, monkeypatch, limit, value):
    monkeypatch.setattr(trace, limit, value)

    assert len(read(HEADER + b"1,2\n" * 2)) == 2
    with pytest.raises(WorkloadError, match=f"limit of {value}"):
        read(HEADER + b"1,2\n" * 3)


def test_rows_keeps_the_start_of_a_file_and_never_falls_short(read):
    assert read(HEADER + b"1,2\n3,4\n", rows=1) == (Row(1, 2),)
    with pytest.raises(WorkloadError, match="has 2"):
        read(HEADER + b"1,2\n3,4\n", rows=3)


def test_hash_ids_name_blocks_of_512_tokens_and_timestamps_are_milliseconds(read):
    lines = [
        {"timestamp": 1750, "input_length": 600, "output_length": 5, "hash_ids": [0, 7.0]},
        {"timestamp": 250, "input_length": 20, "output_length": 6, "hash_ids": [0], "tenant": "web"},
    ]

    assert read("\n".join(map(json.dumps, lines)).encode(), timed=True) == (
        Row(20, 6, arrival=0, tenant="web", prefix=(Segment(0, 20),)),
        Row(600, 5, arrival=1.5, prefix=(Segment(0, 512), Segment(7, 88))),
    )


def test_each_turn_of_a_text_conversation_is_a_row(read):
    rows = read('{"turns": ["Hi\u2028you", "More"], "category": "x"}\n{"turns": ["Bye"]}\n'.encode())

    assert [(row.turn, row.text) for row in rows] == [(0, "Hi\u2028you"), (1, "More"), (0, "Bye")]


def stamped(*stamps, column="TIMESTAMP"):
    return (f"{column};ContextTokens;GeneratedTokens\n" + "".join(f"{stamp};1;1\n" for stamp in stamps)).encode()


@pytest.mark.parametrize(
    "content",
    [
        stamped("2023-11-16 23:59:59.2500000", "2023-11-17 00:00:00.7500000"),
        stamped("2023-11-16T23:59:59.25Z", "2023-11-17T01:00:00.75+01:00"),
        stamped("12.11.2023 23:59:59,25", "13.11.2023 00:00:00,75"),
        stamped("11/12/2023 11:59:59.25 PM", "11/13/2023 12:00:00.75 AM"),
        stamped("01/02/2024 10:00:00", "01/02/2024 10:00:01.5"),
        stamped("2023/11/01 23:59:59.25", "2023/11/02 00:00:00.75"),
        stamped("16-Nov-23 18:00:00", "Nov 16, 2023 18:00:01.5"),
        stamped("0,250", "1,750", column="Timestamp (s)"),
        stamped("1700000000000", "1700000001500", column="timestamp_ms"),
    ],
)
def test_times_read_the_same_however_they_are_spelt(read, content):
    assert [row.arrival for row in read(content, timed=True)] == [0, 1.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + b"1,2\n", "line 2: no timestamp, which --replay needs"),
        (stamped("01/02/2024 23:59:59", "02/02/2024 00:00:01"), "line 3: .* whether day or month comes first"),
        (stamped("13/02/2024 10:00:00", "02/14/2024 10:00:00"), "whether day or month comes first"),
        (stamped("15:46.7", "15:51.0"), "line 2: timestamp is '15:46.7', but must be a whole date and time"),
        (stamped("11/16/2023 18:15", "11/16/2023 18:16"), "line 2: .* has no seconds"),
        (stamped("45246.76", "45246.77"), "line 2: .* has no unit"),
        (stamped("0", "1,500", column="timestamp_ms"), "line 3: .* decimals or thousands"),
        (stamped("2023-11-16 18:00:00", ""), "line 3: timestamp is ''"),
        (stamped("2023-11-16 18:00:00", "2023-11-16 18:00:01Z"), "line 3: .* time zone"),
        (stamped("2023-11-16 18:00:00", "1970-01-01 00:00:00"), "line 2: .* 31 days after that of line 3"),
    ],
)
def test_doubtful_times_stop_a_replay_but_not_a_closed_loop(read, content, message):
    with pytest.raises(WorkloadError, match=message):
        read(content, timed=True)
    assert {row.arrival for row in read(content)} == {None}
