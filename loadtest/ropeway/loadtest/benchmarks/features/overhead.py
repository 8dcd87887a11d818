"""What the prefix cache costs when nothing is shared. That is far less than a machine drifts between two runs."""

import random
import time
from collections.abc import Sequence
from pathlib import Path

from ropeway.worker.scheduling.sequence import Key, Request, Sampling
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.start import start


def overhead(folder: Path, lengths: Sequence[tuple[int, int]]) -> dict[str, float]:
    """So two engines run the same requests on 16 slots, and take turns at every iteration."""
    workers = [start(folder, WorkerSettings(max_num_seqs=16, prefix_cache=on)) for on in (True, False)]
    seconds, vocab, chance = [0.0, 0.0], workers[0].vocab_size, random.Random(0)
    for number, (prompt, output) in enumerate(lengths):
        request = Request(Key(b"", number), tuple(chance.choices(range(vocab), k=prompt)), output, Sampling(vocab))
        for side, worker in enumerate(workers):
            began = time.perf_counter()
            worker.engine.scheduler.submit(request)
            seconds[side] += time.perf_counter() - began
    while not all(worker.engine.idle for worker in workers):
        for side in chance.sample(range(2), 2):
            began = time.perf_counter()
            workers[side].engine.step()
            seconds[side] += time.perf_counter() - began
    return {"on, s": seconds[0], "off, s": seconds[1], "cost, %": 100 * (seconds[0] / seconds[1] - 1)}
