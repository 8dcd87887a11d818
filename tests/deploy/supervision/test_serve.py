"""`ropeway serve` and its processes, on a small random model."""

import signal
import subprocess

import psutil
import pytest
from checkpoints import EOS, edit_json, save_llama
from grpc import StatusCode
from servers import ROPEWAY, Answer, eventually, failure_of, free_port, launched, running

from ropeway.protos import inference_pb2 as api

FORTY = {"max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spare-rows")
    save_llama(folder, vocab_size=400)
    with running("serve", folder, "--device=cpu", "--kv-cache-tokens=400") as server:
        yield server


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_edges_of_sampling_are_greedy(server):
    greedy = server.generate(temperature=0, **FORTY).tokens

    for edge in [{"temperature": 1e-30}, {"top_p": 0}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}]:
        assert server.generate(**edge, **FORTY).tokens == greedy
    assert server.generate(top_p=1, **FORTY).tokens != greedy


def test_seeds_repeat_and_unseeded_requests_differ(server):
    first, second = server.generate(**FORTY), server.generate(**FORTY)

    assert first.tokens != second.tokens
    assert server.generate(seed=first.responses[0].seed, **FORTY).tokens == first.tokens
    for seed in (0, 2**64 - 1):
        assert server.generate(seed=seed, **FORTY).tokens == server.generate(seed=seed, **FORTY).tokens


def test_logprobs_come_before_the_filters(server):
    answer = server.generate(top_k=1, top_logprobs=5, **FORTY)

    for token, each in zip(answer.tokens, answer.logprobs, strict=True):
        top = [alternative.logprob for alternative in each.top]
        assert (each.top[0].token_id, top[0], len(top)) == (token, each.logprob, 5)
        assert -20 < top[-1] <= top[0] < 0
    assert [len(each.top) for each in server.generate(top_logprobs=0, **FORTY).logprobs] == [0] * 40


def test_min_tokens_holds_off_the_end_of_text(server):
    answer = server.generate(logit_bias={EOS: 100}, min_tokens=7)

    assert (answer.tokens.index(EOS), answer.finish.reason) == (7, api.FINISH_REASON_EOS)


def test_rows_that_the_tokenizer_lacks_are_never_sampled(server):
    answer = server.generate(temperature=50, max_tokens=300, ignore_eos=True, top_logprobs=20)

    assert 240 < max(answer.tokens) < 258
    assert max(alternative.token_id for each in answer.logprobs for alternative in each.top) < 258


def test_a_crowd_that_overflows_the_pool_gets_the_tokens_it_would_get_alone(server):
    def start(seed):
        return server.start(seed=seed, frequency_penalty=0.5, top_logprobs=2, max_tokens=300, ignore_eos=True)

    together = [Answer(list(call)) for call in [start(seed) for seed in range(12)]]

    assert any(answer.finish.timings.preemptions for answer in together)
    assert server.log.count("--kv-cache-tokens") == 1
    for seed, answer in enumerate(together):
        alone = Answer(list(start(seed)))
        assert (answer.tokens, answer.text, answer.logprobs) == (alone.tokens, alone.text, alone.logprobs)


def test_a_worker_leaves_sigterm_to_its_supervisor(server):
    [worker] = server.workers()

    worker.terminate()

    assert len(server.generate(**FORTY).tokens) == len(server.generate(**FORTY).tokens) == 40
    assert (server.workers(), server.serving()) == ([worker], True)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_workers_go_when_their_supervisor_does_even_while_loading(tiny, sent):
    with launched("serve", tiny, "--device=cpu", "--port=0", "--http-port=0") as server:
        [worker] = eventually(server.workers)

        server.process.send_signal(sent)

        eventually(lambda: gone(worker))
        assert server.process.wait(20) == (0 if sent == signal.SIGINT else -sent)
        assert "Traceback" not in server.log


def test_a_router_and_a_worker_run_apart_over_tcp(tiny):
    address = f"localhost:{free_port()}"
    with (
        launched("worker", tiny, "--device=cpu", "--listen", address) as worker,
        running("router", tiny, "--worker-address", address) as server,
    ):
        printed = subprocess.check_output(
            [*ROPEWAY, "generate", "hi", "--raw", "--seed=1", "--max-tokens=9", "--target", server.address]
        )
        assert printed.decode() == server.generate(seed=1, max_tokens=9).text + "\n"

        worker.process.terminate()

        assert worker.process.wait(20) == 0
        eventually(lambda: not server.serving())
        assert failure_of(server.start()).code() == StatusCode.UNAVAILABLE


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--max-context-tokens=4097", "--max-context-tokens is 4097, but the model has 4096 positions"),
        ("--device=cuda:99", "--device is cuda:99"),
        ("--http-port={taken}", "check --host and --http-port"),
        ("--port={taken}", "cannot listen on 127.0.0.1"),
    ],
)
def test_a_start_that_cannot_work_exits_with_the_reason(tiny, server, flag, reason):
    flag = flag.format(taken=server.address.split(":")[1])
    with launched("serve", tiny, "--port=0", "--http-port=0", flag) as failed:
        assert failed.process.wait(60) == 1
        assert reason in failed.log
        assert "Traceback" not in failed.log


def test_random_weights_need_only_a_config(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    edit_json(tmp_path / "config.json", vocab_size=1000)

    with running("serve", tmp_path / "config.json", "--random-weights", "--device=cpu") as server:
        assert max(server.generate([999], seed=0, **FORTY).tokens) > 256
        assert server.generate("text", **FORTY).finish.usage.prompt_tokens == 4


def test_the_workers_features_work_together_from_their_flags(tiny):
    flags = "--quantize=int8 --kv-dtype=INT8 --preemption=swap --kv-cache-tokens=400"
    with running("serve", tiny, "--device=cpu", *flags.split(), "--batching=dynamic") as server:
        options = {"max_tokens": 170, "ignore_eos": True, "temperature": 0}
        alone = [server.generate(letter * 20, **options) for letter in "abc"]
        together = [Answer(list(call)) for call in [server.start(letter * 20, **options) for letter in "abc"]]

    assert [answer.tokens for answer in together] == [answer.tokens for answer in alone]
    assert [answer.finish.usage.cached_prompt_tokens for answer in alone] == [0] * 3
    assert together[0].finish.usage.cached_prompt_tokens == 16
    assert alone[0].finish.timings.queue.ToMilliseconds() >= 40
