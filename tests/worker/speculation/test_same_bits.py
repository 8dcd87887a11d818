"""With real kernels, tokens and log-probabilities are those of a worker that does not speculate."""

import random
from dataclasses import replace

import fake_model
import pytest
import torch
from checkpoints import save_llama, save_model
from fake_cuda import fake_cuda
from fake_gpu import CUDA
from fake_model import count_branches, run_to_end
from families import DELTA_NET, TYPICAL, UNEQUAL_POOLS
from kernel_backends import HAS_GPU
from model_oracle import limits_of, runner_of

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.cuda.backend import CudaKernels
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.selftest.speculation import ScriptedDrafter
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.sequence import Key, Request, Sampling
from ropeway.worker.speculation.draft_model import DraftModel
from ropeway.worker.speculation.lookup import Lookup
from ropeway.worker.startup.limits import draft_limits

VOCAB = 258
FEW = dict.fromkeys(range(6), 8.0)  # A bias under which a random model repeats itself, and penalties matter.
STYLES = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
    {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"temperature": 0.7, "frequency_penalty": 0.3, "logit_bias": FEW},
    {"logit_bias": FEW},
]


def decoder_of(folder, kernels):
    return Decoder(read_config(folder), Safetensors(folder), kernels)


def engine_of(model, drafter=None, slots=1, budget=64, blocks=100, swap=0, depth=1, padded=False):
    limits = limits_of(model.config, slots, budget, blocks, swap, drafts=bool(drafter))
    if isinstance(drafter, Decoder):
        runner = runner_of(drafter, draft_limits(limits, drafter.config), padded)
        drafter = DraftModel(runner, runner.limits, VOCAB, drafter.max_positions, lambda: 0)
    return fake_model.with_free_drafts(fake_model.engine_of(limits, runner_of(model, limits, padded), drafter, depth))


