"""Both forms of the split, for every family and format. The ranks are threads, and the collectives are gloo's."""

import random
from copy import deepcopy
from dataclasses import replace

import pytest
import quantizers
import torch
from adapters import save_adapter
from checkpoints import edit_json, edit_weights, save_model
from fake_model import run_to_end
from families import TYPICAL
from kernel_backends import HAS_GPU, backend
from model_oracle import engine_of, largest_gap
from thread_ranks import on_ranks
from transformers import AutoModelForCausalLM

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.interface import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import FAMILIES, parse_config, read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.split import can_split_inputs, check_size
from ropeway.worker.ranks import ALONE
from ropeway.worker.scheduling.sequence import Request, Sampling, Scoring

_DRAW = random.Random(0)
REQUESTS = [
    Request(
        (b"", number),
        tuple(_DRAW.choices(range(256), k=length)),
        3,
        Sampling(258, temperature=1.0, top_logprobs=20, seed=number),
        scoring=Scoring(1) if number == 0 else None,
    )
    for number, length in enumerate([5, 30])
]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}  # Two ranks get whole groups.
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 256, "head_dim": 64}
needs_the_interpreter = pytest.mark.skipif(HAS_GPU, reason="gloo takes tensors of the host")


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    """Every family has fewer KV heads than four ranks, but for GPT-2. Each has an adapter too."""
    folder, settings = tmp_path_factory.mktemp(request.param), deepcopy(TYPICAL.get(request.param, {}))
    if "linear_num_key_heads" in settings:
        settings |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    oracle = save_model(folder, request.param, **settings)
    return folder, save_adapter(folder / "adapter", oracle)


def bits(folder, ranks=ALONE, adapters=(), **formats):
    """The second request has the adapter, if there is one."""
    engine = engine_of(folder, CpuKernels(1, **formats), slots=2, budget=24, ranks=ranks, adapters=adapters)
    history = run_to_end(engine, [REQUESTS[0], replace(REQUESTS[1], adapter=next(iter(engine.adapters), None))])
    assert not history.failed
    return history.outputs, history.logprobs, history.scores


def assert_same_bits(folder, size, **options):
    assert on_ranks(size, lambda ranks: bits(folder, ranks, **options)) == [bits(folder, **options)] * size


def summed_gap(folder, oracle, size, kernels=ReferenceKernels, adapters=(), **options):
    """The reference and a GPU without --exact take the form in which ranks add up their results."""

    def gap(ranks):
        engine = engine_of(folder, kernels(), budget=24, ranks=ranks, adapters=adapters)
        return largest_gap(
            engine, oracle, **{"prompt": 30, "steps": 2} | options, adapter=next(iter(engine.adapters), None)
        )

    return max(on_ranks(size, gap, one_at_a_time=True))


def test_two_ranks_give_the_bits_of_one_with_and_without_an_adapter(saved):
    assert_same_bits(saved[0], 2, adapters=[saved[0] / "adapter"])


@pytest.mark.parametrize(
    "saved", ["qwen2", "gpt2", "granitemoeshared", "phi3", "qwen3_5_moe_text", "olmo3"], indirect=True
)
def test_four_ranks_give_the_bits_of_one_in_int4_with_an_int8_cache(saved):
    assert_same_bits(saved[0], 4, adapters=[saved[0] / "adapter"], quantize="int4", kv_dtype=torch.int8)


def test_four_ranks_that_sum_match_peft_on_the_reference(saved):
    assert summed_gap(*saved, 4, adapters=[saved[0] / "adapter"]) <= 5e-5


@pytest.mark.parametrize("quantize", ["int8", "int4", "fp8"])
def test_quantising_a_part_gives_the_bits_of_quantising_the_whole(tmp_path, quantize):
    """The stacked MLP has so many rows that int4 looks at only a sample of them."""
    save_model(tmp_path, "llama", intermediate_size=1100, num_hidden_layers=1, mlp_bias=True)

    assert_same_bits(tmp_path, 4, quantize=quantize)


@pytest.mark.parametrize(
    ("format", "family", "settings"),
    [
        *((format, "llama", {}) for format in quantizers.FORMATS),
        ("awq", "qwen3_moe", EXPERTS),
        ("gptq, desc_act", "qwen3_moe", EXPERTS),
        ("gptq", "phi3", {"pad_token_id": 0, "partial_rotary_factor": 0.5}),
    ],
    ids=str,
)
def test_a_quantised_checkpoint_is_split_in_both_forms(tmp_path, format, family, settings):
    folder, floats = tmp_path / "quantized", tmp_path / "floats"
    save_model(folder, family, **WIDE | settings)
    quantizers.quantize_checkpoint(folder, floats, *quantizers.FORMATS[format](), ())

    assert_same_bits(folder, 4)
    assert can_split_inputs(read_config(folder), 2) == ("desc_act" not in format)
    assert summed_gap(folder, AutoModelForCausalLM.from_pretrained(floats, dtype=torch.float32), 2) <= 2e-4


