"""A router process and real sockets, in front of workers whose model repeats the prompt."""

import asyncio
from collections import Counter

import grpc
import pytest
from checkpoints import EOS
from grpc import StatusCode
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from servers import Answer, echo, eventually, failure_of

from ropeway.protos import inference_pb2 as api
from ropeway.protos.inference_pb2_grpc import InferenceStub
from ropeway.router.api import sender
from ropeway.router.server import Router
from ropeway.router.settings import RouterSettings, ServedModel

LONG = 30_000
SMALL_WINDOW = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1024),
    ("grpc.use_local_subchannel_pool", 1),
]


def test_a_stream_ends_for_each_reason_with_its_text_and_usage(router, fake_worker):
    worker = fake_worker()
    server = router(worker)
    for fields, text, tokens, reason in [
        ({"prompt": "abc", "max_tokens": 5}, "abcab", 5, api.FINISH_REASON_LENGTH),
        ({"prompt": "🦩", "max_tokens": 6}, "🦩\ufffd", 6, api.FINISH_REASON_LENGTH),
        ({"prompt": [97, EOS]}, "a", 2, api.FINISH_REASON_EOS),
        ({"prompt": [97, EOS], "ignore_eos": True, "max_tokens": 3}, "aa", 3, api.FINISH_REASON_LENGTH),
        ({"prompt": "abc", "stop_token_ids": [99], "stop": ["bx"]}, "ab", 3, api.FINISH_REASON_STOP),
        ({"prompt": "abc", "stop": ["ca"]}, "ab", 4, api.FINISH_REASON_STOP),
        ({"prompt": "abc", "stop": ["ca"], "max_tokens": 4}, "ab", 4, api.FINISH_REASON_STOP),
        ({"prompt": "abc", "stop": ["b"], "min_tokens": 2}, "abca", 5, api.FINISH_REASON_STOP),
    ]:
        answer = server.generate(**fields)

        assert (answer.text, len(answer.tokens), answer.finish.reason) == (text, tokens, reason)
        assert answer.finish.usage.output_tokens == tokens
        assert [bool(response.request_id) for response in answer.responses[:2]] in ([True], [True, False])
        eventually(worker.empty)
    assert (answer.finish.matched_stop, answer.finish.usage.prompt_tokens) == ("b", 3)


def test_a_resumed_stream_repeats_nothing_and_loses_nothing(router, fake_worker):
    worker = fake_worker(prefix_cache=False)  # Or the resumed calls would differ in their cached tokens.
    server = router(worker)
    worker.delay = 0.005
    fields = {"prompt": "é EN🦩 END", "stop": ["END"]}
    whole = server.generate(**fields)

    for cut in range(1, len(whole.responses) + 1):
        before = Answer(whole.responses[:cut])
        after = server.generate(**fields, resume_token_ids=before.tokens)

        assert (before.tokens + after.tokens, before.text + after.text) == (whole.tokens, "é EN🦩 ")
        assert (after.responses[0].index, after.finish.usage) == (len(before.tokens), whole.finish.usage)
    assert failure_of(server.start(**fields, resume_token_ids=[*whole.tokens, 1])).code() == StatusCode.INVALID_ARGUMENT


def test_reflection_describes_the_services(router, fake_worker):
    ask = reflection_pb2.ServerReflectionRequest
    questions = [ask(list_services=""), ask(file_containing_symbol="ropeway.v1.Inference")]

    services, file = reflection_pb2_grpc.ServerReflectionStub(router(fake_worker()).channel).ServerReflectionInfo(
        iter(questions)
    )

    assert {"ropeway.v1.Inference", "grpc.health.v1.Health"} <= {
        s.name for s in services.list_services_response.service
    }
    assert b"GenerateRequest" in file.file_descriptor_response.file_descriptor_proto[0]


def test_limits_are_reported_and_what_exceeds_them_never_reaches_a_worker(router, fake_worker):
    worker = fake_worker(blocks=25)
    server = router(worker, flags=["--max-input-tokens=80", "--max-output-tokens=500"])
    info = server.info()

    assert (info.max_input_tokens, info.max_output_tokens, info.max_context_tokens) == (80, 99, 100)
    for prompt, max_tokens, named in [
        ("x" * 60, 41, "max_tokens"),
        ("x" * 81, 1, "prompt"),
        ("x" * 20_000_000, 1, "prompt"),
    ]:
        error = failure_of(server.start(prompt, max_tokens=max_tokens))
        assert (error.code(), named in error.details()) == (StatusCode.INVALID_ARGUMENT, True)
    assert len(server.generate("x" * 60).tokens) == 40
    assert worker.prompts_run() == ["x" * 60]
    assert len(server.stub.Tokenize(api.TokenizeRequest(prompt="x" * 5000)).token_ids) == 5000


