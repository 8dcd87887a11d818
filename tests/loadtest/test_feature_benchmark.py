import asyncio

from ropeway.loadtest.feature_benchmark import scenarios


def test_a_scenario_starts_its_servers_and_reports(tiny):
    """Only that it works: its speeds are for a quiet machine."""
    figures = asyncio.run(scenarios.prefix(scenarios.Bench(str(tiny), ("--device=cpu",), rounds=1, scale=0.1)))

    assert len(figures) == 6
    assert min(figures.values()) > 0
