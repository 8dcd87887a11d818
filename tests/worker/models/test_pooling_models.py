"""Models that embed or score, against transformers and sentence-transformers on tiny checkpoints."""

import json
import shutil
from functools import cache

import pytest
import torch
from checkpoints import edit_json, edit_weights
from families import MULTIPLIERS, TYPICAL
from kernel_backends import backend
from pooling_checkpoints import (
    ENCODERS,
    PAD,
    load_pooling,
    run_packed,
    save_decoder_classifier,
    save_embedder,
    save_encoder,
    save_token_reranker,
)
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Dropout, LayerNorm, Normalize, Pooling
from transformers import AutoModelForCausalLM

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.protos.link import config_difference, config_digest
from ropeway.worker.startup.fingerprint import pooling_fingerprint

TEXTS = ["", "a", "Grüße aus 東京", "a <pad> within", "long " * 22]
REFERENCE = ReferenceKernels(kv_dtype=torch.float32)


@cache
def cpu(quantize=None):
    return backend("cpu", quantize=quantize)


def random_inputs(lengths=(1, 70, 17, 2, 33)):
    """One has the padding token within it, and one ends with it."""
    generator = torch.Generator().manual_seed(1)
    inputs = [torch.randint(256, [length], generator=generator).tolist() for length in lengths]
    inputs[1][5] = inputs[2][-1] = PAD
    return inputs


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, torch.as_tensor(expected).view(actual.shape), atol=tolerance, rtol=0)


def assert_embeds_like(oracle, folder, prompt=""):
    features = [oracle.preprocess([text], prompt=prompt) for text in TEXTS]
    model = load_pooling(folder, REFERENCE)
    skipped = 0 if model.pipeline.include_prompt else features[0]["prompt_length"]
    ours = run_packed(model, [each["input_ids"][0].tolist() for each in features], skipped=skipped)
    assert ours.shape[1] == model.pipeline.head.width
    assert_close(ours, oracle.encode(TEXTS, prompt=prompt, batch_size=1))


def assert_scores_like(oracle, folder, prompt=None):
    pairs = [("why?", text[:40]) for text in TEXTS]
    inputs = [oracle.preprocess([pair], prompt=prompt)["input_ids"][0].tolist() for pair in pairs]
    expected = oracle.predict(pairs, batch_size=1, activation_fn=torch.nn.Identity())
    assert_close(run_packed(load_pooling(folder, REFERENCE), inputs), expected)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in ENCODERS),
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
        ("bert", {"hidden_act": "relu", "hidden_size": 78, "num_attention_heads": 3}),  # TinyBERT's heads have 26 too.
        ("modernbert", {"hidden_size": 78, "num_attention_heads": 3}),
        ("modernbert", {"classifier_pooling": "mean", "hidden_activation": "silu", "classifier_activation": "silu"}),
        ("modernbert", dict.fromkeys(["norm_bias", "mlp_bias", "attention_bias", "classifier_bias"], True)),
    ],
)
@pytest.mark.parametrize("labels", [None, 3])
@torch.no_grad()
def test_an_encoder_matches_transformers(tmp_path, family, changes, labels):
    oracle, inputs = save_encoder(tmp_path, family, labels, **changes), random_inputs()
    firsts = [1, 30, 17, 1, 9] if family == "bert" else None

    expected = []
    for at, ids in enumerate(inputs):
        types = {"token_type_ids": (torch.arange(len(ids)) >= firsts[at]).long()[None]} if firsts else {}
        output = oracle(torch.tensor([ids]), **types)
        expected.append(output.logits[0] if labels else output.last_hidden_state[0].mean(0))

    for kernels in (REFERENCE, cpu()):
        assert_close(run_packed(load_pooling(tmp_path, kernels), inputs, firsts), torch.stack(expected))


