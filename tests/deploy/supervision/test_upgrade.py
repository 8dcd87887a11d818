"""Workers are replaced by others with other weights, behind a real router."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from adapters import save_adapter
from checkpoints import save_llama
from grpc import StatusCode
from openai_calls import CHAT, call, events, said
from servers import ROPEWAY, FakeWorker, eventually, failure_of, free_port, launched, running

from ropeway.protos import inference_pb2 as api


def ask(server, number):
    """Half are sampled, and half have the adapter. The lengths differ, so that some are always under way."""
    sampling = {"temperature": number % 2, "seed": number, "top_logprobs": 0, "ignore_eos": True}
    answer = server.generate(
        f"stream {number}", max_tokens=20 + 50 * number, adapter="sql" * (number % 4 > 1), **sampling
    )
    return answer.responses[0].fingerprint, answer.tokens, [each.logprob for each in answer.logprobs]


def test_under_load_every_worker_is_replaced_and_each_answer_is_that_of_the_fingerprint_that_it_names(tmp_path, stack):
    save_adapter(tmp_path / "sql", save_llama(tmp_path / "old"))
    save_llama(tmp_path / "new", dtype=torch.float16, max_position_embeddings=2048)
    links = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    flags = "--device=cpu", "--threads=1", "--drain-timeout=0", f"--lora=sql={tmp_path / 'sql'}"

    def worker(folder, link, *more):
        return stack.enter_context(launched("worker", tmp_path / folder, "--listen", link, *flags, *more))

    old = [worker("old", link) for link in links[:2]]
    addresses = [f"--worker-address={link}" for link in links]
    server = stack.enter_context(running("router", tmp_path / "old", *addresses, "--failover-timeout=1"))
    eventually(lambda: server.info().ready_workers == 2, seconds=200)
    numbers, over = range(6), threading.Event()

    def keep_asking(number):
        answers = []
        while not over.is_set():
            answers.append(ask(server, number))
        return answers

    with ThreadPoolExecutor(len(numbers)) as pool:
        before = list(pool.map(ask, [server] * len(numbers), numbers))
        pinned = {"fingerprint": server.info().fingerprint, "ignore_eos": True}
        new = worker("new", links[2], "--quantize=int8")
        eventually(lambda: server.info().ready_workers == 3, seconds=200)
        clients = [pool.submit(keep_asking, number) for number in numbers]
        try:
            long = [server.start(max_tokens=1500, timeout=600, **pinned) for _ in range(4)]
            for each in long:
                next(each)
            for each in old:
                each.process.terminate()
                assert each.process.wait(200) == 0
        finally:
            over.set()
        during = [client.result() for client in clients]
        after = list(pool.map(ask, [server] * len(numbers), numbers))

    finishes = [list(each)[-1].finish for each in long]
    assert [finish.usage.output_tokens for finish in finishes] == [1500] * 4
    assert any(finish.timings.migrations for finish in finishes), "the first to go handed its streams over"
    for answers, as_old, as_new in zip(during, before, after, strict=True):
        assert all(first != second for first, second in zip(as_old[::2], as_new[::2], strict=True))
        assert all(answer in (as_old, as_new) for answer in answers)
    assert during[0][-1] == after[0]

    # The last worker of all finishes its stream too.
    last = server.start(max_tokens=500, ignore_eos=True)
    next(last)
    new.process.terminate()
    assert (list(last)[-1].finish.usage.output_tokens, new.process.wait(60)) == (500, 0)


BUSY = """
import time
from ropeway.supervision.worker_exit import drain_on_signal
from ropeway.worker.health import Health
drain_on_signal(health := Health(time.monotonic, stall_timeout=60, drain_timeout=0), supervised=False)
health.tick()
print(flush=True)
while not health.out_of_time:
    health.tick()
    time.sleep(0.01)
"""


def test_a_second_signal_ends_a_worker_that_is_past_its_timeout():
    with launched("-c", BUSY, command=[sys.executable], stdout=subprocess.PIPE) as worker, worker.process.stdout as out:
        out.readline()
        worker.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            worker.process.wait(2.5)

        worker.process.terminate()

        assert worker.process.wait(20) == 0


@pytest.fixture(scope="module")
def versions(fleet):
    """A router, and the fingerprint of each letter. One version says only "a", and a smaller one only "b"."""
    address = fleet.worker.address
    fleet.worker.stop()
    workers = [
        FakeWorker(address, fleet.folder, lambda *_: ord("a"), fingerprint="a"),
        FakeWorker(address + "b", fleet.folder, lambda *_: ord("b"), fingerprint="b", blocks=10),
    ]
    try:
        server = fleet.router(f"--worker-address={address}b", "--placement=round-robin")
        eventually(lambda: server.info().ready_workers == 2)
        statuses = server.stub.GetStatus(api.GetStatusRequest()).workers
        yield server, {"b" if each.address == address + "b" else "a": each.fingerprint for each in statuses}
    finally:
        for worker in workers:
            worker.stop()


@pytest.mark.parametrize("stream", [False, True])
def test_all_the_choices_of_an_answer_come_from_the_version_that_it_names(versions, stream):
    server, fingerprints = versions
    letters = set()
    for _ in range(4):
        text = call(server.http_address, {"messages": said("hi"), "n": 3, "max_tokens": 1, "stream": stream}, CHAT).text
        objects = events(text)[:-1] if stream else [json.loads(text)]
        choices = [choice for each in objects for choice in each["choices"]]
        said_by_all = "".join(choice["delta" if stream else "message"].get("content", "") for choice in choices)

        assert said_by_all in ("aaa", "bbb")
        assert {each["system_fingerprint"] for each in objects} == {fingerprints[said_by_all[0]]}
        letters.add(said_by_all[0])
    assert letters == {"a", "b"}


def test_a_resumed_answer_goes_to_its_own_version_under_that_versions_limits(versions):
    server, fingerprints = versions
    smallest = server.info().max_context_tokens

    for letter in "aabb":
        answer = server.generate(max_tokens=3, resume_token_ids=[33], fingerprint=fingerprints[letter])
        assert (answer.text, answer.responses[0].fingerprint) == (2 * letter, fingerprints[letter])

    assert server.generate(max_tokens=smallest, fingerprint=fingerprints["a"]).text == "a" * smallest
    assert failure_of(server.start(max_tokens=smallest)).code() == StatusCode.INVALID_ARGUMENT
    assert failure_of(server.start(fingerprint="0" * 32)).code() == StatusCode.UNAVAILABLE


def test_status_shows_each_version(versions):
    server, fingerprints = versions

    shown = subprocess.check_output([*ROPEWAY, "status", "--target", server.address], text=True)

    assert f"Version {fingerprints['a']}: 1 serving, 0 draining, exact" in shown
    assert f"Version {fingerprints['b']}: 1 serving, 0 draining, exact" in shown
    assert sorted(line.split()[-1] for line in shown.splitlines()[-2:]) == sorted(f[:8] for f in fingerprints.values())
