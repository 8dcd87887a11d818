"""Load tests of the real router and scheduler, around a fake model."""

from dataclasses import replace

import pytest
from fake_model import hashed
from servers import eventually

from ropeway.loadtest.comparison import run_loadtest
from ropeway.loadtest.settings import Settings
from ropeway.loadtest.target import Target
from ropeway.loadtest.workload import Recipe
from ropeway.protos import inference_pb2 as pb


def biased(context, request):
    """A model that heeds logit_bias and min_tokens, as the real sampler does."""
    allowed = len(context) - len(request.prompt) >= request.min_tokens
    return (
        next(iter(request.sampling.logit_bias)) if request.sampling.logit_bias and allowed else hashed(context, request)
    )


@pytest.fixture
def measure(fake_worker, router):
    def start(**limits):
        worker = fake_worker(next_token=biased, **limits)
        server = router(worker)

        def run(seed, clients=4, **flags):
            settings = Settings(replace(Recipe(sigma=0), **flags), clients, seed=seed, token_ids=range(201))
            return run_loadtest([Target.parse(server.address)], settings)["targets"][0]

        return run, worker, server

    return start


def test_stops_turns_prefixes_and_cancels_reach_the_scheduler(measure):
    run, worker, server = measure()

    stops = run(1, rows=8, output_median=20, stop_share=0.5, tenant_mix={"a": 3, "b": 1})
    requests = stops["rounds"][0]["requests"]
    assert [(each["outcome"], each["queue_seconds"] >= 0) for each in requests] == [("completed", True)] * 8
    assert sum(each["output_tokens"] < 20 for each in requests) == 4
    assert [request.max_tokens for plan in worker.runner.plans for _, request in plan.admitted][-8:] == [20] * 8
    assert {name: each["completed_requests"] for name, each in stops["tenants"].items()} == {"a": 6, "b": 2}

    # A later turn finds the answer before it in the cache, which it could not if that had been made up.
    turns = run(2, clients=1, rows=4, prompt_median=8, output_median=21, turns=2, prefix_groups=1, prefix_tokens=16)
    assert [each["cached_tokens"] for each in turns["rounds"][0]["requests"]] == [0, 44, 16, 44]

    worker.delay, before = 0.005, len(worker.runner.plans)
    cancels = run(3, rows=4, prompt_median=4, output_median=100, cancel_share=1)
    assert cancels["summary"]["cancelled_requests"] == 4

    def gauges():
        status = server.stub.GetStatus(pb.GetStatusRequest())
        return status.waiting, status.workers[0].running, status.workers[0].waiting, status.workers[0].kv_usage

    eventually(lambda: gauges() == (0, 0, 0, 0))
    decodes = sum(plan.decodes for plan in worker.runner.plans[before:])
    assert decodes < 4 * 99  # Fewer than the answers alone would have taken in full.


def test_random_prompts_hit_no_cache_under_preemption_and_give_the_same_tokens_at_any_load(measure):
    run, _, _ = measure(blocks=50, headroom=0)
    lengths = {"rows": 12, "prompt_median": 20, "output_median": 60}

    crowded = run(1, clients=8, **lengths)
    other = run(2, **lengths)  # It also clears the cache of the first run's prompts.
    alone = run(1, clients=1, **lengths)

    summary = crowded["summary"]
    assert (summary["completed_requests"], summary["cached_tokens"]) == (12, 0)
    assert summary["server"]["preemptions"] == sum(each["preemptions"] for each in crowded["rounds"][0]["requests"]) > 0
    assert summary["server"]["mean_batch_size"] > alone["summary"]["server"]["mean_batch_size"] == 1
    digests = [[each["digest"] for each in result["rounds"][0]["requests"]] for result in (crowded, alone, other)]
    assert digests[0] == digests[1] != digests[2]
