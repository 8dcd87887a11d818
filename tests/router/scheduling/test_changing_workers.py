"""Requests that crash their workers, and workers that are replaced by different ones."""

import pytest
from fake_dispatch import Rig, undisturbed

from ropeway.protos import inference_pb2 as api
from ropeway.router.errors import InvalidRequest, Unavailable


def run(rig, workers, kills, seconds=20):
    """Step the workers for a while. One dies as soon as `kills` holds for the prompt and new tokens of a request."""
    for _ in range(10 * seconds):
        rig.clock.advance(0.1)
        for worker in list(workers):
            running = [each for each in worker.submits if each.id in worker.outputs]
            if any(
                kills(bytes(list(each.prompt)), len(worker.outputs[each.id]) - len(each.output)) for each in running
            ):
                workers.remove(worker)
                worker.drop()
            else:
                worker.step()


def poisoned(prompt, new_tokens):
    return prompt == b"poison"


def test_a_request_that_kills_its_worker_kills_three_however_often_it_is_retried():
    rig = Rig()
    workers = [rig.worker(slots=8) for _ in range(8)]
    others = [rig.call(f"other {number}", max_tokens=60) for number in range(24)]
    tries = []
    for _ in range(6):
        tries.append(rig.call("poison"))
        run(rig, workers, poisoned, seconds=8)

    assert len(workers) == 5
    assert all(isinstance(each.error, InvalidRequest) and "crashed" in str(each.error) for each in tries)
    assert [each.error.reason for each in tries[1:]] == ["quarantined"] * 5
    assert all(caller.completed for caller in others)


def test_the_count_goes_on_when_a_proxy_gives_up_early_and_tries_again():
    rig = Rig()
    workers = [rig.worker() for _ in range(8)]
    for seconds in (1, 1, 1, 5, 5):
        caller = rig.call("poison")
        run(rig, workers, poisoned, seconds)
        caller.leave()

    assert len(workers) == 5


@pytest.mark.parametrize(("tokens", "workers_left"), [(2, 5), (6, 3)])
def test_a_request_that_kills_only_after_some_tokens_is_stopped_too(tokens, workers_left):
    rig = Rig()
    workers = [rig.worker() for _ in range(8)]
    caller = rig.call("poison", max_tokens=99)
    run(rig, workers, lambda prompt, new_tokens: new_tokens == tokens)

    assert (len(workers), type(caller.error)) == (workers_left, InvalidRequest)


def test_the_refusal_is_for_that_tenant_and_for_a_while():
    rig = Rig()
    workers = [rig.worker() for _ in range(4)]
    rig.call("poison")
    run(rig, workers, poisoned, seconds=5)

    assert rig.call("poison").error
    assert not rig.call("poison", tenant="b").error
    rig.clock.advance(301)
    assert not rig.call("poison").error


@pytest.mark.parametrize("how", ["together", "draining", "far apart"])
def test_a_request_is_not_blamed_for_workers_that_go_for_other_reasons(how):
    rig = Rig()
    workers = [rig.worker() for _ in range(8)]
    caller = rig.call(max_tokens=30)
    for _ in range(7):
        worker = next((each for each in workers if each.outputs), workers[0])
        if how != "together":
            worker.step()
        if how == "draining":
            worker.drain()
        rig.clock.advance(61 if how == "far apart" else 0.1)
        workers.remove(worker)
        worker.drop()
    run(rig, workers, poisoned)

    assert caller.completed


@pytest.mark.parametrize(("context", "length"), [(12, 10), (7, 5), (2, 5)])
def test_a_stream_that_moves_to_a_smaller_worker_goes_as_far_as_it_can(context, length):
    rig = Rig()
    large = rig.worker(max_context_tokens=100)
    caller = rig.call("hi", max_tokens=98)
    large.step(5)
    small = rig.worker(max_context_tokens=context)
    large.drop()
    small.step(20)

    assert all(len(each.prompt) + each.max_tokens <= context for each in small.submits)
    response = caller.stream.take_response()
    assert (response.text.encode(), response.finish.reason) == (
        bytes(undisturbed("hi", length)),
        api.FINISH_REASON_LENGTH,
    )


def test_a_prompt_that_the_smaller_worker_cannot_hold_may_be_retried_elsewhere():
    rig = Rig()
    large = rig.worker(max_context_tokens=100)
    caller = rig.call("a long prompt")
    large.drop()
    rig.worker(max_context_tokens=5)

    assert isinstance(caller.error, Unavailable)


@pytest.mark.parametrize("seconds_later", [0, 5])
def test_a_short_suspect_does_not_wait_for_a_long_ones_prefill(seconds_later):
    rig = Rig()
    first = rig.worker(slots=8)
    long, short = rig.call("x" * 100_000, tenant="a"), rig.call("hi", tenant="b")
    first.drop()
    rig.worker(slots=8).drop()
    if seconds_later:  # Its caller retries when the other's trial is under way.
        short.leave()
    worker = rig.worker(slots=8)
    if seconds_later:
        rig.clock.advance(seconds_later)
        short = rig.call("hi", tenant="b")

    for _ in range(30):
        rig.clock.advance(0.1)
        prefilling = {each.id: worker.outputs.pop(each.id) for each in worker.submits if len(each.prompt) > 2}
        worker.step()
        worker.outputs |= prefilling

    assert short.completed
    run(rig, [worker], poisoned, seconds=1)
    assert long.completed


def test_a_tenants_many_suspects_do_not_keep_anothers_waiting():
    rig = Rig()
    first = rig.worker(slots=64)
    flood = [rig.call(f"{number:02}", tenant="a") for number in range(30)]
    quiet = rig.call("a little longer", tenant="b")
    first.drop()
    rig.worker(slots=64).drop()
    worker = rig.worker(slots=64)

    run(rig, [worker], poisoned)

    assert worker.prompts().index("a little longer") < 10
    assert all(caller.completed for caller in [*flood, quiet])


@pytest.mark.parametrize("culprit", ["long", "short"])
def test_a_crash_under_two_trials_at_once_blames_neither_until_it_has_run_alone(culprit):
    rig = Rig()
    prompts = {"long": "x" * 10_000, "short": "hi"}
    first = rig.worker(slots=8)
    callers = {name: rig.call(prompt, tenant=name) for name, prompt in prompts.items()}
    first.drop()
    rig.worker(slots=8).drop()
    callers["short"].leave()
    shared = rig.worker(slots=8)
    rig.clock.advance(2)
    callers["short"] = rig.call("hi", tenant="short")
    rig.clock.advance(2)
    assert len(shared.outputs) == 2
    shared.drop()

    workers = [rig.worker(slots=8) for _ in range(3)]
    run(rig, workers, lambda prompt, _: prompt == prompts[culprit].encode())

    assert len(workers) == 2
    assert {name: caller.completed for name, caller in callers.items()} == {name: name != culprit for name in prompts}
