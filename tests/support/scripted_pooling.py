"""A worker on a real socket whose vectors are a hash of their inputs, and whose pace a test controls."""

import random
import secrets
import threading
from array import array
from collections import deque
from itertools import accumulate

import zmq

from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2
from ropeway.protos.link import config_digest

WIDTH = 8


def vector_of(ids, first_segment=None, width=WIDTH, fingerprint="scripted"):
    dice = random.Random(f"{list(ids)} {first_segment} {fingerprint}")
    return array("f", [dice.gauss() for _ in range(width)]).tolist()


class ScriptedPooler:
    """It answers inputs in their order of arrival, five to a frame. One that holds the id `poison` crashes it."""

    def __init__(self, address, folder, task=api.TASK_EMBED, width=WIDTH, fingerprint="scripted", slots=4):
        self.address = address
        self.submits = []
        self.cancels = []
        self.answered = []  # The ids of each input.
        self.allowed = None  # How many more inputs it answers. None is all.
        self.poison = None
        self._welcome = link_pb2.Welcome(
            protocol=link_pb2.PROTOCOL_VERSION,
            fingerprint=fingerprint,
            vocab_size=259,
            max_context_tokens=4096,
            max_num_seqs=slots,
            max_num_batched_tokens=512,
            config_digest=config_digest(folder),
            task=task,
            width=width,
        )
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def _serve(self):
        while not self._stopping.is_set():  # It comes back after a crash.
            self._welcome.instance = secrets.token_hex()
            with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
                socket.linger = 0
                socket.bind(self.address)
                self._run(socket)

    def _run(self, socket):
        waiting = deque()
        received = 0
        while not self._stopping.is_set():
            while socket.poll(0 if waiting and self.allowed != 0 else 5):
                router, data = socket.recv_multipart()
                frame = link_pb2.ToWorker.FromString(data)
                if frame.HasField("hello"):
                    socket.send_multipart([router, link_pb2.ToRouter(welcome=self._welcome).SerializeToString()])
                elif frame.HasField("cancel"):
                    self.cancels.append(frame.cancel)
                    waiting = deque(each for each in waiting if each[0] != frame.cancel)
                else:
                    self.submits.append(frame.submit)
                    received = frame.submit.id
                    waiting += _inputs_of(frame.submit)
            batch = [
                waiting.popleft() for _ in range(min(5, len(waiting), 5 if self.allowed is None else self.allowed))
            ]
            if any(self.poison in ids for _, _, ids, _ in batch):
                return
            if batch:
                iteration = self._iteration(batch)
                iteration.load.received = received
                iteration.load.queued_tokens = sum(len(ids) for _, _, ids, _ in waiting)
                iteration.load.waiting = len({each[0] for each in waiting})
                socket.send_multipart([router, link_pb2.ToRouter(iteration=iteration).SerializeToString()])

    def _iteration(self, batch):
        started = [submit for submit, index, _, _ in batch if index == 0]
        iteration = link_pb2.Iteration(started=started, cached_tokens=[0] * len(started))
        for submit, index, ids, first_segment in reversed(batch):  # Results may come in any order.
            values = vector_of(ids, first_segment, self._welcome.width, self._welcome.fingerprint)
            iteration.vectors.add(id=submit, indexes=[index], values=array("f", values).tobytes())
            self.answered.append(ids)
        if self.allowed is not None:
            self.allowed -= len(batch)
        return iteration


def _inputs_of(submit):
    starts = list(accumulate(submit.pooling.lengths, initial=0))
    segments = submit.pooling.first_segments or [None] * len(submit.pooling.lengths)
    return [(submit.id, i, submit.prompt[starts[i] : starts[i + 1]], first) for i, first in enumerate(segments)]
