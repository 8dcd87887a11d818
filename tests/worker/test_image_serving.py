"""Whole tiny models answer about images as transformers does, and with the same bits however they are served."""

import random
import threading
import time
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache

import pytest
import torch
from adapters import linear_modules, save_adapter
from agents import pipelines
from checkpoints import add_multi_token_head
from fake_model import History, run_to_end
from image_requests import Picture, oracle_logprobs, request_of, submit_of
from model_oracle import load
from peers import Peer
from prepared_ranks import serve, started
from vision_checkpoints import IMAGE, VISION_FAMILIES, VOCAB, save_vision_model

from ropeway.kernels import ARITHMETIC_VERSIONS
from ropeway.kernels.cpu.program import compiled
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.protos import link_pb2
from ropeway.telemetry.metrics import Page
from ropeway.telemetry.worker_metrics import WorkerMetrics
from ropeway.worker.health import Health
from ropeway.worker.link.frames import decode_request
from ropeway.worker.link.images import ImageDecoder, TooManyPixels
from ropeway.worker.link.transport import Transport
from ropeway.worker.scheduling.cache.holdings import Tier
from ropeway.worker.scheduling.tiers.rates import Rates
from ropeway.worker.startup import preparation

FEW = dict.fromkeys(range(97, 100), 12.0)  # Under this bias a random model repeats itself, so lookup finds guesses.
GRAMMAR = {"regex": "(forced text, [a-c]{3} ){20}"}
PLAIN = {"max_num_seqs": 1, "speculation": "off", "prefix_cache": False, "kv_cache_tokens": 512}
SYSTEM = b"You are asked about some pictures. "
QUESTION = b"What is the difference between these?"


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        yield make()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Give a family's folder, transformers' model, and that model with the adapter that is in the folder."""

    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        oracle = save_vision_model(folder, family, text={"linear_num_key_heads": 2} if family == "qwen3_5" else None)
        in_text = [
            name for name in linear_modules(oracle) if name.endswith(("q_proj", "down_proj")) and "vis" not in name
        ]
        tuned = save_adapter(folder / "adapter", oracle, spread=0.02, target_modules=in_text)
        if family == "qwen3_5":
            add_multi_token_head(folder, prefix="model.language_model")
        return folder, oracle, tuned

    return save


@pytest.fixture(scope="module")
def plain(saved, pipeline):
    @cache
    def run(family):
        with started(saved(family)[0], 1, 1, PLAIN) as (engine, adapter):
            return serve(engine, pipeline, requests_of(family, engine, adapter), random.Random(0))[0]

    return run


def requests_of(family, engine, adapter):
    """Between them they cross images with a grammar, an adapter and scoring. Some are samples of one prompt."""
    prompts = [
        [SYSTEM, Picture(0), QUESTION],
        [SYSTEM, Picture(2), QUESTION],
        [SYSTEM, Picture(0), QUESTION],
        [Picture(1), Picture(0), b"?"],
        [SYSTEM, Picture(0), b"And", Picture(3)],
        [SYSTEM, QUESTION],
        [SYSTEM, Picture(0), QUESTION],
    ]
    requests = []
    for number, parts in enumerate(prompts):
        style = {"temperature": 0.8 * (number % 3), "logit_bias": FEW, "seed": number, "top_logprobs": 2}
        extra = {"grammar": {}} if number == 1 else {"scoring": {"start": 9}} if number == 3 else {}
        request = request_of(engine, submit_of(family, number, parts, max_tokens=100, speculate=True, **style, **extra))
        requests.append(
            (replace(request, adapter=adapter if number in (4, 6) else None), GRAMMAR if number == 1 else None)
        )
    return requests


def gaps(saved, family, adapted):
    """Return how far each log-probability of a prompt with two images, and of its answer, is from transformers'."""
    folder, base, tuned = saved(family)
    parts = [b"Look:", Picture(0), b"and", Picture(1), QUESTION]
    submit = submit_of(family, 0, parts, top_logprobs=0, scoring={"start": 1}, logit_bias={IMAGE: -100})
    with started(folder, 1, 1, {"max_num_seqs": 2, "max_num_batched_tokens": 13}) as (engine, adapter):
        history = run_to_end(engine, [replace(request_of(engine, submit), adapter=adapter if adapted else None)])

    tokens = [*submit.prompt, *history.outputs[0]]
    theirs = oracle_logprobs(folder, tuned if adapted else base, parts, tokens[:-1])
    ours = [each.logprob for each in (*history.scores[0].values(), *history.logprobs[0])]
    return (torch.tensor(ours) - theirs[range(len(ours)), tokens[1:]]).abs()


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_prompt_with_two_images_matches_transformers_on_the_reference(saved, monkeypatch, family, adapted):
    monkeypatch.setattr(preparation, "choose_kernels", lambda settings: ReferenceKernels())
    monkeypatch.setitem(ARITHMETIC_VERSIONS, "reference", 0)

    assert gaps(saved, family, adapted).max() <= 5e-5


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_an_answer_about_two_images_matches_transformers_on_the_cpu(saved, family):
    """There, keys and values are rounded to float16."""
    assert gaps(saved, family, adapted=False)[-4:].max() <= 5e-3


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_an_image_needs_no_cpu_kernel_that_the_start_has_not_compiled(saved, monkeypatch, family):
    """Kernels outlive a test, so this counts the signatures that are looked up."""
    signatures = set()
    monkeypatch.setattr("ropeway.kernels.cpu.program.compiled", lambda *each: signatures.add(each) or compiled(*each))
    engine = load(saved(family)[0], speculation="off").engine
    at_the_start = set(signatures)

    run_to_end(engine, [request_of(engine, submit_of(family, 0, [Picture(0), b"and", Picture(1)]))])

    assert signatures == at_the_start != set()


