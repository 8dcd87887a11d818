"""Adapters that change the embedding or the head, in every form in which PEFT saves them."""

import random
from dataclasses import replace
from functools import cache

import fake_model
import pytest
import torch
from adapters import save_adapter, save_table_adapter
from checkpoints import edit_json, save_llama, save_model
from fake_model import run_to_end
from families import TYPICAL
from kernel_backends import HAS_GPU, backend
from model_oracle import engine_of, largest_gap, load
from safetensors.torch import load_file
from thread_ranks import on_ranks

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.interface import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.selftest.speculation import ScriptedDrafter
from ropeway.worker.ranks import ALONE
from ropeway.worker.scheduling.sequence import Key, Request, Sampling, Scoring

BOTH = ["embed_tokens", "lm_head"]
GROWN = 261
FORMS = {
    "lora on the head": {"target_modules": ["q_proj", "lm_head"]},
    "lora on the embedding": {"target_modules": ["embed_tokens"], "r": 20, "use_rslora": True},
    "lora on both, grown": {"target_modules": BOTH, "vocab_size": GROWN},
    "lora tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "alpha_pattern": {"lm_head": 3}},
    "both copied, grown": {"modules_to_save": BOTH, "vocab_size": GROWN},
    "both copied, shrunk": {"modules_to_save": BOTH, "vocab_size": 256},
    "embedding copied": {"modules_to_save": ["embed_tokens"]},
    "embedding copied, grown": {"modules_to_save": ["embed_tokens"], "vocab_size": GROWN},
    "head copied": {"modules_to_save": ["lm_head"]},
    "copies tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "lora and a copy, grown": {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"], "vocab_size": GROWN},
    "only grown": {"vocab_size": GROWN},
    "tokens": {"trainable_token_indices": [200, 3]},
    "tokens, grown": {"trainable_token_indices": [260, 3, 258], "vocab_size": GROWN},
    "tokens of each": {"trainable_token_indices": {"embed_tokens": [3, 200], "lm_head": [4]}},
    "tokens and lora": {"trainable_token_indices": [3, 200], "target_modules": ["lm_head"]},
}
VARIED = ["lora on both, grown", "both copied, grown", "both copied, shrunk", "tokens, grown", "lora on the embedding"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A function that gives the model's folder, an adapter's folder, and PEFT's model."""

    @cache
    def base(tied):
        folder = tmp_path_factory.mktemp("model")
        save_llama(folder, tie_word_embeddings=tied, num_hidden_layers=1)
        return folder

    @cache
    def saved(form, tied=False):
        return base(tied), base(tied) / form, save_table_adapter(base(tied) / form, base(tied), **FORMS[form])

    return saved


def gap(folder, adapter, oracle, kernels, ranks=ALONE, steps=3):
    """The prompt has the last tokens, and those that some forms train. They are also scored."""
    engine, vocab = engine_of(folder, kernels, budget=5, ranks=ranks, adapters=[adapter]), oracle.config.vocab_size
    [adapter] = engine.adapters
    prompt = [7, vocab - 1, 3, 200, 4, vocab - 2, vocab - 3]
    scored = Request(Key(b"", 0), tuple(prompt), 1, Sampling(vocab), scoring=Scoring(1), adapter=adapter)
    scores = [each.logprob for each in run_to_end(engine, [scored]).scores[0].values()]
    expected = oracle(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]

    assert adapter.vocab_size == vocab
    return max(largest_gap(engine, oracle, prompt, steps, adapter), (torch.tensor(scores) - expected).abs().max())


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("form", FORMS)
def test_an_adapter_of_the_embedding_or_the_head_matches_peft(saved, form, tied):
    assert gap(*saved(form, tied), ReferenceKernels()) <= 2e-5
    assert gap(*saved(form, tied), CpuKernels(2)) <= 5e-3


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "granite"])
def test_a_family_that_names_or_scales_its_tables_differently_matches_peft(tmp_path, family):
    save_model(tmp_path, family, **TYPICAL.get(family, {}))
    both = ["wte" if family == "gpt2" else "embed_tokens", "lm_head"]
    for number, settings in enumerate(
        [{"target_modules": both}, {"modules_to_save": both, "target_modules": "all-linear"}]
    ):
        oracle = save_table_adapter(tmp_path / str(number), tmp_path, 270, **settings)

        assert gap(tmp_path, tmp_path / str(number), oracle, ReferenceKernels()) <= 5e-5


def test_triton_matches_peft(saved):
    kernels = backend("triton-fast")

    assert gap(*saved("lora and a copy, grown"), kernels, steps=2) <= 16 * torch.finfo(kernels.dtype).eps


