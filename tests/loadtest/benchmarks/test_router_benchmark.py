import subprocess
import sys


def test_each_kind_of_scenario_runs_and_reports():
    """Only that it works: its speeds are for a quiet machine."""
    output = subprocess.check_output(
        [
            sys.executable,
            "-P",
            "-m",
            "ropeway.cli",
            "benchmark",
            "router",
            "--seconds=3",
            "--streams=100",
            "--queue=20",
            "streams",
            "first-token",
            "overload",
        ],
        text=True,
    )

    figures = {
        name: float(value.replace(",", ""))
        for name, _, value in (line.rpartition(": ") for line in output.splitlines())
    }
    assert figures["streams: tokens a message"] >= 1
    assert figures["first-token: median through the router, ms"] > 0
    assert figures["overload: refusals"] > 0
