import pytest

from ropeway.fairness.queue import HIGH, LOW, NORMAL
from ropeway.protos.errors import StartupError
from ropeway.router.auth.tenants import TenantLimits, Tenants
from ropeway.router.auth.tenants_file import read_tenants
from ropeway.router.errors import Overloaded
from ropeway.router.scheduling.admission import Admission
from ropeway.router.scheduling.quotas import MAX_IDLE_TENANTS, MAX_LIVE_REQUESTS, Quotas


def new_admission(requests=100, tokens=10_000, **named):
    return Admission(Quotas(Tenants(named)), requests, tokens)


def queue(admission, tenant, item, tokens=1, priority=NORMAL):
    """The items that lose their place."""
    return [loser for loser, _ in admission.enqueue(admission.enter(tenant, priority, 0), item, tokens)]


def test_in_a_full_queue_the_tenant_most_over_its_share_loses_its_newest():
    admission = new_admission(requests=6, heavy=TenantLimits(weight=4))
    for item in ("h0", "h1", "h2", "f0", "f1", "f2"):
        assert queue(admission, "heavy" if item[0] == "h" else "flood", item) == []

    assert queue(admission, "new", "n0") == ["f2"]
    assert queue(admission, "flood", "f3") == ["f3"]
    assert queue(admission, "new", "n1") == ["n1"], "in a tie, nobody is displaced"
    assert queue(admission, "flood", "urgent", priority=HIGH) == ["f1"]


def test_queued_tokens_are_bounded_too():
    admission = new_admission(tokens=100)
    for item in range(9):
        queue(admission, "flood", item, tokens=10)

    assert queue(admission, "new", "long", tokens=35) == [8, 7, 6]
    assert queue(admission, "flood", "huge", tokens=101, priority=HIGH) == ["huge"]


@pytest.mark.parametrize("limits", [TenantLimits(max_queued_requests=2), TenantLimits(max_queued_tokens=25)])
def test_a_tenants_own_bounds_touch_nobody_else(limits):
    admission = new_admission(small=limits)

    assert [queue(admission, "small", item, tokens=10) for item in range(3)] == [[], [], [2]]
    assert [queue(admission, "other", item, tokens=10) for item in range(3)] == [[], [], []]


def test_what_is_sure_to_lose_is_refused_before_it_is_tokenized():
    admission = new_admission(requests=2)
    for item in range(2):
        queue(admission, "flood", item, priority=LOW)

    admission.check_wait(admission.enter("new", LOW, 0), ahead=0, seconds_left=None)
    admission.check_wait(admission.enter("flood", HIGH, 0), ahead=0, seconds_left=None)
    with pytest.raises(Overloaded, match="--max-queued-requests is 2"):
        admission.check_wait(admission.enter("flood", LOW, 0), ahead=0, seconds_left=None)


def test_a_deadline_is_refused_only_on_the_evidence_of_the_present_backlog():
    admission = new_admission()
    scheduling = admission.enter("a", NORMAL, 0)
    for item in range(30):
        admission.enqueue(scheduling, item, 1)
    admission.check_wait(scheduling, ahead=30, seconds_left=1)
    for item in range(10):
        admission.dequeue(scheduling, item, started_at=item / 2)

    admission.check_wait(scheduling, ahead=20, seconds_left=6)
    with pytest.raises(Overloaded, match=r"the wait is about 10.0 s") as refusal:
        admission.check_wait(scheduling, ahead=20, seconds_left=1)
    assert refusal.value.retry_after == 9

    for item in range(10, 30):
        admission.dequeue(scheduling, item)
    admission.check_wait(scheduling, ahead=20, seconds_left=1)


def test_concurrency_and_priority_are_capped():
    admission = new_admission(a=TenantLimits(max_concurrency=1, max_priority=NORMAL))
    scheduling = admission.enter("a", HIGH, 0)

    with pytest.raises(Overloaded, match="max-concurrency"):
        admission.enter("a", LOW, 0)
    admission.leave(scheduling, 0)

    assert (scheduling.priority, admission.enter("a", LOW, 0).priority, admission.enter("b", HIGH, 0).priority) == (
        NORMAL,
        LOW,
        HIGH,
    )


