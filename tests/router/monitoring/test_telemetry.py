import json
import os
import pty
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

from openai_calls import call
from servers import ROPEWAY, Answer, eventually, failure_of

from ropeway.protos import inference_pb2 as api
from ropeway.router.auth.access import Access
from ropeway.router.monitoring.call_metrics import MAX_UNLISTED_TENANTS, OTHER_TENANTS
from ropeway.router.monitoring.request_tracker import RequestTracker
from ropeway.router.settings import RouterSettings, SecuritySettings

LONG = 30_000


def test_each_request_leaves_one_usage_record_and_one_count(router, fake_worker):
    worker = fake_worker(max_num_seqs=1)
    server = router(worker, tenants="[tenants.capped]\nmax-concurrency = 1")
    answer = server.generate("a secret", max_tokens=5, tenant='a "b"\\')
    server.generate("abc", max_tokens=9, stop=["c"])
    failure_of(server.start("a secret", max_tokens=0))
    worker.delay = 0.01
    holder = server.start(max_tokens=LONG, tenant="capped")
    next(holder)
    failure_of(server.start(tenant="capped"))
    # Only the router counts this one down. Were it slow to see the call, a caller's own timer would look like a cancel.
    failure_of(server.start(timeout=None, headers={"grpc-timeout": "300m"}))
    eventually(lambda: len(server.usage()) == 5)
    holder.cancel()

    records = eventually(lambda: len(server.usage()) == 6 and server.usage())

    assert [each["outcome"] for each in records] == ["length", "stop", "invalid", "quota", "deadline", "cancelled"]
    first = records[0]
    assert (first["request_id"], first["tenant"]) == (answer.responses[0].request_id, 'a "b"\\')
    assert (first["prompt_tokens"], first["output_tokens"]) == (8, 5)
    assert 0 <= first["queue_seconds"] <= first["first_token_seconds"] <= first["seconds"]
    assert "secret" not in server.log
    assert all(json.loads(line)["level"] == "info" for line in server.log.splitlines())
    metrics = server.metrics()
    for kind, reasons in ("finished", "length stop cancelled"), ("refused", "invalid quota deadline"):
        counts = metrics[f"ropeway_requests_{kind}_total"]
        assert {reason: count for (reason,), count in counts.items() if count} == dict.fromkeys(reasons.split(), 1)
    assert metrics["ropeway_output_tokens_total"][()] == sum(each["output_tokens"] for each in records)
    assert metrics["ropeway_tenant_tokens_total"]["output", 'a "b"\\'] == 5


def test_the_log_says_why_a_request_was_refused_and_never_what_it_said(router, fake_worker, text_only):
    template = "{{ raise_exception(messages[0].content) if messages[0].content != 'hi' else 'hi' }}"
    (text_only / "chat_template.jinja").write_text(template)
    server = router(fake_worker(), tenants="[tenants.capped]\nmax-concurrency = 1")
    secret = 'a "secret", a secret: a secret'
    chat = "/v1/chat/completions"
    holder = server.start(max_tokens=LONG, tenant="capped")
    next(holder)

    failure_of(server.start(secret, tenant="capped"))
    failure_of(server.start(secret, temperature=-1))
    failure_of(server.start(secret, adapter='a "secret" secret'))
    failure_of(server.start(secret, structured_output={"regex": "(" + secret}))
    call(server.http_address, {"messages": [{"role": "user", "content": secret}]}, chat)
    call(server.http_address, {"prompt": secret, "max_tokens": ["secret"]})
    call(server.http_address, {"prompt": secret}, "/completions")
    call(server.http_address, {"prompt": secret}, headers={"Host": "site.example"})
    server.stub.Detokenize.future(api.DetokenizeRequest(token_ids=[1] * 200_000)).exception()
    holder.cancel()

    eventually(lambda: server.log.count('"error": ') == 9, seconds=5)
    causes = [record["error"] for record in map(json.loads, server.log.splitlines()) if "error" in record]
    expected = [
        "the tenant is at its max-concurrency, 1",
        "sampling.temperature is -1; it takes 0 to 100",
        'the adapter "…" is not served',
        "structured_output.regex cannot be enforced",
        "messages does not fit the model's template",
        "max_tokens ",
        "/completions is not served",
        "the Host header",
        "token_ids has 200000 tokens",
    ]
    assert [cause[: len(start)] for cause, start in zip(causes, expected, strict=True)] == expected
    assert "secret" not in server.log


def test_a_cancel_just_before_the_deadline_counts_as_the_deadline():
    tracker = RequestTracker(Access(RouterSettings(), SecuritySettings()), traces=None)

    with tracker.call("m", [], seconds_left=0.04) as due, tracker.call("m", [], seconds_left=600) as early:
        pass

    assert (due.outcome, early.outcome) == ("deadline", "cancelled")


def test_resumed_tokens_are_not_counted_again(router, fake_worker):
    server = router(fake_worker())

    server.generate("ab", max_tokens=5, resume_token_ids=list(b"ab"))
    server.generate("ab", max_tokens=2, resume_token_ids=list(b"ab"))

    metrics = server.metrics()
    assert (metrics["ropeway_output_tokens_total"][()], metrics["ropeway_resumed_tokens_total"][()]) == (3, 2)
    assert metrics["ropeway_time_to_first_token_seconds_count"][()] == 1
    assert metrics["ropeway_inter_token_latency_seconds_count"][()] == 2


def test_callers_cannot_make_labels_without_end_nor_crowd_out_a_listed_tenant(router, fake_worker):
    server = router(fake_worker(), tenants="[tenants.listed]")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: server.generate(max_tokens=1, tenant=f"t{n}"), range(MAX_UNLISTED_TENANTS + 20)))
    server.generate(max_tokens=1, tenant="listed")
    eventually(lambda: len(server.usage()) == MAX_UNLISTED_TENANTS + 21)

    requests = server.metrics()["ropeway_tenant_requests_total"]

    assert len(requests) == MAX_UNLISTED_TENANTS + 2
    assert (requests[OTHER_TENANTS,], requests["listed",]) == (20, 1)


def test_a_router_counts_migrations_and_reports_its_fleet(router, fake_worker):
    first = fake_worker()
    second = fake_worker()
    first.allow(1), second.allow(1)
    server = router(first, second)
    eventually(lambda: server.metrics()["ropeway_workers_ready"][()] == 2)
    call = server.start(max_tokens=200)
    next(call)
    assert server.metrics()["ropeway_fleet_requests_running"][()] == 1
    assert server.metrics()["vllm:cache_config_info"] == {("4", "20000"): 1}

    lost, left = (first, second) if first.prompts_run() else (second, first)
    lost.stop()
    left.allow(None)

    assert Answer(list(call)).finish.timings.migrations == 1
    metrics = server.metrics()
    assert (metrics["ropeway_migrations_total"][()], metrics["ropeway_workers_ready"][()]) == (1, 1)
    assert "ropeway_requests_running" not in metrics, "or a sum over routers and workers would count it twice"


def test_a_terminal_gets_text(stack, text_only):
    ours, theirs = pty.openpty()
    terminal = stack.enter_context(os.fdopen(ours))
    arguments = "router", text_only, f"--worker-address=ipc://{text_only}/none", "--port=0", "--http-port=0"
    process = stack.enter_context(subprocess.Popen([*ROPEWAY, *arguments], stderr=theirs))
    stack.callback(process.kill)
    os.close(theirs)

    line = next(line for line in terminal if "Found" in line)

    assert re.search(r"\d\d:\d\d:\d\d INFO +Found the model's files seconds=[\d.]+$", line)
