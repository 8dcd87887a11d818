"""LongRoPE has its short factors until a sequence passes the original context, and then its long ones throughout."""

import itertools
import random
import shutil
from dataclasses import replace

import pytest
import torch
from checkpoints import edit_json, save_model
from fake_cuda import fake_cuda
from fake_gpu import CUDA
from fake_model import run_to_end
from families import LONGROPE, PHI
from kernel_backends import HAS_GPU, backend
from model_oracle import engine_of, load, load_drafting

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.cuda.backend import CudaKernels
from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.worker.engine import Engine
from ropeway.worker.execution.buckets import decode_buckets_for
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.original_context import OriginalContext
from ropeway.worker.scheduling.scheduler import Scheduler
from ropeway.worker.scheduling.sequence import Key, Request, Sampling, Scoring

ORIGINAL = 40  # It ends within a block, after two whole ones.
TEXT = tuple(random.Random(0).choices(range(256), k=60))


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    settings = {"rope_parameters": dict(LONGROPE), "original_max_position_embeddings": ORIGINAL}
    return folder, save_model(folder, "phi3", **PHI, **settings)


def request(number, prompt_tokens, max_tokens, **sampling):
    """The prompts share a prefix."""
    settings = Sampling(258, seed=number, temperature=1.0, top_logprobs=5, **sampling)
    return Request(Key(b"", number), TEXT[:prompt_tokens], max_tokens, settings, speculate=True)


def crowd():
    """Some stay within the original context, some end on its last token, some pass it, and some begin past it."""
    lengths = [(33, 3), (50, 9), (35, 30), (ORIGINAL, 5), (36, 5), (41, 9), (36, 6), (3, 60), (39, 1), (34, 20)]
    return [request(number, *each, logit_bias={97: 8, 98: 8}) for number, each in enumerate(lengths)]


