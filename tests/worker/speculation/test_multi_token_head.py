"""Qwen3.5's multi-token head guesses what transformers' does, and changes no answer."""

import logging
import random

import pytest
import torch
from checkpoints import add_multi_token_head, edit_weights, save_model
from fake_cuda import fake_cuda
from fake_gpu import CUDA
from fake_model import run_to_end
from families import TYPICAL
from kernel_backends import HAS_GPU
from model_oracle import drafting_engine, limits_of, load, runner_of
from quantizers import fp8_blocks, quantize_checkpoint
from transformers import modeling_layers

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.cuda.backend import CudaKernels
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.plan import Admission, NewBlock, Plan, Span, Swap
from ropeway.worker.scheduling.sequence import Key, Request, Sampling
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.speculation.head_drafter import HeadDrafter
from ropeway.worker.startup.kernel_check import traced_calls
from ropeway.worker.startup.preparation import prepare

VOCAB = 258
DENSE, MOE = "qwen3_5_text", "qwen3_5_moe_text"
CROWDED = {"max_num_seqs": 3, "max_num_batched_tokens": 14, "kv_cache_tokens": 304, "preemption": "swap"}


def save(folder, family=DENSE, **options):
    oracle = save_model(folder, family, **TYPICAL[family])
    add_multi_token_head(folder, **options)
    return oracle


@pytest.fixture(scope="module")
def imitated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imitated")
    save(folder, imitates=True)
    return folder


def prepared_from(folder, **settings):
    """The caches hold NaN, so that reading what was never written shows."""
    settings = {"kv_cache_tokens": 1024, "max_num_seqs": 4, "kernel_check": False} | settings
    prepared = prepare(folder, WorkerSettings("cpu", 1, **settings))
    for part in vars(prepared.runner.caches[-1]).values():
        if part is not None:
            part.fill_(torch.nan)
    return prepared


def requests_of(count, max_tokens, **sampling):
    """Their prompts share two blocks and the token after them, on which the head's last entry there depends."""
    draw = random.Random(0)
    shared = draw.choices(range(256), k=33)
    return [
        Request(
            Key(b"", number),
            prompt=(*shared, *draw.choices(range(256), k=draw.randint(1, 9))),
            max_tokens=max_tokens,
            sampling=Sampling(VOCAB, seed=number, top_logprobs=1, **sampling),
            speculate=True,
        )
        for number in range(count)
    ]


class Watched:
    """A runner that notes each guess's logits, with the committed tokens and the guesses that it follows."""

    def __init__(self, prepared, depth=1):
        self.guesses = []
        self.copies = []
        self._prepared = prepared
        self._chains = {}
        self.engine = drafting_engine(prepared, self, depth=depth)

    def launch(self, plan):
        self.copies += plan.copies
        return self._prepared.runner.launch(plan)

    def launch_guess(self, plan, first):
        self.copies += plan.copies
        runner = self._prepared.runner
        result = runner.launch_guess(plan, first)
        logits = self._prepared.model.logits(runner.head._outputs[list(plan.slots)])
        for sequence, token, row in zip(plan.sequences, result.tokens(), logits, strict=True):
            chain = () if first else self._chains[sequence]
            self.guesses.append((self.engine.scheduler._running[sequence].tokens_from(0), chain, row))
            self._chains[sequence] = (*chain, token)
        return result


def their_head(model):
    """transformers reads the checkpoint's tensors itself, once it is told what kind of layer they are."""
    if not hasattr(modeling_layers, "MtpModel") or not hasattr(modeling_layers.MtpModel, "forward_layer"):
        pytest.skip("this version of transformers has no multi-token head")
    model.config.num_mtp_layers = 1
    model.config.mtp_layer_types = ["full_attention"]
    return modeling_layers.MtpModel.from_pretrained(model).eval()


@torch.no_grad()
def their_logits(model, head, text, guesses):
    """Each later step reads the head's own output in place of the model's hidden state."""
    states = model.model(torch.tensor([text[:-1]])).last_hidden_state
    for step in range(len(guesses) + 1):
        tokens = torch.tensor([[*text[1:], *guesses[:step]]])
        positions = torch.arange(1, tokens.shape[1] + 1)[None]
        output = head.forward_layer(0, states, positions, None, input_ids=tokens)[:, -1:]
        states = torch.cat([states, output], dim=1)
    return model.lm_head(output)[0, 0]


