import asyncio
import sys

import pytest

from ropeway.loadtest.benchmarks.features import context, floods, scenarios, tiers, upgrade


def test_a_scenario_starts_its_servers_and_reports(tiny):
    """Only that it works: its speeds are for a quiet machine."""
    figures = asyncio.run(scenarios.prefix(scenarios.Bench(str(tiny), ("--device=cpu",), rounds=1, scale=0.1)))

    assert len(figures) == 6
    assert min(figures.values()) > 0


def test_the_gap_between_tokens_is_compared_at_long_and_short_contexts_in_each_round(tiny, capsys):
    figures = asyncio.run(context.context(scenarios.Bench(str(tiny), ("--device=cpu",), rounds=1, scale=0.1)))

    for case in ("1 stream at 7,000 tokens", "16 streams that share 4,000 tokens"):
        ratio = figures[f"{case}, long, ms"] / figures[f"{case}, short, ms"]
        assert figures[f"{case}, long / short"] == pytest.approx(ratio)
        assert ratio > 0
    assert capsys.readouterr().err.count("round 1") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="it drops files from the page cache")
def test_a_prompt_is_timed_from_a_warm_and_a_cold_disk_after_its_server_is_killed(tiny):
    figures = asyncio.run(tiers.from_disk(scenarios.Bench(str(tiny), ("--device=cpu",), rounds=1, scale=0.2)))

    for disk in ("from a warm disk", "from a cold disk"):
        assert figures[f"{disk}, on, cached tokens"] == 288
        assert figures[f"{disk}, off, cached tokens"] == 0
        assert figures[f"{disk}, changed answers"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_quiet_tenant_is_served_beside_a_flood_that_stops_with_its_caller(tiny):
    bench = scenarios.Bench(str(tiny), ("--device=cpu",), rounds=1, scale=0.3)

    figures = asyncio.run(floods.floods(bench, ["abandoned replays"]))

    assert figures["abandoned replays: its calls that ended DEADLINE_EXCEEDED"] > 0
    assert figures["abandoned replays: schema, max ms"] > 0


def test_an_upgrade_is_measured_with_answers_from_both_versions(tiny):
    bench = scenarios.Bench(str(tiny), ("--device=cpu", "--threads=1"), rounds=1, scale=0.1)

    figures = asyncio.run(upgrade.upgrade(bench))

    assert (figures["fingerprints that answered"], figures["failed requests"], figures["changed answers"]) == (2, 0, 0)
