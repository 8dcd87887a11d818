from ropeway.worker.health import Health


def test_health_follows_the_loop_through_loading_a_hang_and_a_drain():
    now = 0
    health = Health(lambda: now, stall_timeout=10, drain_timeout=5)

    now = 1000
    assert (health.alive(), health.ready()) == (True, False)
    health.tick()
    now += 9
    assert (health.alive(), health.ready()) == (True, True)
    now += 1
    assert (health.alive(), health.ready()) == (False, False)
    health.tick()
    health.drain()
    assert (health.alive(), health.ready(), health.out_of_time) == (True, False, False)
    now += 5
    assert (health.overdue, health.stuck, health.out_of_time) == (True, True, False)
    health.tick()
    assert (health.overdue, health.stuck, health.out_of_time) == (True, False, False)
    health.drain()
    assert health.out_of_time