@pytest.mark.parametrize("family", [DENSE, MOE])
def test_its_logits_match_transformers_after_chunks_drafts_hits_and_swap(tmp_path, family):
    model = save(tmp_path, family)
    head = their_head(model)
    watched = Watched(prepared_from(tmp_path, **CROWDED))

    # The noise outweighs the logits, so a random head is often right.
    history = run_to_end(watched.engine, requests_of(4, 120, temperature=3.0))

    totals = watched.engine.totals
    assert 0 < totals.accepted_tokens < totals.drafted_tokens
    assert max(history.cached.values()) == 32
    assert any(isinstance(copy, Swap) for copy in watched.copies)
    checked = watched.guesses[:: len(watched.guesses) // 30]
    assert {0, 1, 2} <= {len(guesses) for _, guesses, _ in checked}
    for text, guesses, ours in checked:
        # As for the model itself, the gap comes from rounding keys and values to float16.
        torch.testing.assert_close(ours, their_logits(model, head, text, guesses), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("sampling", "depth"), [({"temperature": 1.0}, 1), ({"temperature": 1.5, "top_k": 30, "top_p": 0.9}, 2)]
)
def test_a_head_that_knows_the_model_draws_its_tokens_and_changes_no_bit(imitated, sampling, depth):
    requests = requests_of(4, 120, **sampling)
    plain = run_to_end(drafting_engine(prepared_from(imitated, speculation="off")), requests)
    watched = Watched(prepared_from(imitated, **CROWDED), depth)

    history = run_to_end(watched.engine, requests)

    assert (history.outputs, history.logprobs) == (plain.outputs, plain.logprobs)
    assert history.preempted
    texts = [(*request.prompt, *plain.outputs[request.key.id]) for request in requests]
    for text, guesses, _ in watched.guesses:
        assert (*text, *guesses) in [each[: len(text) + len(guesses)] for each in texts]
    assert watched.engine.totals.accepted_tokens > 4 * 120 / 2


@pytest.mark.skipif(HAS_GPU, reason="the stand-in needs Triton's interpreter")
def test_triton_guesses_in_graphs_as_the_cpu_does(tmp_path):
    save(tmp_path)
    request = Request(Key(b"", 0), (5, 6, 7), 9, Sampling(VOCAB, seed=1, temperature=1.0))
    prefill = Plan.of(
        [Span(0, 0, request.prompt)], admitted=(Admission(0, request),), new_blocks=(NewBlock(0, 0, 0, 0),)
    )

    def guesses_of(kernels):
        model = Decoder(read_config(tmp_path), Safetensors(tmp_path), kernels, 16, head_weights=Safetensors(tmp_path))
        runner = runner_of(model, limits_of(model.config, budget=4, blocks=1, drafts=True), padded=True)
        runner.launch(prefill).tokens()
        results = [runner.launch_guess(Plan.of([Span(0, start)]), first=start == 2) for start in (2, 3, 4)]
        return [each.tokens() for each in results], [each.logprobs(0, 0).logprob for each in results]

    tokens, logprobs = guesses_of(CpuKernels(1))
    with fake_cuda(multiprocessors=1) as gpu:
        on_the_gpu = guesses_of(CudaKernels(CUDA, graphs=True))
        replays = sum(event["what"] == "replay" for event in gpu.history)

    assert on_the_gpu == (tokens, pytest.approx(logprobs, abs=0.02)), "activations are float16 there"
    assert replays == 3, "the second guess replays its sampling, and the third its forward pass too"


def test_copying_is_left_to_lookup_and_takes_no_more_iterations(tmp_path):
    save(tmp_path)
    requests = requests_of(1, 300, logit_bias={7: 100.0})
    alone = run_to_end(drafting_engine(prepared_from(tmp_path, speculation="lookup")), requests)
    watched = Watched(prepared_from(tmp_path))

    history = run_to_end(watched.engine, requests)

    assert history.count <= alone.count < 50
    assert all(len(text) < len(requests[0].prompt) + 20 for text, _, _ in watched.guesses)


def test_it_is_used_with_no_flag_and_is_no_part_of_the_fingerprint(imitated):
    workers = [load(imitated, speculation=each, max_num_seqs=2) for each in (None, "lookup", "off")]

    assert isinstance(workers[0].engine.scheduler._drafts.speculation._drafter, HeadDrafter)
    assert [worker.engine.runner.head is not None for worker in workers] == [True, False, False]
    assert len({worker.fingerprint for worker in workers}) == 1


def test_the_kernel_check_covers_a_head_that_a_quantised_checkpoint_leaves_in_floats(tmp_path):
    save(tmp_path / "model", imitates=True)
    quantize_checkpoint(tmp_path / "model", tmp_path / "floats", *fp8_blocks(32, 128), skip=["mtp."])
    with_head, without = (prepared_from(tmp_path / "model", speculation=each) for each in ("mtp", "lookup"))
    engine = drafting_engine(with_head)

    run_to_end(engine, requests_of(1, 60, temperature=1.0))

    assert engine.totals.accepted_tokens > 30
    calls = [{call.shape for call in traced_calls(each.model, each.runner.limits)} for each in (with_head, without)]
    assert "float weights, 128 inputs, 64 outputs" in calls[0] - calls[1]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda tensors: [tensors.pop(name) for name in list(tensors) if "mtp." in name], "no tensor mtp.fc.weight"),
        (lambda tensors: tensors.update({"mtp.norm.weight": torch.ones(3)}), "mtp.norm.weight has the shape [3]"),
    ],
    ids=["missing", "damaged"],
)
def test_a_checkpoint_whose_head_cannot_be_loaded_starts_with_lookup(tmp_path, caplog, damage, reason):
    save(tmp_path)
    edit_weights(tmp_path, damage)
    with caplog.at_level(logging.INFO):
        prepared = prepared_from(tmp_path)
    engine = drafting_engine(prepared)

    run_to_end(engine, requests_of(1, 60, logit_bias={7: 100.0}))

    assert reason in caplog.text
    assert len(prepared.runner.caches) == prepared.model.config.layers
    assert engine.totals.accepted_tokens > 30
