"""A proxy that the environment names gets the calls for other machines, and none for this one."""

import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest
from otlp import Receiver
from servers import eventually, running

PROGRAM = """
import sys
from ropeway.client import Client
with Client(sys.argv[1], timeout=5) as client:
    print(client.generate("ab", max_tokens=3).text)
"""


@pytest.fixture
def proxy(monkeypatch):
    """It listens and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name in "http_proxy", "https_proxy":
            monkeypatch.setenv(name, f"http://127.0.0.1:{listener.getsockname()[1]}")
        listener.settimeout(30)
        yield listener


@pytest.fixture(scope="module")
def server(fleet):
    return fleet.router()


@pytest.mark.parametrize("host", ["127.0.0.1", "LocalHost"])
def test_the_client_reaches_loopback_directly(server, proxy, host):
    target = server.address.replace("127.0.0.1", host)

    assert subprocess.check_output([sys.executable, "-c", PROGRAM, target], text=True) == "aba\n"


def test_status_reaches_loopback_directly(server, proxy):
    subprocess.run([sys.executable, "-m", "ropeway.cli", "status", f"--target={server.address}"], check=True)


def test_the_client_asks_the_proxy_for_another_machine(proxy):
    with subprocess.Popen([sys.executable, "-c", PROGRAM, "router.invalid:50051"]) as caller:
        with proxy.accept()[0] as connection:
            assert connection.recv(100).startswith(b"CONNECT router.invalid:50051")
        caller.kill()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_traces_reach_a_collector_on_loopback_directly(text_only, fake_worker, proxy, protocol, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")  # Spans would otherwise wait 5 s for their batch.
    with closing(Receiver()) as receiver:
        flags = f"--otlp-endpoint={receiver.endpoints[protocol]}", f"--otlp-protocol={protocol}"
        with running("router", text_only, f"--worker-address={fake_worker().address}", *flags) as router:
            router.generate("ab", max_tokens=3)
            eventually(lambda: receiver.spans)
