"""What a router tells those who have no key: a web page that rebinds its name to loopback, or anyone at /metrics."""

import asyncio
import json
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from aiohttp.test_utils import TestClient, TestServer
from openai_calls import COMPLETIONS, send
from servers import eventually, free_port

from ropeway.cli.commands.servers import serve
from ropeway.health.checks import operations_app
from ropeway.router.api.http.hosts import host_check
from ropeway.router.auth.api_keys import add_api_key

ROUTES = [("POST", COMPLETIONS), ("GET", "/v1/models"), ("GET", "/metrics"), ("GET", "/version"), ("GET", "/readyz")]


def fetch(address, method, path, **headers):
    body = {"prompt": "hi", "max_tokens": 1} if method == "POST" else None
    with closing(send(address, body, path, method, headers)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.fixture(scope="module")
def open_server(fleet):
    return fleet.router("--allow-host=Models.Example", "--allow-host=10.0.0.9")


@pytest.fixture(scope="module", params=[1, 2], ids=["one process", "two processes"])
def keyed(fleet, request):
    path = fleet.folder / f"keys-{request.param}.toml"
    key, port = add_api_key(path, "acme"), free_port()
    server = fleet.router(f"--api-keys={path}", f"--metrics-port={port}", f"--router-processes={request.param}")
    server.generate(max_tokens=2, headers={"x-api-key": key})
    server.key, server.metrics_address = key, f"127.0.0.1:{port}"
    return server


@pytest.mark.parametrize(
    "host",
    [
        "site.example:8000",
        "localhost.site.example",
        "127.0.0.1.site.example",
        "a.models.example",
        "localhost@a",
        "0.0.0.0:8000",
        "[",
        "",
    ],
)
def test_with_no_keys_on_loopback_another_sites_name_is_refused_on_every_route(open_server, host):
    answers = [fetch(open_server.http_address, method, path, Host=host) for method, path in ROUTES]

    assert [status for status, _ in answers] == [403] * len(ROUTES)
    assert "--allow-host" in json.loads(answers[0][1])["error"]["message"]


@pytest.mark.parametrize(
    "host",
    ["localhost", "LOCALHOST.:1", "a.localhost", "127.8.0.1:8000", "[::1]:8000", "models.example:443", "10.0.0.9"],
)
def test_loopbacks_names_and_those_of_the_flag_are_answered(open_server, host):
    statuses = [fetch(open_server.http_address, method, path, Host=host)[0] for method, path in ROUTES]

    assert statuses == [200] * len(ROUTES)


def test_with_keys_any_name_is_answered_except_where_no_key_is_needed_to_see_tenants(keyed):
    headers = {"Host": "site.example", "x-api-key": keyed.key}

    assert fetch(keyed.http_address, "GET", "/v1/models", **headers)[0] == 200
    assert fetch(keyed.metrics_address, "GET", "/metrics", **headers)[0] == 403


def test_with_keys_only_the_metrics_port_names_tenants(keyed):
    def names(address):
        return {line.split()[2] for line in fetch(address, "GET", "/metrics")[1].splitlines() if line[:6] == "# TYPE"}

    wanted = 'ropeway_tenant_requests_total{tenant="acme"} 1.0'
    eventually(lambda: wanted in fetch(keyed.metrics_address, "GET", "/metrics")[1])

    assert not any("acme" in fetch(keyed.http_address, "GET", "/metrics")[1] for _ in range(6))
    left_out = names(keyed.metrics_address) - names(keyed.http_address)
    by_tenant = {f"ropeway_tenant_{name}_total" for name in ("requests", "refusals", "tokens")}
    assert left_out == {*by_tenant, "vllm:lora_requests_info"}  # An adapter may belong to one tenant.
    assert fetch(keyed.metrics_address, "POST", COMPLETIONS)[0] == 404


def test_composes_server_refuses_another_sites_name_though_it_listens_beyond_loopback():
    compose = yaml.safe_load((Path(__file__).parents[3] / "deploy/compose.yaml").read_text())
    flags = serve.make_context("serve", compose["services"]["ropeway"]["command"][1:]).params
    [job] = yaml.safe_load(compose["configs"]["prometheus"]["content"])["scrape_configs"]
    [scraped] = job["static_configs"][0]["targets"]

    async def statuses(*hosts):
        app = operations_app(lambda: True, lambda: True, bytes)
        app.middlewares.extend(host_check(flags["host"], flags["allow_host"]))
        async with TestClient(TestServer(app)) as client:
            return [(await client.get("/metrics", headers={"Host": host})).status for host in hosts]

    assert asyncio.run(statuses("site.example:8000", "localhost:8000", scraped, "10.0.0.9")) == [403, 200, 200, 200]
    assert not host_check(flags["host"], ())
