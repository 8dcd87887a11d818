"""Tests the worker's loop through its socket, as a router would use it."""

import pytest
from peers import Peer
from servers import eventually

GOOD = {"prompt": [1, 2], "max_tokens": 3, "vocab_size": 258, "top_p": 1, "repetition_penalty": 1, "weight": 1}


@pytest.fixture
def connect(stack):
    def connect(worker):
        peer = Peer(worker.address)
        stack.enter_context(peer.socket)
        return peer

    return connect


def test_each_iteration_is_one_frame_with_the_load(fake_worker, connect):
    peer = connect(fake_worker(blocks=10))

    peer.send(submit={"id": 7, **GOOD})
    frames = [peer.receive().iteration for _ in range(3)]

    assert [(list(f.ids), list(f.indexes), list(f.tokens)) for f in frames] == [
        ([7], [i], [1 + i % 2]) for i in range(3)
    ]
    assert [(f.load.running, f.load.received) for f in frames] == [(1, 7), (1, 7), (0, 7)]
    assert frames[0].load.kv_usage == pytest.approx(0.1)
    assert [list(f.started) for f in frames] == [[7], [], []]


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": []},
        {"prompt": [258], "vocab_size": 1000},
        {"stop_token_ids": [258]},
        {"logit_bias": {258: 1}},
        {"logit_bias": {1: float("inf")}},
        {"max_tokens": 39},
        {"output": [1, 2, 3]},
        {"temperature": float("nan")},
        {"temperature": -1},
        {"top_logprobs": 21},
        {"weight": 0},
        {"priority": 3},
        {"pooling": {"lengths": [2]}},
    ],
    ids=str,
)
def test_a_request_that_can_never_run_is_refused_and_the_next_one_runs(fake_worker, connect, change):
    peer = connect(fake_worker(blocks=10))

    peer.send(submit={"id": 1, **GOOD, **change})
    [failure] = peer.receive().iteration.failures
    peer.socket.send(b"\xff not a frame")
    peer.send(submit={"id": 2, **GOOD})

    assert (failure.id, failure.kind) == (1, failure.INVALID)
    assert peer.tokens(3) == [1, 2, 1]


def test_routers_do_not_share_ids_and_a_late_cancel_does_nothing(fake_worker, connect):
    worker = fake_worker()
    one, other = connect(worker), connect(worker)
    worker.delay = 0.001

    one.send(submit={"id": 2, **GOOD, "max_tokens": 100})
    one.send(cancel=1)
    other.send(submit={"id": 2, **GOOD, "prompt": [9], "max_tokens": 30_000})
    assert other.tokens(1) == [9]
    other.send(cancel=2)
    other.send(cancel=2)

    assert one.tokens(100) == [1, 2] * 50
    eventually(worker.empty)


def test_the_work_of_a_router_that_is_gone_is_freed(fake_worker, connect):
    worker = fake_worker()
    other = connect(worker)
    peer = connect(worker)
    worker.delay = 0.01
    peer.send(submit={"id": 1, **GOOD, "max_tokens": 30_000})
    peer.tokens(1)

    peer.socket.close()

    eventually(worker.empty)
    loads = [other.receive().iteration.load.running]
    while loads[-2:] != [1, 0]:
        loads.append(other.receive().iteration.load.running)
