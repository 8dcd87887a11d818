"""Llama checkpoints of every supported shape against transformers, and a refusal by name for the rest."""

import json

import pytest
import torch
from checkpoints import edit_json, edit_weights, save_byte_tokenizer, save_llama
from model_oracle import assert_matches, load
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from ropeway.kernels.interface import UnsupportedError
from ropeway.worker.models.config import parse_config
from ropeway.worker.models.rotary import rotary_table
from ropeway.worker.startup import pool_size

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 256
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"dtype": torch.float16},
        {"dtype": torch.float32},
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1},
        {"head_dim": 80},
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"max_shard_size": "40KB"},
        {"rms_norm_eps": 0.1},
    ],
    ids=str,
)
def test_a_checkpoint_matches_transformers(tmp_path, shape):
    assert_matches(tmp_path, save_llama(tmp_path, **shape))


@pytest.mark.parametrize("older_spelling", [False, True])
@pytest.mark.parametrize(
    "rope", [{"rope_type": "default"}, {"rope_type": "linear", "factor": 4.0}, LLAMA3, YARN], ids=str
)
def test_rope_matches_transformers_at_far_positions(tmp_path, rope, older_spelling):
    oracle = save_llama(tmp_path, rope_parameters={**rope, "rope_theta": 500_000.0})
    if older_spelling:
        edit_json(tmp_path / "config.json", rope_parameters=..., rope_scaling=rope, rope_theta=500_000)

    assert_matches(tmp_path, oracle, prompt_tokens=3000)


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"beta_fast": 8, "beta_slow": 2, "attention_factor": 1.5, "truncate": False},
        YARN | {"original_max_position_embeddings": 4},
        {"rope_type": "yarn", "factor": 1.0},
    ],
    ids=str,
)
def test_yarns_table_is_transformers_own(rope):
    config = LlamaConfig(rope_parameters={**rope, "rope_theta": 1e6}, max_position_embeddings=4096)
    cos, sin = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(4096)[None])

    table = rotary_table(parse_config(config.to_dict()).rope, 4096, 128)

    # One rounding of a frequency moves the last angle by 2 in 10,000.
    torch.testing.assert_close(table, torch.cat([cos[0, :, :64], sin[0, :, :64]], 1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_tied_embeddings_load_with_a_stored_head(tmp_path, keep_embedding):
    oracle = save_llama(tmp_path, tie_word_embeddings=True)
    embedding = "model.embed_tokens.weight"
    edit_weights(
        tmp_path, lambda t: t.update({"lm_head.weight": t[embedding].clone() if keep_embedding else t.pop(embedding)})
    )

    assert_matches(tmp_path, oracle)


def test_a_stored_head_that_differs_outranks_a_stale_tie(tmp_path):
    save_llama(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)

    assert_matches(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))


def test_a_weights_file_outside_the_index_is_ignored(tmp_path):
    oracle = save_llama(tmp_path, max_shard_size="40KB")
    save_file({"model.norm.weight": torch.zeros(64)}, tmp_path / "consolidated.safetensors")

    assert_matches(tmp_path, oracle)


def test_a_missing_shard_is_named(tmp_path):
    save_llama(tmp_path, max_shard_size="40KB")
    shard = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]["model.norm.weight"]
    (tmp_path / shard).unlink()

    with pytest.raises(UnsupportedError, match=shard):
        load(tmp_path)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda t: t.pop("lm_head.weight"), "no tensor lm_head.weight"),
        (lambda t: t.pop("model.layers.1.mlp.up_proj.weight"), "no tensor model.layers.1.mlp.up_proj.weight"),
        (lambda t: t.update({"model.norm.weight": torch.ones(65)}), r"model.norm.weight has the shape \[65\]"),
        (
            lambda t: t.update({"model.norm.weight": torch.ones(64, dtype=torch.int8)}),
            "model.norm.weight is torch.int8",
        ),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, edit, named):
    save_llama(tmp_path)
    edit_weights(tmp_path, edit)

    with pytest.raises(UnsupportedError, match=named):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "quantization_config"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"is_causal": False}, "is_causal"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "long_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "for each type of layer"),
        ({"rope_parameters": YARN | {"mscale": 0.7}}, "mscale"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_scaling": {"type": "linear", "factor": None}}, "factor is null"),
        ({"rope_parameters": {"rope_theta": "big"}}, "rope_theta"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": ...}, "hidden_size"),
        ({"head_dim": 100}, "head_dim is 100"),
    ],
)
def test_an_unsupported_config_fails_by_name(tmp_path, tiny, change, named):
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    (tmp_path / "model.safetensors").symlink_to(tiny / "model.safetensors")
    edit_json(tmp_path / "config.json", **change)

    with pytest.raises(UnsupportedError, match=named):
        load(tmp_path)


def test_the_fingerprint_follows_the_weights_and_not_the_settings(tmp_path):
    save_llama(tmp_path)
    fingerprint = load(tmp_path).fingerprint

    assert load(tmp_path, threads=3, max_num_seqs=2).fingerprint == fingerprint
    edit_weights(tmp_path, lambda tensors: tensors["lm_head.weight"][100, 7].add_(1))
    assert load(tmp_path).fingerprint != fingerprint


def test_the_pool_is_sized_from_free_memory_unless_it_is_given(tiny):
    def pool(**settings):
        return load(tiny, **settings).engine.scheduler.limits.blocks * 16

    assert pool(kv_cache_tokens=1000) == 1008
    assert pool(kv_cache_tokens=None, max_num_seqs=3) == 3 * 4096
    assert 0 < pool(kv_cache_tokens=None, cpu_memory_utilization=1e-4) < 64 * 4096
    with pytest.raises(UnsupportedError, match="no memory is left for the KV cache"):
        pool(kv_cache_tokens=None, host_memory_gib=0.01)  # The process itself holds more.
    with pytest.raises(UnsupportedError, match="--kv-cache-tokens is"):
        pool(kv_cache_tokens=10**12)


def test_the_swap_pool_may_not_take_the_memory_of_a_draft_model_s_cache(tmp_path, monkeypatch):
    save_llama(tmp_path)
    save_byte_tokenizer(tmp_path)
    runner = load(tmp_path).engine.runner
    token_bytes = sum(cache.keys[0].nbytes + cache.values[0].nbytes for cache in runner.caches) // 16
    monkeypatch.setattr(pool_size, "_host_memory", lambda *_: 4096 * token_bytes)

    with pytest.raises(UnsupportedError, match=r"--swap-tokens is 3072, but the host's free memory holds 2048$"):
        load(tmp_path, kv_cache_tokens=1024, draft_model=str(tmp_path), preemption="swap", swap_tokens=3072)
