"""A router compares a worker's config.json with its own by what they say, not by how they are written."""

import json
import shutil
from copy import deepcopy

import pytest
from checkpoints import edit_json
from families import TYPICAL
from servers import eventually
from transformers import AutoConfig

from ropeway.protos import link

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 258}
OLDER = SIZES | {"torch_dtype": "bfloat16", "rope_theta": 500_000, "rope_scaling": None, "eos_token_id": 257}
CONFIGS = {
    **{family: OLDER | TYPICAL.get(family, {}) | {"model_type": family} for family in ["llama", *TYPICAL]},
    **{family: {"model_type": family, "text_config": OLDER} for family in ("gemma3", "qwen3_5")},
}


def difference(folder, ours, theirs):
    digests = []
    for config in ours, theirs:
        (folder / "config.json").write_text(json.dumps(config))
        digests.append(link.config_digest(folder))
    return link.config_difference(*digests)


def test_a_router_uses_a_worker_whose_config_transformers_has_saved_again(
    router, fake_worker, text_only, tmp_path_factory
):
    edit_json(text_only / "config.json", **CONFIGS["llama"])
    saved = shutil.copytree(text_only, tmp_path_factory.mktemp("saved"), dirs_exist_ok=True)
    AutoConfig.from_pretrained(text_only).save_pretrained(saved)

    server = router(fake_worker(folder=saved))

    eventually(lambda: server.info().ready_workers == 1)
    assert server.generate("abc", max_tokens=3).text == "abc"


@pytest.mark.parametrize("family", CONFIGS)
def test_saving_any_familys_config_again_makes_no_difference(tmp_path, family):
    AutoConfig.for_model(**deepcopy(CONFIGS[family])).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())

    assert saved != CONFIGS[family]
    assert difference(tmp_path, CONFIGS[family], saved) is None
    assert difference(tmp_path, CONFIGS[family], saved.get("text_config", saved) | {"use_cache": False}) is None


@pytest.mark.parametrize(
    "change",
    [
        {"torch_dtype": None, "dtype": "float16", "quantization_config": {"quant_method": "gptq", "bits": 4}},
        {"intermediate_size": 29_696},
        {"max_position_embeddings": 131_072, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
        {"rms_norm_eps": 9.999999747378752e-06, "rope_theta": 5e5},
        {"eos_token_id": [257, 256]},
        {"eos_token_id": 1},
    ],
    ids=str,
)
def test_another_format_or_context_of_the_model_is_the_same_model(tmp_path, change):
    ours = {"intermediate_size": 29_568, "max_position_embeddings": 32_768, "rms_norm_eps": 1e-5}
    ours = CONFIGS["llama"] | ours | {"eos_token_id": [256, 257]}
    edit_json(tmp_path / "generation_config.json", eos_token_id=[1, 257])

    assert difference(tmp_path, ours, ours | change) is None


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "qwen2"}, 'model_type is "qwen2"'),
        ({"num_hidden_layers": 3}, "num_hidden_layers is 3, and this router's is 2"),
        ({"vocab_size": 260}, "vocab_size is 260"),
        ({"hidden_size": None}, "hidden_size is null"),
        ({"eos_token_id": [1, 257]}, "eos_token_id"),
        ({"rope_theta": None, "rope_parameters": {"rope_theta": 1e4}}, "rope_theta"),
    ],
    ids=str,
)
def test_another_models_config_is_told_apart_by_the_setting_that_differs(tmp_path, change, named):
    assert named in difference(tmp_path, CONFIGS["llama"], CONFIGS["llama"] | change)