def test_a_disconnect_cancels_the_work_wherever_it_is(router, fake_worker):
    worker = fake_worker(max_num_seqs=2, max_num_batched_tokens=2)
    server = router(worker)
    worker.delay = 0.01
    lines_at_start = server.log.count("\n")
    decoding = server.start("secret", max_tokens=LONG)
    next(decoding)
    prefilling = server.start("p" * LONG, max_tokens=1)
    eventually(lambda: len(worker.prompts_run()) == 2)
    waiting = [server.start("w", max_tokens=LONG) for _ in range(4)]
    eventually(lambda: worker.engine.scheduler.load().waiting)

    for call in [*waiting, prefilling, decoding, decoding]:
        call.cancel()

    eventually(worker.empty)
    assert server.generate("ok", max_tokens=2).text == "ok"
    eventually(lambda: any(each["outcome"] == "length" for each in server.usage()))
    assert server.log.count("\n") - lines_at_start == len(server.usage()) <= 7, "only usage is logged after the start"


def test_a_deadline_that_passes_in_the_queue_means_the_request_never_runs(router, fake_worker):
    worker = fake_worker(max_num_seqs=1)
    server = router(worker)
    worker.delay = 0.01
    job = server.start("job", max_tokens=LONG)
    next(job)

    errors = [failure_of(call) for call in [server.start("late", timeout=0.3) for _ in range(3)]]
    next_one = server.start("next one", max_tokens=1)
    eventually(lambda: worker.engine.scheduler.load().queued_tokens == len("next one"))
    job.cancel()

    assert {error.code() for error in errors} == {StatusCode.DEADLINE_EXCEEDED}
    assert Answer(list(next_one)).text == "n"
    assert worker.prompts_run() == ["job", "next one"]


def test_the_queue_is_bounded_in_length_and_in_time(router, fake_worker):
    worker = fake_worker(max_num_seqs=1)
    server = router(worker, flags=["--max-queued-requests=2", "--queue-timeout=1"])
    worker.delay = 0.01
    job = server.start("job", max_tokens=LONG)
    next(job)

    errors = [failure_of(call) for call in [server.start("more") for _ in range(5)]]

    assert {error.code() for error in errors} == {StatusCode.RESOURCE_EXHAUSTED}
    assert all("grpc-retry-pushback-ms" in dict(error.trailing_metadata()) for error in errors)
    assert sum("--max-queued-requests" in error.details() for error in errors) == 3
    assert sum("--queue-timeout" in error.details() for error in errors) == 2
    assert job.is_active()
    assert worker.prompts_run() == ["job"]


def test_three_thousand_calls_at_once_each_end_in_a_result_or_an_overload(router, fake_worker):
    worker = fake_worker(max_num_seqs=64, max_num_batched_tokens=512)
    server = router(worker)

    async def call(stub, number):
        request = api.GenerateRequest(prompt=f"{number:04}", stopping={"max_tokens": 8})
        try:
            return Answer([response async for response in stub.Generate(request)]).text == f"{number:04}" * 2
        except grpc.RpcError as error:
            worker.allow(None)
            return error.code()

    async def flood():
        async with grpc.aio.insecure_channel(server.address) as channel:
            return Counter(await asyncio.gather(*(call(InferenceStub(channel), number) for number in range(3000))))

    worker.allow(0)
    outcomes = asyncio.run(flood())

    assert outcomes.keys() == {True, StatusCode.RESOURCE_EXHAUSTED}
    assert outcomes[True] >= 64 + 1024
    eventually(worker.empty)


def test_a_caller_that_stops_reading_gets_an_error_and_no_gap(router, fake_worker):
    worker = fake_worker(blocks=25_000)
    worker.runner._sample = lambda slot, length: worker.runner._last.setdefault(slot, 97)
    worker.runner._context = lambda slot, length: []  # Reading it for each log-probability would take half a minute.
    server = router(worker)
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        stalled = InferenceStub(channel).Generate(api.GenerateRequest(prompt="a", top_logprobs=5))
        eventually(lambda: worker.runner.plans)

        assert len(server.generate("b", max_tokens=50).tokens) == 50
        eventually(worker.empty, seconds=60)
        error = failure_of(stalled)

    assert error.code() == StatusCode.RESOURCE_EXHAUSTED
    assert error.answer.text == "a" * len(error.answer.tokens)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "a", "top_logprobs": 20, "stopping": {"max_tokens": 1000}},
        {"prompt": "a" * 60, "scoring": {"top_logprobs": 20}, "stopping": {"max_tokens": 1000}},
    ],
    ids=["last tokens", "first message"],
)
def test_a_caller_that_never_reads_is_let_go(fake_worker, text_only, monkeypatch, fields):
    worker = fake_worker()
    monkeypatch.setattr(sender, "WRITE_TIMEOUT_SECONDS", 0.3)

    def stall(router):
        with grpc.insecure_channel(router.address, SMALL_WINDOW) as channel:
            stalled = InferenceStub(channel).Generate(api.GenerateRequest(**fields), timeout=20)
            dispatcher = router.models[0].dispatcher
            eventually(lambda: worker.runner.plans and not dispatcher._jobs and not dispatcher.admission.live)
            return failure_of(stalled)

    async def scenario():
        router = Router([ServedModel("m", text_only, workers=(worker.address,))], RouterSettings(port=0, http_port=0))
        async with router.serving():
            await router.opened.wait()
            return await asyncio.to_thread(stall, router)

    assert "read nothing" in asyncio.run(scenario()).details()


