"""Saved runs side by side, in a terminal and on a page."""

import json
import re
from dataclasses import replace
from datetime import UTC, datetime
from html.parser import HTMLParser
from pathlib import Path

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner
from scripted_servers import scripted_servers

from ropeway.cli.commands.compare import compare
from ropeway.cli.commands.loadtest import loadtest
from ropeway.loadtest.document import Measurement, document_of, to_json
from ropeway.loadtest.page.across_runs import curves, distributions
from ropeway.loadtest.page.chart import Axis
from ropeway.loadtest.page.over_time import over_time
from ropeway.loadtest.page.render import to_html
from ropeway.loadtest.page.slots import MAX_LANES, pack, slots_of, stays_of
from ropeway.loadtest.records import Record, Round, Sample, WorkerSample
from ropeway.loadtest.saved.runs import read_results, results_of
from ropeway.loadtest.saved.schema import Request
from ropeway.loadtest.settings import Settings
from ropeway.loadtest.workload import Recipe
from ropeway.worker.scheduling.cost import Totals

FIRST_FORMAT = Path(__file__).parent / "first_format_run.json"
MARKUP = "<script>alert(1)</script>[/red]\x1b[2J"


def record(row, at=0.0, queue=0.0, prefill=0.1, decode=0.9, **fields):
    times = {"planned": at, "started": at, "first_token": at + queue + prefill, "ended": at + queue + prefill + decode}
    known = {"queue_seconds": queue, "prompt_tokens": 8, "output_tokens": 10, "digest": f"{row}"}
    return Record(row=row, gaps=np.full(9, decode / 9), **times | known | fields)


def sample(at, instance="a", slots=4, kv_usage=0.5, **totals):
    return Sample(at, 0, (WorkerSample(instance, slots, 256, 4096, 1, 0, kv_usage, Totals(**totals)),))


def document(records=None, timeline=(), name="ours", simulated=False, recipe=None, **settings):
    records = records or [record(row) for row in range(4)]
    measured = Round(max(each.ended for each in records), records, list(timeline))
    measurement = Measurement(name, "ropeway", "127.0.0.1:1", {"model": name}, [measured])
    settings = Settings(recipe or Recipe(rows=4), **settings)
    return document_of([measurement], settings, datetime.now(UTC), simulated=simulated)


def requests_of(records):
    return results_of(document(records)).runs[0].target.rounds[0].requests


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*more, **documents):
        for name, each in documents.items():
            Path(f"{name}.json").write_text(to_json(each))
        arguments = [*(f"{name}.json" for name in documents), "--html=page.html", *map(str, more)]
        result = CliRunner().invoke(compare, arguments, catch_exceptions=False, env={"COLUMNS": "250"})
        result.page = Path("page.html").read_text() if result.exit_code == 0 else None
        return result

    return run


def test_the_setting_that_changed_the_tokens_is_named(run):
    changed = [record(0), record(1, digest="other"), record(2), record(3, outcome="timeout", digest=None)]

    result = run(
        base=document(timeline=[sample(0)]),
        busier=document(timeline=[sample(0)], clients=64),
        wider=document(changed, timeline=[sample(0, slots=8)]),
    )

    finding = "wider changed the tokens of 1 of 3 outputs, against base (server.max_num_seqs 4 → 8)"
    assert finding in result.output
    assert finding in result.page
    assert "busier: the same tokens as base in all 4 outputs" in result.output
    assert re.search(r"Settings that differ +load.clients +server.max_num_seqs *\n", result.output)


def test_a_workloads_digest_is_cut_short_so_that_its_row_keeps_to_one_line(run):
    longer = document(recipe=Recipe(rows=5))

    result = run(base=document(), longer=longer)

    assert re.search(rf"longer .* {longer['settings']['workload']['sha256'][:12]}…", result.output)


@pytest.mark.parametrize("other", [{"seed": 1}, {"recipe": Recipe(rows=4, prefix_groups=1)}, {"simulated": True}])
def test_tokens_are_not_compared_where_the_prompts_differ_or_no_model_ran(run, other):
    result = run(base=document(), other=document([record(row, digest="other") for row in range(4)], **other))

    assert "changed the tokens" not in result.output
    assert "Tokens were not compared" in result.output