def test_activation_order_that_the_config_hides_is_refused(tmp_path):
    save_model(tmp_path, "llama", **WIDE)
    quantizers.quantize_checkpoint(tmp_path, tmp_path / "floats", *quantizers.gptq(64, desc_act=True), ())
    edit_json(tmp_path / "config.json", quantization_config=quantizers.gptq(64)[1])

    with pytest.raises(UnsupportedError, match=r"o_proj is stored in activation order.*--exact"):
        on_ranks(2, lambda ranks: engine_of(tmp_path, ReferenceKernels(), ranks=ranks))


@needs_the_interpreter
@pytest.mark.parametrize("family", ["qwen2", "granitemoeshared"])
def test_the_form_of_a_gpu_matches_peft_in_triton(tmp_path, family):
    settings = TYPICAL[family] | {"num_hidden_layers": 1, "num_experts_per_tok": 5}
    oracle = save_adapter(tmp_path / "adapter", save_model(tmp_path, family, **settings))

    gap = summed_gap(tmp_path, oracle, 2, lambda: backend("triton-fast"), [tmp_path / "adapter"], prompt=5)

    assert gap <= 16 * torch.finfo(torch.float16).eps


@needs_the_interpreter
def test_exact_triton_gives_the_bits_of_one_rank(tmp_path):
    save_model(tmp_path, "qwen3", num_hidden_layers=1, num_key_value_heads=1, head_dim=16)

    def logprobs(ranks):
        request = replace(REQUESTS[0], max_tokens=2, scoring=None)
        return run_to_end(engine_of(tmp_path, backend("triton"), ranks=ranks), [request]).logprobs

    assert on_ranks(2, logprobs, one_at_a_time=True) == [logprobs(ALONE)] * 2


def test_ranks_agree_that_a_tied_head_differs_though_only_one_holds_the_difference(tmp_path):
    save_model(tmp_path, "llama", tie_word_embeddings=True)

    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][200] *= 2

    edit_weights(tmp_path, add_head)

    assert_same_bits(tmp_path, 2)


@pytest.mark.parametrize("size", [2, 4])
def test_each_rank_holds_and_hashes_its_share_and_the_digest_is_the_same(tmp_path, size):
    sizes = WIDE | {"num_hidden_layers": 4, "num_key_value_heads": 4, "vocab_size": 1024}
    save_model(tmp_path, "qwen3_moe", **sizes | EXPERTS, mlp_only_layers=[0])

    def load(ranks):
        kernels, stored, held = CpuKernels(1), Safetensors(tmp_path, ranks), []
        take = kernels._weights.take
        kernels._weights.take = lambda *arguments: held.append(take(*arguments)) or held[-1]
        Decoder(read_config(tmp_path), stored, kernels, ranks=ranks)
        hashed = sum(stored.read(name, *entry[1]).nbytes for name, entry in stored._tensors_read.items())
        return sum(each.nbytes for each in held), hashed, stored.digest()

    whole, whole_hashed, digest = load(ALONE)
    for held, hashed, own_digest in on_ranks(size, load):
        assert held == pytest.approx(whole / size, rel=0.03)
        assert hashed <= whole_hashed / size + 2 * 1024 * 256, "its share, and at most the largest tensor more"
        assert own_digest == digest


@pytest.mark.parametrize(
    ("settings", "size", "message"),
    [
        ({"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576}, 2, r"heads, 9.* are: 1, 3$"),
        ({"num_attention_heads": 12, "num_key_value_heads": 4}, 6, r"4 KV heads.* are: 1, 2, 4, 12$"),
        ({"intermediate_size": 1002}, 4, r"intermediate size, 1002.* are: 1, 2$"),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(settings, size, message):
    usual = {"vocab_size": 9, "hidden_size": 768, "intermediate_size": 1536, "num_attention_heads": 8}
    config = parse_config(usual | {"model_type": "llama", "num_hidden_layers": 1} | settings)

    with pytest.raises(UnsupportedError, match=message):
        check_size(config, size)