@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("idefics3", 1, {"speculation": "lookup", "image_cache_tokens": 18}),
        ("idefics3", 1, {"speculation": "draft", "preemption": "swap"}),
        ("gemma3", 1, {"speculation": "off", "target_itl_ms": 0.01}),
        ("gemma3", 1, {"speculation": "lookup", "kv_cache_tokens": 160}),  # Most requests are longer than that.
        ("gemma3", 2, {"speculation": "lookup", "preemption": "swap"}),
        ("gemma4", 1, {"speculation": "lookup", "image_cache_tokens": 32}),
        ("gemma4", 1, {"speculation": "draft", "preemption": "swap", "prefix_cache": False}),
        ("qwen3_5", 1, {"speculation": "draft"}),
        ("qwen3_5", 1, {"speculation": "mtp", "image_cache_tokens": 32}),
        ("qwen3_5", 2, {"speculation": "lookup", "preemption": "swap"}),
    ],
)
def test_a_crowd_with_drafts_and_preemption_gives_each_request_its_bits_alone(
    saved, plain, pipeline, family, ranks, flags
):
    folder, expected, draw = saved(family)[0], plain(family), random.Random(f"{family} {flags}")
    flags = {"max_num_seqs": 4, "max_num_batched_tokens": draw.randint(6, 15), "kv_cache_tokens": 400} | flags
    flags["draft_model"] = str(folder) if flags["speculation"] == "draft" else None

    with started(folder, ranks, draw.randint(1, 2), flags) as (engine, adapter):
        history, _ = serve(engine, pipeline, requests_of(family, engine, adapter), draw)

    assert (history.outputs, history.logprobs, history.scores) == (expected.outputs, expected.logprobs, expected.scores)
    assert history.preempted
    assert (engine.totals.accepted_tokens > 0) == (flags["speculation"] != "off")
    assert expected.logprobs[0][0] != expected.logprobs[6][0], "the adapter counts"


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_stream_that_moves_goes_on_with_the_same_bits_from_its_pixels_or_from_a_shared_folder(
    saved, plain, tmp_path, monkeypatch, family
):
    monkeypatch.setattr(Rates, "beats_computing", lambda *_: True)  # A tiny model computes about as fast as it loads.
    expected, cut, encoded = plain(family), 91, []

    for _ in range(2):
        with started(saved(family)[0], 1, 2, {"kv_disk": tmp_path, "kv_cache_tokens": 2048}) as (engine, adapter):
            requests = [each for each, grammar in requests_of(family, engine, adapter) if not grammar]
            moved = [
                replace(each, output=tuple(expected.outputs[each.key.id][:cut]), scoring=None) for each in requests
            ]
            history = History(resumed_from={each.key.id: each.output for each in moved})
            serve(engine, None, [(each, None) for each in moved], random.Random(0), history)
        encoded.append(engine.scheduler.images.encoded)
        assert history.outputs == {each.key.id: expected.outputs[each.key.id] for each in moved}
        assert history.logprobs == {each.key.id: expected.logprobs[each.key.id][cut:] for each in moved}

    assert engine.scheduler.tiers.loader.loaded_tokens[Tier.DISK] > 0
    assert encoded[0] > encoded[1] == 0


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_a_second_question_runs_no_tower_and_skips_the_images_blocks(saved, family):
    engine = load(saved(family)[0], kernel_check=False).engine
    first, second = (request_of(engine, submit_of(family, n, [SYSTEM, Picture(0), b"%d" % n * 40])) for n in (1, 2))
    run_to_end(engine, [first])

    history = run_to_end(engine, [second])

    assert engine.scheduler.images.encoded == len(first.crops)
    assert history.cached[2] == second.crops[-1].end // 16 * 16


@contextmanager
def linked(folder, address, **settings):
    """Serve on a thread. Yield a router's end of the link, and the worker's metrics."""
    health, metrics = Health(time.monotonic, stall_timeout=60, drain_timeout=0), WorkerMetrics()
    transport = Transport(address, load(folder, kernel_check=False, **settings), "", health, metrics=metrics)
    thread = threading.Thread(target=transport.serve)
    thread.start()
    try:
        peer = Peer(address)
        with peer.socket:
            yield peer, metrics
    finally:
        health.drain()
        health.drain()
        thread.join()