def test_a_turn_after_a_failed_one_is_not_blamed_on_a_setting(run):
    chat = Recipe(rows=4, turns=2)
    broken = [record(0), record(1), record(2, outcome="timeout", digest=None), record(3, digest="other")]

    result = run(base=document(recipe=chat), broken=document(broken, recipe=chat))

    assert "broken: the same tokens as base in all 2 outputs" in result.output


def test_a_file_of_the_first_format_opens_alone_and_beside_a_new_one(run):
    alone, beside = run(FIRST_FORMAT), run(FIRST_FORMAT, new=document())

    speed = json.loads(FIRST_FORMAT.read_text())["targets"][0]["summary"]["output_tokens_per_second"]
    for text in (alone.output, alone.page, beside.output, beside.page):
        assert f"{speed:,.0f}" in text
    assert "recipe." not in beside.output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read bad.json: No such file"),
        (b"prompt_tokens,output_tokens\n\xff", "bad.json is not a run saved with --json"),
        (b"[" * 100_000, "bad.json is not a run saved with --json"),
        (b'{"format": "ropeway.selftest", "format_version": 1}', "bad.json is not a run saved with --json"),
        (b'{"format": "ropeway.loadtest", "format_version": 2}', "format_version 2, but this ropeway reads 1"),
        (to_json(document()).replace('"ended": 1.0', '"ended": "late"').encode(), "rounds[0].requests[0].ended"),
    ],
    ids=["missing", "csv", "nested", "selftest", "newer", "damaged"],
)
def test_a_file_that_is_not_a_run_gets_one_line(run, content, message):
    if content:
        Path("bad.json").write_bytes(content)

    result = run("bad.json", good=document())

    assert result.exit_code == 1
    [line] = result.output.splitlines()
    assert message in line


def test_the_page_never_overwrites_a_run(run):
    assert "would overwrite" in run("--html=base.json", base=document()).output
    assert json.loads(Path("base.json").read_text())["format"] == "ropeway.loadtest"


def test_names_and_errors_stay_text_and_the_page_needs_nothing_else(run):
    records = [record(0, tenant=MARKUP), record(1, tenant=MARKUP, outcome=MARKUP, detail=MARKUP)]
    tags, attributes, texts = set(), set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.add(tag), attributes.update(dict(pairs)))
    parser.handle_data = texts.append

    result = run(only=document(records, [sample(0), sample(1)], name=MARKUP))
    parser.feed(result.page)

    assert MARKUP in texts
    assert not tags & {"script", "link", "img"}
    assert not attributes & {"src", "href"}
    assert not re.search(r"url\(|@import", result.page)
    assert "[/red]" in result.output
    assert "\x1b" not in result.output


def test_a_simulated_run_is_marked_wherever_it_shows(run):
    assert "simulated" not in run(real=document()).page.replace("<dt>simulated</dt>", "")

    result = run(real=document(), guess=document(simulated=True))

    assert not re.search(r"guess(?! \(simulated\))", result.output + result.page)
    assert "(partly simulated)</title>" in result.page


def test_a_curve_joins_the_loads_of_one_server_in_order(run):
    def at(clients, name="ours"):
        return document([record(row, prefill=clients / 10) for row in range(clients)], name=name, clients=clients)

    run(a=at(4), b=at(1), c=at(2), d=at(3, "theirs"))

    chart = next(curves(read_results([Path(f"{name}.json") for name in "abcd"]).runs))
    [line] = chart.lines
    assert np.allclose(line.points, [(10, 100), (20 / 1.1, 200), (40 / 1.3, 400)])
    assert len(chart.dots) == 4


