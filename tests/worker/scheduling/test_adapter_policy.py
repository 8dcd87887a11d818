"""Who runs while a request waits for room for its adapter."""

import random

from fake_model import History, fake_engine, request, run_to_end, undisturbed

from ropeway.fairness.queue import SchedulingInfo
from ropeway.worker.scheduling.adapter_policy import AdapterPolicy
from ropeway.worker.scheduling.batch_policy import BatchPolicy
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Adapter

A, B, C = (Adapter(name, 1) for name in "abc")


def engine_with_room(max_loras, elements, **options):
    limits = Limits(1, 1, 1, 1, max_loras=max_loras, lora_elements=elements)
    return fake_engine(policy=AdapterPolicy(BatchPolicy(), limits), **options)


def test_others_pass_a_request_whose_adapter_does_not_fit_but_cannot_keep_it_out():
    engine, _ = engine_with_room(2, 9, max_num_seqs=16)
    history = History()

    def submit(number, adapter, tokens):
        engine.scheduler.submit(request(number, 1, tokens, adapter=adapter, scheduling=SchedulingInfo(f"t{number}")))
        history.step(engine)

    for number, (adapter, tokens) in enumerate([(A, 30), (B, 100), (C, 5), (None, 5), (B, 5)]):
        submit(number, adapter, tokens)
    for number in range(5, 60):
        submit(number, [A, B][number % 2], 10)

    first = {number: iterations[0] for number, iterations in history.iterations.items()}
    assert (first[3], first[4], first[5]) == (4, 5, 6), "at once: the base model, and the adapter that stays"
    assert first[2] == history.iterations[0][-1] + 1, "as soon as the shorter one has ended"


def test_the_adapters_in_use_always_fit_and_every_request_ends():
    draw = random.Random(0)
    engine, runner = engine_with_room(3, 6, blocks=40, depth=2)
    adapters = [None, *(Adapter(str(number), size) for number, size in enumerate([1, 1, 1, 1, 2, 4, 6]))]
    requests = [
        request(
            number,
            draw.randint(1, 30),
            draw.randint(1, 40),
            adapter=draw.choice(adapters),
            scheduling=SchedulingInfo(draw.choice("xyz"), priority=draw.randrange(3)),
        )
        for number in range(150)
    ]

    history = run_to_end(engine, requests)

    assert history.outputs == {each.key.id: undisturbed(each) for each in requests}
    by_slot, most = {}, (0, 0)
    for plan in runner.plans:
        by_slot |= {slot: each.adapter for slot, each in plan.admitted}
        used = {by_slot[slot] for slot in plan.slots} - {None}
        most = max(most[0], len(used)), max(most[1], sum(each.size for each in used))
    assert most == (3, 6)


def test_a_request_that_is_cancelled_before_its_first_plan_is_in_no_plan():
    """Its adapter may have been freed by then."""
    engine, runner = engine_with_room(2, 2)
    paused, later = request(0, adapter=A), request(1)
    engine.scheduler.paused.update([paused.key, later.key])
    engine.scheduler.submit(paused)
    engine.scheduler.submit(later)
    engine.step()

    engine.scheduler.cancel(paused.key)
    engine.scheduler.paused.clear()
    engine.step()

    assert [each for _, each in runner.plans[0].admitted] == [later]