def test_heads_whose_channels_cannot_be_rotated_in_pairs_are_refused(tmp_path):
    save_encoder(tmp_path, "modernbert")
    edit_json(tmp_path / "config.json", num_attention_heads=64)

    with pytest.raises(UnsupportedError, match=r"num_attention_heads is 64.*even"):
        load_pooling(tmp_path, REFERENCE)


def test_modernberts_first_published_config_means_the_same(tmp_path):
    save_encoder(tmp_path, "modernbert", global_rope_theta=5000.0, local_rope_theta=300.0)
    saved = run_packed(load_pooling(tmp_path, REFERENCE), random_inputs())
    thetas = {"global_rope_theta": 5000.0, "local_rope_theta": 300.0}
    edit_json(tmp_path / "config.json", rope_parameters=..., layer_types=..., global_attn_every_n_layers=2, **thetas)

    assert torch.equal(run_packed(load_pooling(tmp_path, REFERENCE), random_inputs()), saved)


@pytest.mark.parametrize(
    "family",
    ["llama", *(name for name in TYPICAL if not name.startswith(("granite", "qwen3_5_m", "gemma4", "glm", "olmo2")))],
)
@torch.no_grad()
def test_a_decoders_classifier_matches_transformers(tmp_path, family):
    oracle, inputs = save_decoder_classifier(tmp_path, family, 2, **TYPICAL.get(family, {})), random_inputs()
    expected = torch.cat([oracle(torch.tensor([ids])).logits for ids in inputs])

    assert_close(run_packed(load_pooling(tmp_path, REFERENCE), inputs), expected)


@pytest.mark.parametrize("mode", [*Pooling.POOLING_MODES, ("max", "cls", "mean")])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_each_pooling_mode_matches_sentence_transformers(tmp_path, mode, include_prompt):
    oracle = save_embedder(tmp_path, pooling=mode, include_prompt=include_prompt)

    assert_embeds_like(oracle, tmp_path, prompt="query: ")


@pytest.mark.parametrize(("family", "mode"), [("qwen3", "lasttoken"), ("llama", "weightedmean"), ("modernbert", "cls")])
def test_other_families_embed_as_sentence_transformers_does(tmp_path, family, mode):
    assert_embeds_like(save_embedder(tmp_path, family, mode, [Normalize()]), tmp_path)


def test_the_divisor_of_a_decoders_logits_is_not_applied_to_its_vectors(tmp_path):
    save_embedder(tmp_path, "granite", "lasttoken")
    edit_json(tmp_path / "config.json", **MULTIPLIERS)

    assert_embeds_like(SentenceTransformer(str(tmp_path), device="cpu"), tmp_path)


def test_the_modules_after_pooling_run_in_their_order(tmp_path):
    norm = LayerNorm(40)
    torch.nn.init.normal_(norm.norm.weight)
    after = [
        Dense(64, 48),
        Normalize(),
        Dropout(),
        Dense(48, 48, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        Dense(48, 40, activation_function=None, use_residual=True),
        norm,
    ]

    assert_embeds_like(save_embedder(tmp_path, after=after), tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3", {"tie_word_embeddings": True}), ("granite", MULTIPLIERS), ("llama", {"false_token": None})],
)
def test_a_causal_model_is_scored_by_its_logits(tmp_path, family, changes):
    assert_scores_like(save_token_reranker(tmp_path, family, **changes), tmp_path, prompt="Is it relevant?")


def test_a_scored_model_that_has_lost_its_untied_head_is_refused(tmp_path):
    save_token_reranker(tmp_path, "llama")
    assert not AutoModelForCausalLM.from_pretrained(tmp_path).config.tie_word_embeddings
    edit_weights(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))

    with pytest.raises(UnsupportedError, match="no tensor lm_head"):
        load_pooling(tmp_path, REFERENCE)