def refusal(peer, submit):
    peer.send(submit=submit)
    while not (failures := peer.receive().iteration.failures):
        pass
    assert [(each.id, each.kind) for each in failures] == [(submit.id, link_pb2.Failure.INVALID)]
    return failures[0].message


def test_unsound_images_are_refused_with_their_cause_and_the_next_ones_are_counted(saved, tmp_path):
    faults = [
        (lambda images: images[0].ClearField("hash"), "lacks its hash"),
        (lambda images: images[0].runs.pop(), "a run of tokens for each crop"),
        (lambda images: setattr(images[0].crops[0], "pixels", b"abc"), "has 3 bytes"),
        (lambda images: setattr(images[0].crops[0], "width", 25), "takes 24 by 24"),
        (lambda images: setattr(images[0].runs[0], "length", 8), "has 9 tokens, not 8"),
        (lambda images: setattr(images[0].runs[1], "start", 9), "overlap"),
        (lambda images: setattr(images[0].runs[1], "start", 2**32 - 1), "pass the prompt's end"),
        (lambda images: images[0].MergeFrom(deepcopy(images[0])), "--image-cache-tokens is 32"),
        (lambda images: images.extend([deepcopy(images[0])] * 256), "257 images"),
    ]
    with linked(saved("idefics3")[0], f"ipc://{tmp_path}/w", image_cache_tokens=32) as (peer, metrics):
        for number, (damage, cause) in enumerate(faults, 1):
            submit = submit_of("idefics3", number, [Picture(number)])
            damage(submit.images)
            assert cause in refusal(peer, submit)
        for number in (100, 101):
            peer.send(submit=submit_of("idefics3", number, [b"%d" % number, Picture(0)]))
            peer.tokens(4)

    metrics.write(page := Page(of_this_process=False))
    values = {sample.name: sample.value for family in page.collect() for sample in family.samples}
    assert peer.welcome.max_image_tokens == 32
    assert (values["ropeway_tower_runs_total"], values["ropeway_image_cache_hits_total"]) == (2, 2)
    assert values["ropeway_image_cache_usage_ratio"] == 1


def test_a_worker_without_its_tower_says_so_and_gives_text_the_same_bits(saved, plain, tmp_path):
    with linked(saved("qwen3_5")[0], f"ipc://{tmp_path}/w", language_model_only=True) as (peer, _):
        assert "no vision tower" in refusal(peer, submit_of("qwen3_5", 1, [Picture(0)]))
        style = {"temperature": 1.6, "logit_bias": FEW, "seed": 5, "max_tokens": 100}
        peer.send(submit=submit_of("qwen3_5", 2, [SYSTEM, QUESTION], **style))

        assert peer.tokens(100) == plain("qwen3_5").outputs[5]
        assert peer.welcome.max_image_tokens == 0


def test_a_worker_announces_the_largest_image_that_its_tower_takes_even_if_its_cache_is_larger(saved, tmp_path):
    short = {"max_context_tokens": 40, "max_num_batched_tokens": 16}

    with linked(saved("qwen3_5")[0], f"ipc://{tmp_path}/w", **short) as (peer, _):
        assert peer.welcome.max_image_tokens == 40


def test_only_an_adapter_that_changes_the_tower_refuses_images(saved, tmp_path):
    folder, oracle, _ = saved("gemma3")
    for name, spread in (("trained", 0.1), ("untouched", 0.0)):
        save_adapter(tmp_path / name, oracle, spread=spread, target_modules=["q_proj"])
    flags = tuple(f"{name}={tmp_path / name}" for name in ("trained", "untouched"))

    with linked(folder, f"ipc://{tmp_path}/w", lora=flags) as (peer, _):
        trained, untouched = (peer.welcome.adapters.digests[name] for name in ("trained", "untouched"))
        assert "changes the vision tower" in refusal(peer, submit_of("gemma3", 1, [Picture(0)], adapter=trained))
        peer.send(submit=submit_of("gemma3", 2, [QUESTION], adapter=trained))
        peer.send(submit=submit_of("gemma3", 3, [Picture(0)], adapter=untouched))
        assert len(peer.tokens(8)) == 8


def test_pixels_count_once_for_a_tenant_and_only_until_its_requests_end(saved):
    engine = load(saved("gemma3")[0], kernel_check=False).engine
    decoder = ImageDecoder(engine.scheduler.limits.images, max_bytes=32 * 32 * 3)

    def send(number, tenant):
        submit = submit_of("gemma3", number, [Picture(0)], tenant=tenant)
        request = decode_request(b"", submit, VOCAB, now=0.0)
        engine.scheduler.submit(replace(request, crops=decoder.crops_of(submit, request)))

    send(1, "one")
    send(2, "one")
    with pytest.raises(TooManyPixels):
        send(3, "other")
    run_to_end(engine)
    send(4, "other")
    run_to_end(engine)

    assert engine.scheduler.images.encoded == 2