def crowd_of(adapters, count):
    """The prompts share their start, and end with their adapter's last token. Penalties and biases reach that too."""
    draw, requests = random.Random(0), []
    for n in range(count):
        adapter = [None, *adapters][n % (len(adapters) + 1)]
        vocab = adapter.vocab_size if adapter else 258
        sampling = Sampling(vocab, n, 1.0, top_logprobs=3)
        if n % 4 == 1:
            sampling = replace(sampling, frequency_penalty=0.3, logit_bias={vocab - 1: 6.0})
        prompt, scoring = (*range(draw.randrange(17, 50)), vocab - 1), Scoring(15) if n % 5 == 0 else None
        length = draw.randrange(10, 40)
        requests.append(Request(Key(b"", n), prompt, length, sampling, scoring=scoring, adapter=adapter))
    return requests


def bits(history):
    assert not history.failed
    return history.outputs, history.logprobs, history.scores


def test_company_chunks_cache_hits_preemption_and_paging_change_no_bit(saved):
    folder, folders = saved(VARIED[0])[0], [saved(form)[1] for form in VARIED]
    alone = engine_of(folder, CpuKernels(1), budget=64, adapters=folders, prefix_cache=False)
    crowd = engine_of(folder, CpuKernels(2), 12, 41, blocks=12, adapters=folders, room=2)
    requests = crowd_of(alone.adapters, 30)

    wanted, got = run_to_end(alone, requests), run_to_end(crowd, requests)
    plain = run_to_end(engine_of(folder, CpuKernels(1), budget=64), requests[::6])

    assert got.preempted
    assert crowd.runner.adapters.page_ins > len(folders)
    assert any(GROWN - 1 in output for output in got.outputs.values()), "an added token was sampled"
    assert bits(got) == bits(wanted)
    assert plain.logprobs == {n: got.logprobs[n] for n in plain.logprobs}, "a worker with no adapters agrees"


def test_drafts_change_no_bit(saved):
    folder, flags = saved(VARIED[0])[0], tuple(f"a{n}={saved(form)[1]}" for n, form in enumerate(VARIED))
    worker = load(folder, lora=flags, speculation="lookup", kernel_check=False)
    digests = worker.adapters.take_news().adapters.digests
    requests = crowd_of([worker.adapters.take(Key(b"", 0), digests[name]) for name in sorted(digests)], 6)
    wanted = run_to_end(worker.engine, requests)
    outputs = {each.key: wanted.outputs[each.key.id] for each in requests}
    runner = worker.engine.runner
    engine = fake_model.engine_of(runner.limits, runner, ScriptedDrafter(outputs, wrong_share=0.2))

    got = run_to_end(engine, [replace(each, speculate=True) for each in requests])

    assert 0 < engine.totals.accepted_tokens < engine.totals.drafted_tokens
    assert GROWN - 1 in got.outputs[1], "an added token was among the drafts"
    assert bits(got) == bits(wanted)


@pytest.mark.parametrize(("size", "tied", "quantize"), [(2, False, None), (4, True, "int8")])
def test_several_ranks_give_the_bits_of_one(saved, size, tied, quantize):
    folder, folders = saved(VARIED[0], tied)[0], [saved(form, tied)[1] for form in VARIED]

    def run(ranks):
        engine = engine_of(folder, CpuKernels(1, quantize=quantize), 6, 64, ranks=ranks, adapters=folders)
        return bits(run_to_end(engine, [replace(each, max_tokens=4) for each in crowd_of(engine.adapters, 6)]))

    assert on_ranks(size, run) == [run(ALONE)] * size


@pytest.mark.skipif(HAS_GPU, reason="gloo takes tensors of the host")
def test_exact_triton_gives_the_same_bits_alone_and_in_company_on_two_ranks(saved):
    folder, folders = saved(VARIED[0])[0], [saved(form)[1] for form in VARIED[:2]]

    def run(ranks):
        engine = engine_of(folder, backend("triton"), 3 if ranks.size > 1 else 1, ranks=ranks, adapters=folders)
        requests = [
            replace(each, prompt=each.prompt[-2:], max_tokens=1, scoring=None) for each in crowd_of(engine.adapters, 3)
        ]
        return bits(run_to_end(engine, requests))

    assert on_ranks(2, run, one_at_a_time=True) == [run(ALONE)] * 2


