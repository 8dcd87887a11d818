"""How `ropeway serve` divides GPUs, cores and memory among several models."""

import json
import random
from collections import Counter
from itertools import chain

import click
import pytest

from ropeway.supervision.devices import Demand, share_machine
from ropeway.worker.settings import GIB, WorkerSettings

# Llama 3.2 1B and Llama 3.1 8B and 70B, whose weights take 2.3, 15 and 131 GiB.
_SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "tie_word_embeddings"
SHAPES = {"1b": (16, 2048, 8192, 32, True), "8b": (32, 4096, 14_336, 32, False), "70b": (80, 8192, 28_672, 64, False)}
BERT_BASE = dict(zip(_SIZES, (12, 768, 3072, 12, False), strict=True))  # Its weights take 0.4 GiB in float32.
BERT_BASE |= {"model_type": "bert", "vocab_size": 30_522, "max_position_embeddings": 512}


@pytest.fixture
def share(tmp_path, monkeypatch):
    for name, sizes in SHAPES.items():
        config = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 99}
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | dict(zip(_SIZES, sizes, strict=True))))

    classifier = json.loads((tmp_path / "1b/config.json").read_text())
    classifier["architectures"] = ["LlamaForSequenceClassification"]
    for name, config in {"encoder": BERT_BASE, "classifier": classifier}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def share(*models, gpus=0, gpu_gib=80, cores=16, host_gib=64):
        """A model is a shape, or a shape and its flags."""
        monkeypatch.setattr("ropeway.supervision.devices.gpu_bytes", lambda: [gpu_gib * GIB] * gpus)
        monkeypatch.setattr("ropeway.worker.host.cores", lambda: cores)
        monkeypatch.setattr("ropeway.worker.host.free_memory", lambda: host_gib * GIB)
        demands = []
        for index, model in enumerate(models):
            shape, flags = (model, {}) if isinstance(model, str) else (model[0], dict(model[1]))
            workers = flags.pop("workers", None)
            demands.append(Demand(f"m{index}", tmp_path / shape, WorkerSettings(**flags), workers))
        return share_machine(demands)

    return share


def gpus_of(worker):
    first = int(worker.device.removeprefix("cuda:"))
    return list(range(first, first + worker.tensor_parallel_size))


def gpus_by_model(models):
    return [sorted(chain.from_iterable(map(gpus_of, workers))) for workers in models]


def test_a_lone_model_has_the_whole_machine(share):
    [workers] = share("8b", gpus=2)

    assert workers == [WorkerSettings(device="cuda:0"), WorkerSettings(device="cuda:1")]


def test_gpus_are_dealt_out_and_each_is_one_workers_own(share):
    models = share("1b", "8b", ("70b", {"tensor_parallel_size": 4}), gpus=8)

    assert gpus_by_model(models) == [[5, 6], [4, 7], [0, 1, 2, 3]]
    assert {worker.gpu_memory_gib for worker in chain(*models)} == {None}


def test_a_models_own_device_and_workers_are_kept_and_the_others_take_the_rest(share):
    models = share("8b", ("1b", {"device": "cuda:1"}), ("1b", {"workers": 2}), gpus=6)

    assert gpus_by_model(models) == [[0, 4, 5], [1], [2, 3]]


def test_with_too_few_gpus_the_small_models_share_one(share):
    assert gpus_by_model(share("1b", "8b", "1b", gpus=2)) == [[1], [0], [1]]


def test_models_on_one_gpu_get_their_weights_and_equal_room_for_the_rest(share):
    [small], [large] = share("1b", "8b", gpus=1, gpu_gib=24)

    assert small.gpu_memory_gib + large.gpu_memory_gib == pytest.approx(24)
    assert 0.9 * small.gpu_memory_gib - 2.3 == pytest.approx(0.9 * large.gpu_memory_gib - 14.96, abs=0.01)