def test_a_fault_in_one_request_is_internal_and_harms_no_other(router, fake_worker):
    worker = fake_worker(next_token=lambda context, request: -1 if context[:3] == [33] * 3 else echo(context, request))
    server = router(worker)
    worker.delay = 0.002
    bystander = server.start("ab", max_tokens=100)

    error = failure_of(server.start("!"))

    assert (error.code(), error.answer.text) == (StatusCode.INTERNAL, "!!")
    assert error.answer.responses[0].request_id in error.details()
    assert Answer(list(bystander)).text == "ab" * 50


def test_status_shows_what_waits_and_runs_and_sums_the_work_done(router, fake_worker):
    worker = fake_worker(max_num_seqs=1, blocks=100)
    server = router(worker)
    server.generate("hello", max_tokens=3)

    def status():
        return server.stub.GetStatus(api.GetStatusRequest())

    (idle,) = status().workers
    totals = idle.totals
    assert (idle.max_num_seqs, idle.kv_cache_tokens, idle.running, idle.kv_usage) == (1, 400, 0, 0)
    assert (totals.iterations, totals.sequences, totals.prefill_tokens, totals.prefill_pairs) == (3, 3, 5, 15)
    assert totals.context_tokens == 5 + 6

    worker.delay = 0.05
    calls = [server.start(max_tokens=300) for _ in range(5)]
    eventually(lambda: (now := status()).waiting + now.workers[0].waiting == 4 and now.waiting >= 2)
    assert status().workers[0].running == 1
    assert not any(call.done() for call in calls)


def test_a_request_for_another_fingerprint_is_not_run_and_a_malformed_one_is_invalid(router, fake_worker):
    worker = fake_worker()
    server = router(worker)
    raw = server.channel.unary_stream("/ropeway.v1.Inference/Generate")

    assert failure_of(server.start(fingerprint="other")).code() == StatusCode.UNAVAILABLE
    assert failure_of(raw(b"\x0a\x01\xff")).code() == StatusCode.INVALID_ARGUMENT

    assert not worker.runner.plans
    fingerprint = server.info().fingerprint
    assert server.generate(max_tokens=1, fingerprint=fingerprint).responses[0].fingerprint == fingerprint
    assert "Traceback" not in server.log


def test_tokenizing_counts_against_a_tenants_quotas(router, fake_worker):
    worker = fake_worker()
    server = router(worker, tenants="[tenants.one]\nmax-concurrency = 1\n[tenants.slow]\ntokens-per-second = 1")

    def tokenize(tenant):
        return server.stub.Tokenize.future(
            api.TokenizeRequest(prompt="a" * 3000), metadata=[("x-tenant", tenant)]
        ).code()

    worker.allow(1)
    call = server.start(tenant="one")
    next(call)

    assert [tokenize(name) for name in ("one", "slow", "slow", "other")] == [
        StatusCode.RESOURCE_EXHAUSTED,
        StatusCode.OK,
        StatusCode.RESOURCE_EXHAUSTED,
        StatusCode.OK,
    ]


def test_a_pinned_request_is_not_answered_by_a_replacement_with_other_weights(router, fake_worker):
    old = fake_worker(fingerprint="old", max_num_seqs=1, max_num_batched_tokens=1)  # It never ends either prefill.
    server = router(old, flags=["--failover-timeout=3"])  # The pinned request waits so long for its own version.
    old.allow(0)
    pinned = server.start("a" * 500, max_tokens=9, fingerprint=server.info().fingerprint)
    free = server.start("b" * 500, max_tokens=9)
    eventually(lambda: server.metrics()["ropeway_requests_live"][()] == 2)
    old.stop()
    fake_worker(old.address, fingerprint="new")

    assert len(Answer(list(free)).tokens) == 9
    assert failure_of(pinned).code() == StatusCode.UNAVAILABLE
