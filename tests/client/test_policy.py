import math

import pytest

from ropeway.client import DeadlineExceeded, InvalidRequest, Overloaded, Unavailable
from ropeway.client._policy import Attempts


def overloaded(seconds):
    error = Overloaded("full")
    error.retry_after = seconds
    return error


def attempts(targets="a", retries=9, timeout=None, clock=lambda: 0):
    return Attempts(targets, retries, timeout, clock)


def test_pauses_double_within_their_bounds_and_then_end():
    tries = attempts(retries=7)

    for most in 0.25, 0.5, 1, 2, 4, 8, 8:
        assert most / 2 <= tries.pause_after(Unavailable()) <= most
    with pytest.raises(Unavailable):
        tries.pause_after(Unavailable())


def test_callers_do_not_retry_in_step():
    for error in Unavailable(), overloaded(3):
        assert len({attempts().pause_after(error) for _ in range(20)}) == 20


def test_every_target_is_tried_before_a_pause_and_named_in_the_error():
    tries, paused = attempts("abc", retries=1), []

    for _ in range(5):
        paused.append((tries.target, tries.pause_after(Unavailable(tries.target)) > 0))

    assert paused == [("a", False), ("b", False), ("c", True), ("a", False), ("b", False)]
    with pytest.raises(Unavailable, match="a; b; c"):
        tries.pause_after(Unavailable("c"))


def test_pushback_is_waited_out_even_with_another_router_at_hand():
    assert 3 <= attempts("ab").pause_after(overloaded(3)) <= 3.75


@pytest.mark.parametrize(
    ("error", "timeout"),
    [(overloaded(61), None), (overloaded(math.inf), None), (overloaded(3), 2), (InvalidRequest(), None)],
)
def test_a_wait_that_cannot_help_is_not_begun(error, timeout):
    with pytest.raises(type(error)):
        attempts(timeout=timeout).pause_after(error)


def test_progress_restores_the_retries_but_not_the_deadline():
    now = 0
    tries = attempts(retries=1, timeout=100, clock=lambda: now)

    for now in range(0, 100, 10):
        assert tries.pause_after(Unavailable()) <= 0.25
        assert tries.seconds_left() == 100 - now
        tries.progressed()

    now = 100
    with pytest.raises(DeadlineExceeded):
        tries.seconds_left()
