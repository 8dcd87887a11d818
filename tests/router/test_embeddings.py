"""A tiny real encoder behind a real router. One worker is a process, and one a thread whose pace the test controls."""

import random
import threading
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import torch
from checkpoints import BOS, EOS
from pooling_checkpoints import save_encoder
from servers import eventually, launched, running

from ropeway.protos import inference_pb2 as api
from ropeway.protos.link import config_digest
from ropeway.worker.execution.pooling.packed_runner import PackedRunner
from ropeway.worker.health import Health
from ropeway.worker.link.transport import Transport
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.start import start

_dice = random.Random(0)
TEXTS = ["".join(_dice.choices("abcdefg ", k=_dice.randrange(60))) for _ in range(2048)]


class PacedWorker:
    """Each iteration takes a permit before it runs, unless the worker is `free`."""

    def __init__(self):
        self.permits = threading.Semaphore(0)
        self.free = True
        self.is_waiting = False

    @contextmanager
    def serving(self, folder, address):
        settings = WorkerSettings(device="cpu", threads=1, kernel_check=False, max_num_seqs=8)
        health = Health(time.monotonic, stall_timeout=60, drain_timeout=1)
        thread = threading.Thread(
            target=Transport(address, start(folder, settings), config_digest(folder), health).serve
        )
        launch = PackedRunner.launch

        def paced(runner, plan):
            self.is_waiting = True
            while not self.free and not self.permits.acquire(timeout=0.01):
                pass
            self.is_waiting = False
            return launch(runner, plan)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(PackedRunner, "launch", paced)
            thread.start()
            try:
                yield
            finally:
                self.free = True
                health.drain()
                thread.join()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("e")
    oracle = save_encoder(folder)
    worker = PacedWorker()
    addresses = [f"--worker-address=ipc://{folder}/{name}" for name in ("paced", "doomed")]
    with worker.serving(folder, f"ipc://{folder}/paced"), running("router", folder, *addresses) as server:
        yield server, worker, folder, oracle


def begin(server, texts, tenant="indexer"):
    return server.stub.Embed.future(api.EmbedRequest(texts=texts), timeout=200, metadata=[("x-tenant", tenant)])


def bits(call):
    return [each.SerializeToString() for each in call.result().embeddings]


def status(server):
    return server.stub.GetStatus(api.GetStatusRequest())


def test_a_query_waits_for_no_more_than_two_iterations_of_a_saturating_indexing_job(fleet):
    server, worker, _, _ = fleet
    worker.free = False
    with ExitStack() as stack:
        stack.callback(setattr, worker, "free", True)
        for _ in range(8):
            stack.callback(begin(server, TEXTS).cancel)
        eventually(lambda: server.metrics()["ropeway_requests_live"][()] == 8 and status(server).waiting >= 6)

        for _ in range(5):
            eventually(lambda: worker.is_waiting and server.metrics()["ropeway_requests_live"][()] == 8)
            query = begin(server, ["One short sentence."], tenant="searcher")
            eventually(lambda: server.metrics()["ropeway_requests_live"][()] == 9)

            worker.permits.release(2)  # The iteration that was planned before the query came, and the query's own.

            assert len(query.result(timeout=20).embeddings) == 1
            assert status(server).waiting


def test_a_vector_has_the_same_bits_alone_in_a_crowd_and_after_its_worker_is_killed(fleet):
    server, worker, folder, oracle = fleet
    alone = [begin(server, [text]).result().embeddings[0] for text in TEXTS[:20]]
    for text, vector in zip(TEXTS, alone, strict=False):
        states = oracle(torch.tensor([[BOS, *text.encode(), EOS]])).last_hidden_state
        assert list(vector.values) == pytest.approx(states[0].mean(0).tolist(), abs=1e-4)
    crowd = bits(begin(server, TEXTS))
    assert crowd[:20] == [each.SerializeToString() for each in alone]

    flags = "--device=cpu", "--threads=1", "--no-kernel-check", "--max-num-seqs=2", f"--listen=ipc://{folder}/doomed"
    with launched("worker", folder, *flags, "--port=0", "--http-port=0") as doomed:
        eventually(lambda: server.info().ready_workers == 2, seconds=200)
        process = psutil.Process(doomed.process.pid)
        process.suspend()
        worker.free = False
        call = begin(server, TEXTS)

        def has_answered_some():
            process.resume()
            time.sleep(0.005)
            process.suspend()
            return any(each.totals.iterations for each in status(server).workers if each.address.endswith("doomed"))

        eventually(has_answered_some)
        process.kill()
    worker.free = True

    assert bits(call) == crowd
    server.logged(r"Disconnected from \S+doomed, which had [1-9]")