def gap_to_transformers(history, each, oracle):
    """transformers gets each token from a pass of its own, since the length of a pass chooses its factors."""
    tokens, gaps = list(each.prompt), []
    for token, ours in zip(history.outputs[each.key.id], history.logprobs[each.key.id], strict=True):
        with torch.no_grad():
            theirs = oracle(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
        gaps.append((torch.tensor(ours.top_logprobs) - theirs[ours.top_ids]).abs().max())
        tokens.append(token)
    return max(gaps)


@pytest.mark.parametrize("name", ["reference", "cpu", "triton-fast"])
def test_answers_within_across_and_past_the_original_context_are_transformers(phi, name):
    folder, oracle = phi
    kernels = ReferenceKernels() if name == "reference" else backend(name)
    engine = load(folder).engine if name == "cpu" else engine_of(folder, kernels, slots=3, budget=128)
    requests = [request(0, 5, 3), request(1, ORIGINAL - 1, 4), request(2, ORIGINAL + 1, 3)]

    history = run_to_end(engine, requests)

    limit = {"reference": 2e-5, "cpu": 5e-3}.get(name, 16 * torch.finfo(kernels.dtype).eps)
    assert max(gap_to_transformers(history, each, oracle) for each in requests) <= limit
    assert len(history.preempted) == 1


@pytest.mark.parametrize("prompt_tokens", [ORIGINAL, ORIGINAL + 1])
def test_a_prompts_length_chooses_the_factors_of_all_its_scores(phi, prompt_tokens):
    folder, oracle = phi
    each = replace(request(0, prompt_tokens, 3), scoring=Scoring(1))

    scores = run_to_end(engine_of(folder, ReferenceKernels()), [each]).scores[0]

    with torch.no_grad():
        logprobs = oracle(torch.tensor([each.prompt])).logits[0, :-1].log_softmax(-1)
    expected = logprobs[range(prompt_tokens - 1), each.prompt[1:]]
    assert [score.logprob for score in scores.values()] == pytest.approx(expected.tolist(), abs=2e-5)


@pytest.fixture(scope="module")
def alone(phi):
    return run_to_end(engine_of(phi[0], CpuKernels(1), budget=64, prefix_cache=False), crowd())


@pytest.mark.parametrize(("swap", "depth"), [(0, 1), (100, 1), (100, 2)])
def test_company_cache_hits_preemption_and_overlap_change_no_bit(phi, alone, swap, depth):
    engine = engine_of(phi[0], CpuKernels(2), slots=6, budget=13, blocks=9, swap=swap)
    engine = Engine(engine.scheduler, engine.runner, itertools.count().__next__, depth)

    squeezed = run_to_end(engine, crowd())

    assert (squeezed.outputs, squeezed.logprobs) == (alone.outputs, alone.logprobs)
    assert engine.scheduler.evictions
    assert max(squeezed.cached.values()) >= 32


def test_a_prefix_is_shared_only_among_sequences_with_the_same_factors(phi):
    engine = load(phi[0]).engine
    lengths = [ORIGINAL, ORIGINAL + 1, ORIGINAL - 1, ORIGINAL + 9]

    cached = [run_to_end(engine, [request(0, length, 1)]).cached[0] for length in lengths]

    assert cached == [0, 0, 32, 32]


@pytest.mark.parametrize("drafter", ["lookup", "draft"])
def test_drafts_change_no_bit(phi, alone, drafter):
    engine = load_drafting(phi[0], speculation=drafter, draft_model=str(phi[0]) if drafter == "draft" else None)

    drafted = run_to_end(engine, crowd())

    assert (drafted.outputs, drafted.logprobs) == (alone.outputs, alone.logprobs)
    assert engine.totals.accepted_tokens > 10


@pytest.mark.skipif(HAS_GPU, reason="the stand-in needs Triton's interpreter")
def test_a_graph_serves_either_set_of_factors(phi):
    folder, oracle = phi
    limits = Limits(2, 16, blocks=8, block_tokens=16, headroom_tokens=1, original_context=OriginalContext(ORIGINAL))
    requests = [request(0, 3, 9), request(1, ORIGINAL - 1, 4)]
    with fake_cuda(multiprocessors=1) as gpu:
        model = Decoder(read_config(folder), Safetensors(folder), CudaKernels(CUDA, exact=False, graphs=True), 64)
        runner = ModelRunner(model, limits, decode_buckets_for(limits))
        history = run_to_end(Engine(Scheduler(limits), runner, itertools.count().__next__, depth=2), requests)
        kinds = [event["what"] for event in gpu.history]

    assert kinds.count("replay") > kinds.count("capture")
    assert (
        max(gap_to_transformers(history, each, oracle) for each in requests)
        <= 16 * torch.finfo(model.kernels.dtype).eps
    )


def test_an_answer_resumes_with_the_same_bits_from_any_token(phi, alone):
    engine, each = load(phi[0]).engine, crowd()[2]

    for done in range(1, 9):
        rest = run_to_end(engine, [replace(each, output=tuple(alone.outputs[2][:done]))])
        assert (rest.outputs[2], rest.logprobs[2]) == (alone.outputs[2], alone.logprobs[2][done:])


def test_a_worker_with_only_the_original_context_gives_the_same_bits(phi, alone):
    history = run_to_end(load(phi[0], max_context_tokens=ORIGINAL).engine, crowd()[:1])

    assert history.logprobs[0] == alone.logprobs[0]


def test_the_short_factors_are_part_of_the_fingerprint(phi, tmp_path):
    folder = shutil.copytree(phi[0], tmp_path / "model")
    edit_json(folder / "config.json", rope_parameters=LONGROPE | {"short_factor": [1.2] * 6})

    assert load(folder).fingerprint != load(phi[0]).fingerprint


def test_the_kernel_check_finds_a_kernel_that_ignores_the_choice_of_factors(phi, tiny, monkeypatch):
    usual = CpuKernels.rope_and_store

    def by_position(self, qkv, rotary, cache, batch, options):
        return usual(self, qkv, rotary, cache, replace(batch, rotary_rows=None), options)

    monkeypatch.setattr(CpuKernels, "rope_and_store", by_position)

    load(tiny)
    with pytest.raises(UnsupportedError, match="self_attention failed its check"):
        load(phi[0])