def test_a_cross_encoder_may_score_with_modules(tmp_path):
    modules = [*save_embedder(tmp_path / "body", "modernbert", "cls"), Dense(64, 64), LayerNorm(64)]
    last = Dense(64, 1, activation_function=None, module_output_name="scores")
    oracle = CrossEncoder(modules=[*modules, last], device="cpu")
    oracle.save(str(tmp_path / "model"), create_model_card=False)

    assert_scores_like(oracle, tmp_path / "model")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("bert."),
        lambda name: name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"),
    ],
)
def test_other_names_for_the_tensors_give_the_same_results(tmp_path, rename):
    save_encoder(tmp_path, labels=1)
    expected = run_packed(load_pooling(tmp_path, REFERENCE), random_inputs())
    edit_weights(tmp_path, lambda tensors: tensors.update({rename(name): tensors.pop(name) for name in list(tensors)}))

    assert torch.equal(run_packed(load_pooling(tmp_path, REFERENCE), random_inputs()), expected)


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: save_embedder(folder, "bert", ("mean", "max"), [Dense(128, 40), Normalize()]),
        lambda folder: save_encoder(folder, "modernbert", labels=1),
        lambda folder: save_embedder(folder, "qwen3", "mean"),
        lambda folder: save_decoder_classifier(folder, "qwen3_5_text", 3, **TYPICAL["qwen3_5_text"]),
    ],
)
def test_a_result_has_the_same_bits_alone_and_packed_and_int8_stays_near_it(tmp_path, save):
    save(tmp_path)
    inputs, results = random_inputs(), {}
    for quantize in (None, "int8"):
        model = load_pooling(tmp_path, cpu(quantize))
        packed = results[quantize] = run_packed(model, inputs)
        assert torch.equal(packed, torch.cat([run_packed(model, [ids]) for ids in inputs]))
        assert torch.equal(packed, run_packed(model, inputs[::-1]).flip(0))

    assert_close(results[None], run_packed(load_pooling(tmp_path, REFERENCE), inputs), 5e-3)
    assert 0 < (results["int8"] - results[None]).norm() < 0.15 * results[None].norm()


def test_whatever_changes_a_vector_changes_the_fingerprint(tmp_path):
    original = tmp_path / "original"
    save_embedder(original, after=[Dense(64, 32), Normalize()])
    modules = json.loads((original / "modules.json").read_text())
    of_head = [
        lambda folder: edit_json(folder / "1_Pooling/config.json", pooling_mode="cls"),
        lambda folder: edit_json(folder / "2_Dense/config.json", activation_function="torch.nn.ReLU"),
        lambda folder: (folder / "modules.json").write_text(json.dumps(modules[:-1])),
    ]
    of_body = [
        lambda folder: edit_weights(folder / "2_Dense", lambda tensors: tensors["linear.bias"].add_(1)),
        lambda folder: edit_json(folder / "config.json", hidden_act="relu"),
        lambda folder: edit_json(folder / "config.json", num_attention_heads=2),
        lambda folder: edit_json(folder / "config.json", layer_norm_eps=1e-5),
    ]
    folders = []
    for number, edit in enumerate([*of_head, *of_body, lambda folder: None]):
        folders.append(shutil.copytree(original, tmp_path / str(number)))
        edit(folders[-1])

    fingerprints = [pooling_fingerprint(load_pooling(folder, cpu())) for folder in folders]
    assert len(set(fingerprints)) == len(folders)
    assert fingerprints[-1] == pooling_fingerprint(load_pooling(original, cpu()))
    differences = [config_difference(config_digest(original), config_digest(folder)) for folder in folders]
    assert differences[0] == """its pooling is ["cls"], and this router's is ["mean"]"""
    assert all(differences[: len(of_head)])
    assert differences[-1] is None


def test_a_router_tells_a_model_that_embeds_from_the_one_that_it_was_made_of(tmp_path):
    save_embedder(tmp_path, "qwen3", "lasttoken")
    embeds = config_digest(tmp_path)
    (tmp_path / "modules.json").unlink()

    assert config_difference(config_digest(tmp_path), embeds).startswith('its task is "embed"')