def random_requests(draw, count, longest_output):
    """Half of them would stop within a few tokens, were it not for min_tokens."""
    return [
        Request(
            Key(b"", number),
            prompt=tuple(draw.choices(range(VOCAB), k=draw.randint(1, 30))),
            max_tokens=draw.randint(longest_output // 2, longest_output),
            sampling=Sampling(VOCAB, seed=draw.getrandbits(64), top_logprobs=3, **STYLES[number % len(STYLES)]),
            min_tokens=draw.randint(longest_output // 4, longest_output // 2),
            stop_token_ids=frozenset(draw.choice([(), range(0, VOCAB, 4)])),
            speculate=True,
        )
        for number in range(count)
    ]


def scripted(history, wrong_share, doubt_share=0):
    outputs = {Key(b"", number): output for number, output in history.outputs.items()}
    return ScriptedDrafter(outputs, wrong_share, doubt_share)


@pytest.fixture(scope="module")
def model(tiny):
    return decoder_of(tiny, CpuKernels(2))


@pytest.fixture(scope="module")
def rounded(tiny):
    """A draft model that mostly agrees."""
    return decoder_of(tiny, CpuKernels(1, quantize="int8"))


@pytest.mark.parametrize("kind", ["lookup", "draft model", "often right", "always wrong"])
@pytest.mark.parametrize("seed", range(6))
def test_no_drafter_changes_a_bit_alone_in_a_crowd_preempted_or_resumed(model, rounded, kind, seed):
    draw = random.Random(seed)
    requests = random_requests(draw, count=12, longest_output=60)
    plain = run_to_end(engine_of(model), requests)
    drafters = {"lookup": Lookup(), "draft model": rounded, "often right": scripted(plain, 0.2, 0.5)}
    schedule = {"slots": (1, 5, 12)[seed % 3], "blocks": 8, "swap": seed // 3 * 8, "depth": 1 + seed % 2}
    engine = engine_of(model, drafters.get(kind) or scripted(plain, 1), padded=seed % 2, **schedule)
    cuts = [draw.choice([0, len(plain.outputs[number]) // 2]) for number in range(len(requests))]
    resumed = [replace(each, output=tuple(plain.outputs[each.key.id][: cuts[each.key.id]])) for each in requests]
    branches = count_branches(engine)

    drafted = run_to_end(engine, resumed)

    assert drafted.outputs == plain.outputs
    assert drafted.logprobs == {number: own[cuts[number] :] for number, own in plain.logprobs.items()}
    assert bool(drafted.preempted) == (schedule["slots"] > 1)
    assert engine.totals.drafted_tokens > engine.totals.accepted_tokens
    assert (engine.totals.accepted_tokens == 0) == (kind == "always wrong")
    assert 0 < branches["won"] < branches["sent"] or kind != "often right"


def test_a_draft_model_draws_with_the_targets_noise(model):
    requests = [each for each in random_requests(random.Random(0), 18, 60) if each.key.id % len(STYLES) in (1, 2)]
    engine = engine_of(model, drafter=model, slots=3)

    run_to_end(engine, requests)

    assert engine.totals.accepted_tokens == engine.totals.drafted_tokens > 50


@pytest.mark.parametrize(
    ("family", "changes", "kv_dtype"),
    [
        ("gemma3_text", {}, torch.int8),
        ("phi3", {"original_max_position_embeddings": 40}, None),
        ("gemma4_text", UNEQUAL_POOLS, torch.int8),
    ],
    ids=["two groups in 8 bits", "LongRoPE", "shared keys in pools of two sizes"],
)
def test_branches_keep_the_bits_in_every_kind_of_cache(tmp_path, family, changes, kv_dtype):
    save_model(tmp_path, family, **TYPICAL[family] | changes)
    model, requests = decoder_of(tmp_path, CpuKernels(1, kv_dtype=kv_dtype)), random_requests(random.Random(0), 18, 60)
    plain = run_to_end(engine_of(model), requests)
    engine = engine_of(model, scripted(plain, 0.1, doubt_share=1), slots=3)
    branches = count_branches(engine)

    drafted = run_to_end(engine, requests)

    assert (drafted.outputs, drafted.logprobs) == (plain.outputs, plain.logprobs)
    assert 10 < branches["won"] < branches["sent"] - 10


@pytest.mark.parametrize(
    "family", ["mistral", "gemma4_unified_text", "gpt_oss", "ministral3", "olmo2", "olmo3", "glm4_moe"]
)
def test_drafts_change_nothing_past_a_sliding_window(tmp_path, family):
    save_model(tmp_path, family, **TYPICAL[family] | {"sliding_window": 9})
    model, requests = decoder_of(tmp_path, CpuKernels(2)), random_requests(random.Random(0), 4, 60)
    plain = run_to_end(engine_of(model), requests)

    drafted = run_to_end(engine_of(model, scripted(plain, 0.1), slots=2), requests)

    assert drafted.count < plain.count / 3
    assert (drafted.outputs, drafted.logprobs) == (plain.outputs, plain.logprobs)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_a_recurrent_or_windowed_draft_model_that_equals_its_target_is_always_right(tmp_path, family):
    """A single wrong guess would show that it had read a wrong key or state."""
    save_model(tmp_path, family, **TYPICAL[family])
    model = decoder_of(tmp_path, CpuKernels(1))
    requests = [each for each in random_requests(random.Random(0), 18, 90) if each.key.id % len(STYLES) in (1, 2)]
    engine = engine_of(model, drafter=model, slots=3, budget=12)

    run_to_end(engine, requests)

    assert engine.totals.accepted_tokens == engine.totals.drafted_tokens > 50


def test_the_reference_back_end_checks_drafts(tmp_path):
    save_model(tmp_path, "qwen3_5_text", **DELTA_NET)
    model, requests = decoder_of(tmp_path, ReferenceKernels()), random_requests(random.Random(0), 6, 24)
    plain = run_to_end(engine_of(model), requests)
    engine = engine_of(model, scripted(plain, 0.2), slots=3)

    assert run_to_end(engine, requests).outputs == plain.outputs
    assert engine.totals.accepted_tokens > 10


@pytest.mark.skipif(HAS_GPU, reason="the stand-in needs Triton's interpreter")
@pytest.mark.parametrize(("exact", "recurrent"), [(False, False), (True, False), (True, True)])
def test_triton_checks_drafts_in_graphs(tmp_path, exact, recurrent):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
    if recurrent:
        save_model(tmp_path, "qwen3_5_text", **DELTA_NET, **shape)
    else:
        save_llama(tmp_path, num_hidden_layers=1, **shape)
    sampling = Sampling(VOCAB, top_logprobs=1, temperature=0.7, frequency_penalty=0.5, logit_bias=FEW)
    requests = [Request(Key(b"", 0), tuple(range(9)), 20, sampling, speculate=True)]
    with fake_cuda(multiprocessors=1) as gpu:
        model = decoder_of(tmp_path, CudaKernels(CUDA, exact=exact, graphs=True))
        plain = run_to_end(engine_of(model, budget=4, blocks=2, depth=2, padded=True), requests)
        engine = engine_of(model, scripted(plain, 0.3, 0.7), budget=4, blocks=2, depth=2, padded=True)
        branches = count_branches(engine)
        gpu.history.clear()
        drafted = run_to_end(engine, requests)
        kinds = [event["what"] for event in gpu.history]

    assert 4 < engine.totals.accepted_tokens < engine.totals.drafted_tokens
    assert branches["sent"] == 0 if recurrent else branches["won"] > 0
    assert kinds.count("replay") > kinds.count("capture")
    assert drafted.outputs == plain.outputs
    if exact:
        assert drafted.logprobs == plain.logprobs
    else:
        got, expected = ([each.logprob for each in history.logprobs[0]] for history in (drafted, plain))
        assert got == pytest.approx(expected, abs=0.02)
