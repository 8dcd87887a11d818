"""Everything public in the release is still there, and today's documents have every key that its documents have."""

import json

import click
import public_surface
import pytest
from chart import CHART
from click.testing import CliRunner
from public_surface import keys_of
from released_commands import EXIT_STATUSES, FILES, RELEASES, WRITERS, arguments_for, lone_worker, recorded, serving

from ropeway.cli.main import main
from ropeway.loadtest.selftest.findings import Check, Figure
from ropeway.loadtest.selftest.report import Report
from ropeway.loadtest.selftest.suite import Ended, Suite

# The changelog tells users of each of these modules to run `ropeway benchmark NAME` in its place.
BENCHMARKS = {
    "ropeway.loadtest.feature_benchmark": "features",
    "ropeway.loadtest.peer_benchmark": "peers",
    "ropeway.loadtest.perplexity": "perplexity",
    "ropeway.loadtest.router_benchmark": "router",
    "ropeway.loadtest.soak": "soak",
    "ropeway.loadtest.speculation_benchmark": "speculation",
}
DROPPED_KEY = "simulation.cost.shape.frees_windows"  # No manual showed it, and it was always false.


def commands():
    """A [[models]] table may give the router its workers, so click no longer requires the flag."""
    found = public_surface.commands()
    assert found["ropeway router"] == ["requires ['model']"]
    return found | {"ropeway router": ["requires ['model', '--worker-address']"]}


def modules():
    found = public_surface.modules(name for name in recorded("modules") if " " not in name and name not in BENCHMARKS)
    benchmark = main.commands["benchmark"]
    for module, name in BENCHMARKS.items():
        found |= public_surface.command_line(module, benchmark.get_command(click.Context(benchmark), name))
    return found


PARTS = {
    "commands": commands,
    "modules": modules,
    "client": public_surface.python_client,
    "grpc": public_surface.grpc_api,
    "helm": lambda: public_surface.helm_values(CHART),
}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with serving(tiny, tmp_path_factory.mktemp("serve")) as server:
        yield server


def missing(part, today):
    lost = {
        name: [fact for fact in facts if fact not in today[name]] if name in today else "all of it"
        for name, facts in recorded(part).items()
    }
    assert lost, f"nothing is recorded of {part}"
    return {name: facts for name, facts in lost.items() if facts}


def read(path):
    text = path.read_text()
    return [json.loads(line) for line in text.splitlines()] if path.suffix == ".jsonl" else json.loads(text)


def write(name, server, files=FILES):
    result = CliRunner().invoke(main, arguments_for(name, server, files))
    assert result.exit_code == EXIT_STATUSES[name], result.output


@pytest.mark.parametrize("part", PARTS)
def test_the_interface_is_a_superset_of_the_releases(part):
    assert missing(part, PARTS[part]()) == {}


def test_the_routes_metrics_and_usage_records_are_a_superset_of_the_releases(server, tiny, tmp_path):
    with lone_worker(tiny, tmp_path) as worker:
        assert missing("servers", public_surface.servers(server, worker)) == {}


@pytest.mark.parametrize("name", WRITERS)
def test_a_document_has_every_key_that_the_release_wrote(server, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)

    write(name, server)

    lost = set(keys_of(read(FILES / name))) - set(keys_of(read(tmp_path / name)))
    assert {key for key in lost if not key.endswith(DROPPED_KEY)} == set()


def test_a_self_test_report_has_every_key_that_the_release_wrote():
    released = read(FILES / "selftest-report.json")
    report = Report(Suite("cpu").environment(), ["step"])
    detail = {key: value for figure in released["figures"] for key, value in figure["detail"].items()}

    for finding in (Check("check", 0), Figure("figure", 1, "unit", detail), Ended(1, None)):
        report.add("step", finding)

    assert set(keys_of(released)) - set(keys_of(json.loads(report.to_json()))) == set()


@pytest.mark.parametrize(
    "released",
    [path for files in RELEASES for path in sorted(files.glob("*batch-results.jsonl"))],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_a_batch_goes_on_from_a_releases_results(server, tmp_path, monkeypatch, released):
    monkeypatch.chdir(tmp_path)
    results = tmp_path / released.name
    lines = released.read_text().splitlines(keepends=True)
    *kept, _ = (line for line in lines if not json.loads(line).get("error"))
    errors = [line for line in lines if json.loads(line).get("error")]
    results.write_text("".join(errors + kept))

    write(results.name, server, released.parent)

    assert results.read_text().startswith("".join(kept))
    assert sorted(row["row_digest"] for row in read(results)) == sorted(row["row_digest"] for row in read(released))