def test_an_encoder_gets_no_room_for_a_cache_but_a_decoder_that_scores_does(share):
    [encoder], [classifier], [generator] = share("encoder", "classifier", "1b", gpus=1)

    assert 1.4 / 0.9 < encoder.gpu_memory_gib < 2
    assert classifier.gpu_memory_gib == generator.gpu_memory_gib == pytest.approx((80 - encoder.gpu_memory_gib) / 2)
    assert share("encoder", "encoder", gpus=1) == [[encoder], [encoder]]


def test_a_chosen_share_or_cache_comes_out_of_the_others_room(share):
    [chosen], [other] = share(("1b", {"gpu_memory_gib": 10}), "1b", gpus=1)
    assert (chosen.gpu_memory_gib, other.gpu_memory_gib) == (10, 70)

    [cached], [other] = share(("1b", {"kv_cache_tokens": 45 << 15}), "1b", gpus=1)  # A token takes 32 KiB.
    assert cached.gpu_memory_gib - other.gpu_memory_gib == pytest.approx(45 / 0.9)


def test_workers_on_a_cpu_divide_the_cores_and_memory_that_the_others_leave(share):
    cpu = {"device": "cpu"}
    _, [fixed], small, [large] = share(
        "1b", ("1b", cpu | {"threads": 3}), ("1b", cpu | {"workers": 2}), ("8b", cpu), gpus=1
    )

    assert [each.threads for each in (fixed, *small, large)] == [3, 4, 4, 4]
    assert large.host_memory_gib - fixed.host_memory_gib == pytest.approx(14.96 - 2.3, abs=0.01)


@pytest.mark.parametrize(
    ("models", "machine", "message"),
    [
        (["8b", "8b"], {"gpus": 1, "gpu_gib": 24}, r"cuda:0 has 24.0 GiB .* m0 about 17.7 GiB, m1 about 17.7 GiB"),
        (["1b", "70b"], {}, "the host has 64.0 GiB .* m1 about 131.9 GiB.* host-memory-gib"),
        (["1b", ("1b", {"workers": 3})], {"gpus": 2}, "m1: --workers is 3, but each needs a GPU, and there are 2"),
        (["1b", ("1b", {"device": "cuda:2"})], {"gpus": 2}, "m1: --device is cuda:2, but there are 2 GPUs"),
        ([("1b", {"device": "cuda"}), "1b"], {}, "m0: --device is cuda, but there are 0 GPUs"),
        (["1b", ("70b", {"tensor_parallel_size": 4})], {"gpus": 2}, "m1: --tensor-parallel-size is 4, but there are 2"),
        (["1b", "absent"], {}, "m1: .*config.json"),
    ],
)
def test_models_that_cannot_fit_are_refused_with_the_cause(share, models, machine, message):
    with pytest.raises(click.ClickException, match=message):
        share(*models, **machine)


def test_no_memory_is_promised_twice_and_no_model_has_a_gpu_twice(share):
    draw = random.Random(0)
    for _ in range(100):
        gpus = draw.randint(4, 9)
        flags = [
            {"tensor_parallel_size": draw.choice([1, 2]), "workers": draw.choice([None, 1, 2])}
            | {"device": draw.choice(["auto", "auto", "cuda", "cuda:0"])}
            for _ in range(draw.randint(2, 4))
        ]

        models = share(*((draw.choice(["1b", "8b"]), each) for each in flags), gpus=gpus)

        promised = Counter()
        for worker in chain(*models):
            promised.update(dict.fromkeys(gpus_of(worker), worker.gpu_memory_gib or 80))
        assert max(promised.values()) <= 80.001
        assert promised.keys() <= set(range(gpus))
        assert sum(worker.host_memory_gib for worker in chain(*models)) == pytest.approx(64)
        for asked, workers, own in zip(flags, models, gpus_by_model(models), strict=True):
            assert len(own) == len(set(own))
            assert len(workers) == asked["workers"] if asked["workers"] else workers
