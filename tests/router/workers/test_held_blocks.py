"""Placement from what workers report, with real routers and real links."""

import tempfile

from servers import eventually, launched, running

ONE_THREAD = ("--device=cpu", "--threads=1")


def next_turns(server, histories):
    """Send each conversation's next turn, and check that it finds all the full blocks that were computed."""
    for number, history in enumerate(histories):
        expected = max(0, len(history) - 1) // 16 * 16
        history += [number + 3] * 5
        answer = server.generate(history, max_tokens=40, ignore_eos=True)
        assert answer.finish.usage.cached_prompt_tokens == expected
        history += answer.tokens


def test_a_next_turn_lands_on_the_worker_that_holds_it_even_through_a_new_router(tiny, stack):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    addresses = [f"ipc://{folder}/{number}" for number in range(2)]
    for address in addresses:
        stack.enter_context(launched("worker", tiny, *ONE_THREAD, f"--listen={address}"))

    def new_router():
        server = stack.enter_context(running("router", tiny, *(f"--worker-address={each}" for each in addresses)))
        eventually(lambda: server.info().ready_workers == 2, seconds=120)
        return server

    first = new_router()
    histories = [[] for _ in range(12)]  # A first prompt fills no block, so only the answer's blocks can be found.
    next_turns(first, histories)
    second = new_router()

    for server in second, first, second:
        next_turns(server, histories)


def test_a_router_forgets_what_a_worker_has_evicted(router, fake_worker):
    small, large = fake_worker(blocks=100), fake_worker(blocks=1000)
    server = router(small, large)
    eventually(lambda: server.info().ready_workers == 2)
    only_small, only_large = router(small), router(large)
    only_small.generate("a" * 300, max_tokens=1)
    only_large.generate("a" * 100, max_tokens=1)
    assert server.generate("a" * 300, max_tokens=1).finish.usage.cached_prompt_tokens == 296

    only_small.generate("b" * 390, max_tokens=1)

    assert server.generate("a" * 300, max_tokens=1).finish.usage.cached_prompt_tokens == 100
