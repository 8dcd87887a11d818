"""Where a request with an adapter may go, as workers and their adapters come and go."""

import pytest
from fake_dispatch import Rig

from ropeway.protos import link_pb2
from ropeway.router.auth.tenants_file import parse_tenants
from ropeway.router.errors import Unavailable

V1, V2 = {"digests": {"sql": "v1"}}, {"digests": {"sql": "v2"}}
SQL = "sql", "v1"


def test_a_stream_moves_only_to_a_worker_whose_adapter_of_that_name_is_the_same():
    rig = Rig(failover_timeout=30)
    first = rig.worker(adapters=V1)
    caller = rig.call(adapter=SQL)
    first.step(2)
    differing, lacking = rig.worker(adapters=V2), rig.worker()

    first.drop()
    other = rig.call()
    for _ in range(4):
        differing.step()
        lacking.step()
    assert other.completed, "it does not hold up the queue"
    assert not any(submit.adapter for submit in differing.submits + lacking.submits)

    rig.clock.advance(29)
    restarted = rig.worker(adapters=V1)
    rig.clock.advance(9)
    restarted.step(2)
    assert caller.completed


def test_a_stream_whose_adapter_does_not_come_back_fails_and_says_why():
    rig = Rig(failover_timeout=30)
    first = rig.worker(adapters=V1)
    caller, leaver = rig.call(adapter=SQL), rig.call(adapter=SQL)
    first.step()
    rig.worker(adapters={})

    first.drop()
    leaver.leave()
    rig.clock.advance(30)

    assert isinstance(caller.error, Unavailable)
    assert "the same adapter sql" in str(caller.error)
    assert (rig.clock.timers, rig.dispatcher.unplaced()) == ([], 0)


def test_a_request_that_waited_for_a_full_worker_gets_the_whole_failover_timeout():
    rig = Rig(failover_timeout=5)
    only, _ = rig.worker(adapters=V1), rig.worker(adapters={})
    last = [rig.call(str(number), adapter=SQL) for number in range(5)][-1]

    rig.clock.advance(4)
    only.drop()
    rig.clock.advance(4)
    rig.worker(adapters=V1).step(20)

    assert last.completed


def test_an_adapter_that_has_the_models_name_is_reported(caplog):
    rig = Rig()
    rig.dispatcher.fleet.model_names = ("sql",)

    rig.worker(adapters=V1)

    assert rig.dispatcher.fleet.adapters == {}
    assert "The adapter sql is not served" in caplog.text


def test_a_request_that_crosses_a_change_of_its_adapter_starts_with_the_new_one():
    rig = Rig()
    worker = rig.worker(adapters=V1)
    caller = rig.call(adapter=SQL)

    worker.report(adapters=V2, failures=[{"id": worker.submits[0].id, "kind": link_pb2.Failure.NO_ADAPTER}])
    worker.step(4)

    assert [submit.adapter for submit in worker.submits] == ["v1", "v2"]
    assert caller.completed


def test_a_request_that_crosses_a_change_of_its_adapters_text_fails_at_once_and_never_runs_with_its_old_prompt():
    rig = Rig(failover_timeout=30)
    worker = rig.worker(adapters=V1)
    caller = rig.call(adapter=SQL)

    refusal = {"id": worker.submits[0].id, "kind": link_pb2.Failure.NO_ADAPTER}
    worker.report(adapters=V2 | {"texts": {"v2": "another template"}}, failures=[refusal])
    rig.clock.advance(0)

    assert [submit.adapter for submit in worker.submits] == ["v1"]
    assert isinstance(caller.error, Unavailable)
    assert "another tokenizer or chat template" in str(caller.error)


def test_requests_for_a_full_workers_adapter_do_not_keep_the_other_workers_idle():
    rig = Rig(failover_timeout=5)
    only, other = rig.worker(adapters=V1), rig.worker(adapters={})
    callers = [rig.call(str(number), adapter=SQL) for number in range(8)] + [rig.call()]

    other.step(4)
    assert callers[-1].completed
    assert len(only.submits) == 2, "its window holds"
    rig.clock.advance(20)
    only.step(32)
    assert only.prompts() == list("01234567")
    assert all(caller.completed for caller in callers)


@pytest.mark.parametrize("prompt", ["short", "long enough to have a prefix " * 3])
@pytest.mark.parametrize("holder", range(4))
def test_placement_prefers_a_worker_that_holds_the_adapter_until_it_is_much_fuller(prompt, holder):
    rig = Rig()
    workers = [rig.worker(slots=16, adapters=V1) for _ in range(4)]
    workers[holder].report(resident={"digests": ["v1"]})

    for number in range(4):
        rig.call(f"{number} {prompt}", adapter=SQL)
    assert len(workers[holder].submits) == 4

    for number in range(36):
        rig.call(f"{number} {prompt}", adapter=SQL)
    assert len(workers[holder].submits) <= 16


def test_the_tenants_file_says_who_may_use_which(tmp_path):
    path = tmp_path / "tenants.toml"
    path.write_text(
        '[defaults]\nadapters = []\n[tenants.a]\nAdapters = "sql"\n[tenants.b]\nadapters = ["*"]\n[tenants.c]'
    )
    tenants = parse_tenants(path)

    allowed = {name: [each for each in ("sql", "s") if tenants.limits_of(name).may_use(each)] for name in "abcd"}
    assert allowed == {"a": ["sql"], "b": ["sql", "s"], "c": [], "d": []}
    path.write_text("[defaults]\nadapters = [1]")
    with pytest.raises(ValueError, match="a list of names"):
        parse_tenants(path)