def test_the_top_of_a_page_names_the_models_the_workload_and_the_loads(run, tmp_path):
    (tmp_path / "chats.csv").write_text("prompt_tokens,output_tokens\n10,1\n30,5\n")
    recipe = Recipe(workload=tmp_path / "chats.csv")

    page = run(a=document(recipe=recipe, clients=1), b=document(recipe=recipe, clients=2, name="theirs")).page

    assert re.findall(r"<b>(\w+)</b> (.*)</p>", page.partition("</header>")[0]) == [
        ("Model", "ours; theirs"),
        ("Workload", "2 requests from chats.csv, averaging 20 prompt and 3 output tokens"),
        ("Load", "1 client; 2 clients"),
    ]
    assert "4 generated requests" in run(a=document()).page.partition("</header>")[0]


def test_a_page_has_no_chart_of_one_dot(run):
    assert "<circle" not in run(a=document()).page
    assert "Throughput against latency" not in run(a=document()).page
    assert run(a=document(), b=document(clients=2)).page.count("<circle") == 8


def test_a_distribution_leaves_out_failures_and_counts_from_the_planned_time():
    records = [replace(record(row, at=1, prefill=row + 1), planned=0) for row in range(4)]

    chart = next(distributions(results_of(document([*records, record(4, prefill=99, outcome="timeout")])).runs))

    by_percentile = {percentile: value for value, percentile in chart.lines[0].points}
    assert (by_percentile[50], by_percentile[100]) == (3000, 5000)


@pytest.mark.parametrize("values", [[0], [5, 5], [0, 1e-9], [0.3, 7], [0, 1e5], [1e-2, 1e15]])
def test_an_axis_holds_its_values_with_a_few_ticks(values):
    axis = Axis.fitting(values)

    assert 2 <= len(axis.ticks) <= 7
    assert axis.high >= max(values)
    assert 0 <= axis.place(min(values)) <= axis.place(max(values)) <= 100


def test_a_restarted_worker_does_not_turn_the_charts_negative():
    timeline = [
        sample(0, iterations=100, sequences=100, preemptions=7),
        sample(1, iterations=110, sequences=130, preemptions=9, kv_usage=0.9),
        sample(2, "b"),
        sample(3, "b", iterations=10, sequences=20, preemptions=1),
    ]

    _, *charts = over_time(results_of(document(timeline=timeline)).runs[0].target.rounds[0], "")

    heights = [[value for _, value in chart.lines[0].points] for chart in charts]
    assert heights == [[50, 90, 50, 50], [3, 1, 2], [0, 2, 2, 3]]


def test_a_waiting_request_takes_the_lane_that_frees_first_even_if_its_end_was_seen_late():
    records = [record(0, decode=4.9), record(1), record(2, queue=0.995), record(3, queue=3)]

    lanes = pack(stays_of(requests_of(records)))

    assert [[stay.admitted for stay in lane] for lane in lanes] == [[0], [0, 1, 3]]
    assert [(band.title, band.lanes) for band in slots_of(requests_of(records)).bands] == [("Slots", 2), ("Waiting", 2)]


def test_the_page_stays_small_for_twenty_thousand_requests():
    big = document()
    [model] = big["targets"][0]["rounds"][0]["requests"][:1]
    requests = [
        model | {"row": row, "planned": at, "started": at, "first_token": at + 0.1, "ended": at + 1 + row % 7}
        for row, at in enumerate(np.arange(0, 200, 0.01).tolist())
    ]
    big["targets"][0]["rounds"][0]["requests"] = requests

    [band] = (slots := slots_of(msgspec.convert(requests, list[Request]))).bands

    assert (band.lanes, slots.whole) == (MAX_LANES, False)
    assert band.lanes_in_all == pytest.approx(400, abs=10)
    assert len(to_html(results_of(big))) < 100_000


def test_a_load_test_writes_its_own_page(tmp_path):
    with scripted_servers() as servers:
        arguments = [f"--target=ours={servers.ropeway}", f"--target=theirs={servers.openai}", "--rows=4", "--repeats=1"]
        result = CliRunner().invoke(loadtest, [*arguments, f"--html={tmp_path / 'page.html'}"], catch_exceptions=False)

    assert result.exit_code == 0
    assert re.findall(r"<summary>.*</i>(\w+)", (tmp_path / "page.html").read_text()) == ["ours", "theirs"]
