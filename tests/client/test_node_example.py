"""The example for Node, against real routers."""

import subprocess

import pytest
from programs import node_example
from servers import eventually

from ropeway.client import Client

PROMPT = "é????"  # Each ? is a letter that depends on the seed.


@pytest.fixture(scope="module")
def server(fleet):
    return fleet.router()


@pytest.fixture
def node(fleet, stack):
    fleet.worker.runner.plans.clear()
    stack.callback(fleet.worker.allow, None)

    def start(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen([*node_example(), *arguments, PROMPT], **pipes))
        stack.callback(process.kill)
        return process

    return start


def test_a_stream_goes_on_from_the_same_token_when_its_router_is_killed(fleet, server, node):
    doomed = fleet.router()
    fleet.worker.allow(20)
    process = node(f"--target={doomed.address}", f"--target={server.address}", "--max-tokens=60", "--timeout=200")
    before = process.stdout.read(10)

    doomed.process.kill()
    doomed.process.wait()
    fleet.worker.allow(None)

    text = (before + process.stdout.read()).decode()
    assert process.wait() == 0, process.stderr.read()
    first, resumed = (request for plan in fleet.worker.runner.plans for _, request in plan.admitted)
    assert resumed.sampling.seed == first.sampling.seed
    with Client(server.address) as client:
        whole = client.generate([{"role": "user", "content": PROMPT}], max_tokens=60, seed=first.sampling.seed)
    assert text == whole.text + "\n"


def test_the_deadline_ends_a_stream_and_frees_its_slot(fleet, server, node):
    fleet.worker.delay = 0.05
    process = node(f"--target={server.address}", "--max-tokens=10000", "--timeout=3")

    output, errors = process.communicate(timeout=60)

    fleet.worker.delay = 0
    assert (process.returncode, b"DEADLINE_EXCEEDED" in errors) == (1, True)
    assert len(output) < 100
    eventually(fleet.worker.empty)


def test_a_refusal_is_not_tried_again(server, node):
    process = node(f"--target={server.address}", "--max-tokens=1000000", "--timeout=200")

    assert b"INVALID_ARGUMENT" in process.communicate(timeout=60)[1]
