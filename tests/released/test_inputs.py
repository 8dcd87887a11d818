"""Today's code reads every value in the files that each release wrote or read."""

import json
import tomllib

import msgspec
import pytest
import zmq
from click.testing import CliRunner
from public_surface import leaves
from released_commands import FILES, RELEASES, recorded

from ropeway.cli.flags.settings import settings_from
from ropeway.cli.main import main
from ropeway.fairness.queue import HIGH, LOW, NORMAL
from ropeway.loadtest.saved.runs import read_results
from ropeway.router.auth.api_keys import digest, read_api_keys
from ropeway.router.auth.tenants_file import read_tenants
from ropeway.router.settings import RouterSettings, SecuritySettings
from ropeway.security.curve import watch_curve_keys
from ropeway.telemetry.settings import TelemetrySettings
from ropeway.worker.adapters.sources import from_file
from ropeway.worker.settings import WorkerSettings

SAVED_RUNS = ["loadtest.json", "simulation.json", "sweep.json", "capacity.json"]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def files(request):
    return request.param


def configured(command):
    return main.commands[command].make_context(command, [f"--config={command}.toml"]).params


def test_every_key_of_a_config_file_reaches_its_setting(files, monkeypatch):
    monkeypatch.chdir(files)
    written = tomllib.loads((files / "serve.toml").read_text())
    flags = {name.split()[2].lstrip("-") for name in recorded("commands", files) if name.startswith("ropeway serve ")}
    assert written.keys() == flags - {"config"}

    values = configured("serve")

    read = {name.replace("_", "-"): values[name] for name in ("workers", "revision", "router_processes")}
    (read["model"],) = values["model"]
    for settings in (RouterSettings, WorkerSettings, SecuritySettings, TelemetrySettings):
        for name, value in vars(settings_from(settings, values)).items():
            key = name.replace("_", "-")
            if f"no-{key}" in written:
                read[f"no-{key}"] = not value
            elif isinstance(value, tuple):
                read[key] = list(value)
            else:
                read[key] = str(value) if isinstance(written.get(key), str) else value
    assert {key: read.get(key) for key in written} == written
    router = configured("router")
    assert router["worker_address"] == ("127.0.0.1:50061", "127.0.0.1:50062")
    assert str(settings_from(SecuritySettings, router).curve_keys) == "curve/router.toml"


def test_every_key_of_a_tenants_file_reaches_its_tenant(files):
    written = tomllib.loads((files / "tenants.toml").read_text())

    def limits(table, priority):
        read = {key: frozenset(value) if isinstance(value, list) else value for key, value in table.items()}
        return {key.replace("-", "_"): value for key, value in read.items()} | {"max_priority": priority}

    tenants = read_tenants(files / "tenants.toml")

    assert vars(tenants.others).items() >= limits(written["defaults"], NORMAL).items()
    assert vars(tenants.named["chat"]).items() >= limits(written["tenants"]["chat"], HIGH).items()
    assert vars(tenants.named["bulk"]).items() >= limits(written["defaults"], LOW).items()


def test_an_adapters_file_gives_every_adapter():
    assert from_file(FILES / "adapters.toml") == {"sql": "./sql-adapter", "support-1.5": "example/support-lora"}


def test_api_keys_still_name_their_tenants(files):
    printed = json.loads((files / "api-keys-printed.json").read_text())

    assert read_api_keys(files / "api-keys.toml") == {digest(key): tenant for tenant, key in printed.items()}


def test_each_side_still_trusts_the_others_curve_key(files):
    router = watch_curve_keys(files / "curve/router.toml", "router").value
    worker = watch_curve_keys(files / "curve/worker.toml", "worker").value

    assert router.peers == (zmq.curve_public(worker.secret),)
    assert worker.peers == (zmq.curve_public(router.secret),)


@pytest.mark.parametrize("name", SAVED_RUNS)
def test_a_saved_run_gives_every_value_that_the_release_read_from_it(files, name):
    document = json.loads((files / name).read_text())
    runs = [step["run"] for step in document["steps"]] if "steps" in document else [document]
    keys = set(recorded("keys read", files)["run"])

    def values(runs):
        return {
            path: value
            for path, value in leaves(runs)
            if ".".join(key for key in path if isinstance(key, str)) in keys and value not in (None, {}, [], ())
        }

    results = read_results([files / name])

    assert values([msgspec.to_builtins(run.test) for run in results.runs]) == values(runs) != {}
    assert results.conclusions == document.get("conclusions", [])


def test_compare_reports_on_all_the_saved_runs(files, tmp_path):
    page = tmp_path / "report.html"

    result = CliRunner().invoke(main, ["compare", *(str(files / name) for name in SAVED_RUNS), f"--html={page}"])

    assert result.exit_code == 0, result.output
    assert all(name.removesuffix(".json") in page.read_text() for name in SAVED_RUNS)
