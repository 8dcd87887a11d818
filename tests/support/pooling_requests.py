"""Makes requests that embed or score, and collects their vectors from an engine."""

from collections import defaultdict
from itertools import chain

import numpy as np

from ropeway.fairness.queue import SchedulingInfo
from ropeway.worker.scheduling.sequence import Key, Pooling, Request, Sampling


def pooling_request(number, inputs, first_segments=(), unpooled_tokens=0, **scheduling):
    pooling = Pooling(tuple(map(len, inputs)), tuple(first_segments), unpooled_tokens)
    prompt = tuple(chain.from_iterable(inputs))
    return Request(Key(b"", number), prompt, 0, Sampling(1), scheduling=SchedulingInfo(**scheduling), pooling=pooling)


def run_pooling(engine, requests):
    """Run until the engine is idle. Return each request's matrix of results by its key, or None if it failed."""
    for request in requests:
        engine.scheduler.submit(request)
    rows = defaultdict(list)
    failed = []
    while not engine.idle:
        if report := engine.step():
            failed += report.progress.failed
            for vectors in report.progress.vectors:
                values = np.frombuffer(vectors.values, np.float32).reshape(len(vectors.indexes), -1)
                rows[vectors.key] += zip(vectors.indexes, values, strict=True)
    matrices = {key: np.stack([row for _, row in sorted(own)]) for key, own in rows.items()}
    return matrices | dict.fromkeys(failed)
