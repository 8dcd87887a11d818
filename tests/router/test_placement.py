from ropeway.router.placement import WorkerLoad, choose


def worker(requests=0, queued_tokens=0, kv_usage=0.0, seats=8):
    load = WorkerLoad(seats)
    load.reported(0, requests, queued_tokens, kv_usage)
    return load


def test_the_report_decides():
    for better, worse in [
        (worker(requests=1), worker(requests=2)),
        (worker(requests=2, kv_usage=0.1), worker(requests=1, kv_usage=0.9)),
        (worker(queued_tokens=10), worker(queued_tokens=900)),
        (worker(requests=7, kv_usage=0.9), worker(requests=8)),
    ]:
        assert choose([better, worse]) is choose([worse, better]) is better


def test_a_burst_between_reports_is_spread():
    workers, placed = [worker(), worker()], []
    for number in range(1, 7):
        placed.append(choose(workers))
        placed[-1].sent(number, tokens=5)

    assert placed.count(workers[0]) == 3


def test_a_request_is_not_counted_twice_once_a_report_includes_it():
    load = worker()
    load.sent(1, tokens=5)
    load.sent(2, tokens=7)

    load.reported(received=1, requests=1, queued_tokens=5, kv_usage=0)

    assert load.cost() == worker(requests=2, queued_tokens=12).cost()


def test_a_worker_is_given_only_a_little_more_than_it_can_run():
    load = worker()
    load.held = 9
    assert choose([load]) is load
    load.held = 10
    assert choose([load]) is None
