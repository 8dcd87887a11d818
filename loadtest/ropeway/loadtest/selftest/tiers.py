"""Checks that blocks come back from the host and from a folder with their bits, while other iterations run."""

import time
from collections.abc import Iterator
from functools import partial

from ropeway.loadtest.selftest import rig
from ropeway.loadtest.selftest.findings import Bench, Check
from ropeway.worker.engine import Engine
from ropeway.worker.scheduling.cache.holdings import Tier
from ropeway.worker.scheduling.sequence import Key, Request

_LENGTHS = [(150 + 7 * number, 4 + number) for number in range(6)]  # Together they are twice the pool.
_SETTINGS = {"exact": True, "max_num_seqs": 2, "max_num_batched_tokens": 64, "kv_cache_tokens": 512}
_Answers = dict[tuple[Key, int], object]  # Each token with its log-probability, by request and index.


def check_tiers(bench: Bench) -> Iterator[Check]:
    config = bench.scale.small_model | {"num_hidden_layers": 2}
    requests = rig.requests_of(config, _LENGTHS, {"top_logprobs": 0})
    start = partial(rig.engine_of, bench, config, **_SETTINGS)
    folder = bench.scratch / "blocks"

    engine = start(kv_host_gib=0.5, kv_disk=folder)
    computed = _answers(engine, requests)
    yield from _compare(engine, requests, computed, Tier.HOST)
    yield from _compare(start(kv_disk=folder), requests, computed, Tier.DISK)


def _compare(engine: Engine, requests: list[Request], computed: _Answers, tier: Tier) -> Iterator[Check]:
    loaded = _answers(engine, requests)
    name = tier.name.lower()
    assert engine.scheduler.tiers is not None
    yield Check(f"prompts are loaded from the {name}", not engine.scheduler.tiers.loader.loaded_tokens[tier])
    yield Check(
        f"tokens that differ after a load from the {name}", sum(loaded.get(at) != computed[at] for at in computed)
    )


def _answers(engine: Engine, requests: list[Request]) -> _Answers:
    answers: _Answers = {}
    for request in requests:
        engine.scheduler.submit(request)
    while not engine.idle:
        time.sleep(engine.seconds_until_ready())
        if report := engine.step():
            new = report.progress.outputs
            places = zip(new.keys, new.indexes, strict=True)
            answers.update(zip(places, zip(new.token_ids, new.logprobs, strict=True), strict=True))
    return answers