def test_a_token_rate_is_remembered_while_the_tenant_is_idle_and_says_when_to_retry():
    admission = new_admission(a=TenantLimits(tokens_per_second=10, burst_seconds=5))
    scheduling = admission.enter("a", NORMAL, 100)
    admission.charge(scheduling, 80, 100)
    admission.leave(scheduling, 100)

    with pytest.raises(Overloaded, match="tokens-per-second") as refusal:
        admission.enter("a", NORMAL, 101)

    assert refusal.value.retry_after == 2
    assert admission.enter("a", NORMAL, 103).tenant == "a"


def test_memory_of_idle_tenants_is_bounded():
    quotas = Quotas(Tenants(others=TenantLimits(tokens_per_second=1)))
    admission = Admission(quotas, 10, 10)
    for tenant in range(MAX_IDLE_TENANTS + 50):
        scheduling = admission.enter(str(tenant), NORMAL, 0)
        admission.charge(scheduling, 5, 0)
        admission.leave(scheduling, 0)
    assert (len(admission._tenants), len(quotas._usage), len(quotas._idle_paid_until)) == (0, 0, MAX_IDLE_TENANTS)

    admission.leave(admission.enter("late", NORMAL, 6), 6)

    assert not quotas._idle_paid_until


def test_a_flood_of_one_model_leaves_the_other_its_share_of_live_requests():
    quotas = Quotas(Tenants(), models=2)
    flooded, quiet = Admission(quotas, 10, 10), Admission(quotas, 10, 10)
    for _ in range(MAX_LIVE_REQUESTS // 2):
        flooded.enter("a", NORMAL, 0)

    with pytest.raises(Overloaded, match="live requests for this model"):
        flooded.enter("a", NORMAL, 0)
    assert quiet.enter("a", NORMAL, 0).tenant == "a"


def test_a_tenants_rate_and_its_bounds_on_waiting_span_the_models():
    quotas = Quotas(Tenants({"a": TenantLimits(tokens_per_second=1, burst_seconds=5, max_queued_requests=2)}), models=2)
    one, two = Admission(quotas, 10, 10), Admission(quotas, 10, 10)

    assert [queue(each, "a", item) for item, each in enumerate((one, two, one, two))] == [[], [], [2], [3]]
    one.charge(one.enter("a", NORMAL, 0), 6, 0)
    with pytest.raises(Overloaded, match="tokens-per-second"):
        two.enter("a", NORMAL, 0)


def read(tmp_path, text):
    (tmp_path / "tenants.toml").write_bytes(text.encode())
    return read_tenants(tmp_path / "tenants.toml")


def test_a_named_tenant_starts_from_the_defaults(tmp_path):
    tenants = read(
        tmp_path,
        "\ufeff[Defaults]\r\nMAX_PRIORITY = 'Normal'\r\n\r\n[tenants.Search]\r\nweight = 3\r\nmax-concurrency = 8.0",
    )

    assert tenants.limits_of("Search") == TenantLimits(weight=3, max_priority=NORMAL, max_concurrency=8)
    assert tenants.limits_of("search") == TenantLimits(max_priority=NORMAL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tenants.a]\nwieght = 1", r"\[tenants.a\] has no setting 'wieght'"),
        ("[tenants.a]\nweight = 0", "weight is 0"),
        ("[tenants.a]\nweight = nan", "weight is nan"),
        ("[defaults]\nmax-concurrency = 1.5", "takes a whole number"),
        ("[defaults]\nmax-priority = 2", "takes low, normal, high"),
        ("[a]\nweight = 1", "'a' is neither"),
        ("[defaults]\nmodels = true", "models is True; it takes a list of names"),
        ("tenants.a = 3", "must be a table"),
        ("[tenants.a", "tenants.toml: Expected"),
    ],
)
def test_a_bad_tenants_file_names_the_cause(tmp_path, text, message):
    with pytest.raises(StartupError, match=message):
        read(tmp_path, text)
