"""Runs the guide to retrieval as it is written, but for the addresses, on the server that it starts."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from servers import eventually, running

from ropeway.client import Client

GUIDE = (Path(__file__).parents[2] / "docs/retrieval.md").read_text()
SERVE, OWN_CLIENT, LANGCHAIN, BATCH = re.findall(r"^```\w+\n(.*?)^```", GUIDE, re.M | re.S)


@pytest.fixture(scope="module")
def server():
    with running(*shlex.split(SERVE.replace("\\\n", ""))[1:]) as server, Client(server.address) as client:
        eventually(lambda: all(info.ready_workers for info in client.list_models()), 200)
        yield server


@pytest.fixture
def run(server, tmp_path):
    def run(program, code):
        code = code.replace("127.0.0.1:50051", server.address).replace("127.0.0.1:8000", server.http_address)
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        variables = {"PATH": path, "ROPEWAY_TARGET": server.address, "no_proxy": "127.0.0.1"}
        # Without the rest of the environment, no setting of LangChain's can send traces anywhere.
        done = subprocess.run([*program, "-c", code], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_client_embeds_and_reranks(run):
    assert run([sys.executable], OWN_CLIENT) == "2 vectors of 384\nThe cable car to the summit leaves at nine.\n"


def test_a_langchain_chain_retrieves_reranks_and_answers(run):
    assert re.search(r"\b(nine|9)\b", run([sys.executable], LANGCHAIN))


def test_a_file_is_indexed(run):
    assert run(["bash", "-e"], BATCH).count('"embedding": [') == 2