def test_only_a_batch_with_such_an_adapter_runs_the_heads_kernels(saved, monkeypatch):
    folder = saved(VARIED[0])[0]
    engine = engine_of(folder, CpuKernels(1), 2, adapters=[saved(form)[1] for form in (VARIED[0], VARIED[-1])])
    plain = Request(Key(b"", 0), (1, 2), 3, Sampling(258), scoring=Scoring(1))
    for method in ("replace_logits", "pad"):
        monkeypatch.setattr(CpuKernels, method, None)

    assert run_to_end(engine, [replace(plain, adapter=engine.adapters[1])]).outputs[0]
    monkeypatch.setattr(CpuKernels, "adapt_embeddings", None)
    assert run_to_end(engine, [replace(plain, prompt=(1, 2, 3))]).outputs[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_tables_that_were_saved_unchanged_cost_nothing_and_change_no_digest(saved, tmp_path, tied, dtype):
    folder = saved("tokens", tied)[0]
    for name, embeddings in {"with": True, "without": False}.items():
        save_table_adapter(tmp_path / name, folder, dtype=dtype, embeddings=embeddings)

    engine = engine_of(folder, CpuKernels(1, quantize="int4"), adapters=[tmp_path / "with", tmp_path / "without"])

    assert "base_model.model.lm_head.weight" in load_file(tmp_path / "with" / "adapter_model.safetensors")
    assert engine.adapters[0] == engine.adapters[1]


def test_the_digest_tells_every_form_apart_and_only_added_rows_take_room(saved, tmp_path):
    folder = saved("tokens")[0]
    save_table_adapter(tmp_path, folder)

    plain, *adapters = engine_of(
        folder, CpuKernels(1), adapters=[tmp_path, *(saved(form)[1] for form in FORMS)]
    ).adapters
    by_form = dict(zip(FORMS, adapters, strict=True))
    del by_form["copies tied"]  # The model's tables are not tied, so it is another form's twin.

    assert len({adapter.digest for adapter in (plain, *by_form.values())}) == 1 + len(by_form)
    assert by_form["only grown"].size - plain.size <= 2 * 16 * (64 + 2), "one panel for each table"


def test_added_tokens_whose_rows_were_not_saved_are_refused_with_what_to_do(saved, tmp_path):
    folder = saved("tokens")[0]
    save_table_adapter(tmp_path, folder, GROWN, target_modules=["lm_head"])

    with pytest.raises(UnsupportedError, match=r"adds 3 tokens .* lacks their rows of embed_tokens.*modules_to_save"):
        engine_of(folder, ReferenceKernels(), adapters=[tmp_path])


@pytest.mark.parametrize("indices", [None, [3], [3, 3], [3, -1], [3, 1 << 30], {"embed_tokens": "3"}], ids=str)
def test_trained_tokens_that_do_not_match_their_rows_are_refused(saved, tmp_path, indices):
    folder = saved("tokens")[0]
    save_table_adapter(tmp_path, folder, **FORMS["tokens"])
    edit_json(tmp_path / "adapter_config.json", trainable_token_indices=indices)

    with pytest.raises(UnsupportedError, match=r"trainable_token_indices|tokens; the most is"):
        engine_of(folder, ReferenceKernels(), adapters=[tmp_path])


def test_the_tables_of_another_model_are_refused(saved, tmp_path):
    save_adapter(tmp_path / "adapter", save_llama(tmp_path, hidden_size=32), target_modules=["lm_head"])

    with pytest.raises(UnsupportedError, match=r"\[258, 32\].* for another model"):
        engine_of(saved("tokens")[0], ReferenceKernels(), adapters=[tmp_path / "adapter"])


def test_an_adapter_that_comes_later_has_room_for_added_tokens_up_to_a_limit(saved, tmp_path, monkeypatch, caplog):
    watchers = []
    monkeypatch.setattr("ropeway.worker.adapters.watcher.Watcher.start", lambda self: watchers.append(self))
    folder, adapter, oracle = saved("both copied, grown")
    save_table_adapter(tmp_path / "many", folder, 258 + 1025)
    (tmp_path / "list").touch()
    worker = load(folder, lora_file=tmp_path / "list", max_loras=20)

    (tmp_path / "list").write_text(f'few = "{adapter}"\nmany = "many"')
    for _ in range(3):
        watchers[0].poll()
    worker.adapters.refresh(live=())
    [digest] = worker.adapters.take_news().adapters.digests.values()

    assert largest_gap(worker.engine, oracle, [1, 260], adapter=worker.adapters.take(Key(b"", 0), digest)) <= 5e-3
    assert "many is not served: it adds more tokens than the sampler has room for: restart" in caplog.text
