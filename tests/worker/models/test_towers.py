"""The vision towers, against transformers on each back end."""

import shutil
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from checkpoints import edit_json, edit_weights
from kernel_backends import backend
from model_oracle import engine_of, largest_gap
from PIL import Image
from vision_checkpoints import VISION_FAMILIES, image_processor_of, noise_pixels, save_vision_model

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.interface import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.simulator.devices import GPUS
from ropeway.loadtest.simulator.roofline import roofline_machine
from ropeway.loadtest.simulator.shapes import shape_of
from ropeway.supervision.memory_shares import footprint_of
from ropeway.worker import host
from ropeway.worker.execution.cache_memory import block_bytes
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import read_config
from ropeway.worker.models.vision.config import read_tower_config
from ropeway.worker.models.vision.tower import Tower
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.preparation import prepare

# Qwen3.5's table of positions has 5 a side, so these both shrink and stretch it.
SIZES = {"qwen3_5": [(16, 56), (40, 8), (8, 8)], "gemma4": [(24, 60), (36, 12), (12, 12)]}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Give a family's folder and transformers' model. Each is made once."""
    made = {}

    def checkpoint(family):
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            made[family] = folder, save_vision_model(folder, family)
        return made[family]

    return checkpoint


def tower_config(folder):
    return read_tower_config(folder, read_config(folder))


def tower_of(folder, kernels):
    return Tower(tower_config(folder), Safetensors(folder), kernels, read_config(folder).quantization)


def crops_for(tower):
    sizes = SIZES.get(tower.config.family, [(tower.config.side, tower.config.side)])
    return [torch.from_numpy(noise_pixels(*size, seed)) for seed, size in enumerate(sizes)]


def features(folder, oracle, pixels):
    """Return transformers' embeddings of a crop that is already resized."""
    is_tiled = oracle.config.model_type in ("idefics3", "smolvlm")
    as_it_is = {"do_resize": False} | ({"do_image_splitting": False} if is_tiled else {})
    inputs = image_processor_of(folder)([Image.fromarray(pixels.numpy())], return_tensors="pt", **as_it_is)
    wanted = {key: inputs[key] for key in ("pixel_values", "image_grid_thw", "image_position_ids") if key in inputs}
    with torch.no_grad():
        return oracle.model.get_image_features(**wanted, return_dict=True).pooler_output[0]


def largest_error(tower, folder, oracle, crops=None):
    """The error is measured against the largest value that is expected."""
    errors = []
    for pixels in crops or crops_for(tower):
        ours, theirs = tower.embed(pixels), features(folder, oracle, pixels)
        assert ours.shape == theirs.shape == (tower.config.tokens(*pixels.shape[:2]), tower.config.out_size)
        assert ours.dtype == tower.kernels.dtype
        errors.append((ours.float().cpu() - theirs).abs().max() / theirs.abs().max())
    return torch.stack(errors).max()


@pytest.mark.parametrize("family", [*VISION_FAMILIES, "smolvlm", "qwen3_5_moe"])
def test_the_reference_and_the_cpu_match_transformers(checkpoints, family):
    folder, oracle = checkpoints(family)

    for kernels in (ReferenceKernels(), backend("cpu")):
        assert largest_error(tower_of(folder, kernels), folder, oracle) <= 2e-5


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_triton_matches_transformers(checkpoints, family):
    (folder, oracle), kernels = checkpoints(family), backend("triton-fast")
    tower = tower_of(folder, kernels)

    assert largest_error(tower, folder, oracle, crops_for(tower)[1:2] or None) <= 16 * torch.finfo(kernels.dtype).eps


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_the_text_half_of_smolvlm_matches_transformers(checkpoints, family):
    folder, oracle = checkpoints(family)
    oracle.config.vocab_size = oracle.config.text_config.vocab_size

    assert largest_gap(engine_of(folder, ReferenceKernels()), oracle) <= 2e-5


@pytest.mark.parametrize(
    ("family", "vision"),
    [
        ("gemma4", {"use_clipped_linears": False, "standardize": False, "head_dim": 16}),
        ("idefics3", {"patch_size": 11}),
    ],
    ids=["no bounds, and heads narrower than the states", "pixels past the last patch"],
)
def test_other_shapes_match_transformers(tmp_path, family, vision):
    oracle = save_vision_model(tmp_path, family, vision=vision)
    edit_json(tmp_path / "processor_config.json", image_seq_len=1)

    assert largest_error(tower_of(tmp_path, backend("cpu")), tmp_path, oracle) <= 2e-5


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_layers_wide_enough_for_the_cpu_s_16_bit_products_match_transformers(tmp_path, family):
    oracle = save_vision_model(tmp_path, family, vision={"intermediate_size": 264})

    assert largest_error(tower_of(tmp_path, backend("cpu")), tmp_path, oracle) <= 2 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_threads_other_crops_and_quantize_change_no_bit(checkpoints, family):
    folder, _ = checkpoints(family)
    alone, busy = tower_of(folder, CpuKernels(1)), tower_of(folder, CpuKernels(2, quantize="int8"))
    pixels = crops_for(alone)[0]

    steps = busy.encode(pixels)
    for _ in range(busy.config.steps - 1):
        next(steps)
        busy.embed(255 - pixels)
    with pytest.raises(StopIteration) as end:
        next(steps)

    assert torch.equal(end.value.value, alone.embed(pixels))


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_quantised_checkpoint_s_tower_of_floats_gives_the_same_bits(checkpoints, family, tmp_path):
    folder, kernels = checkpoints(family)[0], ReferenceKernels()
    quantised = shutil.copytree(folder, tmp_path / "model")
    edit_json(quantised / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    plain = tower_of(folder, kernels)
    pixels = crops_for(plain)[0]

    assert read_config(quantised).quantization
    assert torch.equal(tower_of(quantised, kernels).embed(pixels), plain.embed(pixels))


def test_gemma_4_s_products_that_bound_their_input_alike_are_stacked_and_still_match(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("gemma4")[0], tmp_path / "model")

    def same_bounds(tensors):
        for name in (name for name in tensors if name.endswith(("input_min", "input_max"))):
            tensors[name].fill_(-1.5 if name.endswith("min") else 2)

    edit_weights(folder, same_bounds)
    oracle = type(checkpoints("gemma4")[1]).from_pretrained(folder, dtype=torch.float32)

    assert largest_error(tower_of(folder, backend("cpu")), folder, oracle) <= 2e-5


@pytest.mark.parametrize(
    ("family", "size", "wanted"),
    [
        ("gemma3", (32, 16), "32 by 32"),
        ("qwen3_5", (12, 16), "a multiple of 8"),
        ("qwen3_5", (0, 16), "a multiple of 8"),
        ("gemma4", (120, 96), "at most 10080 in all"),
    ],
)
def test_a_crop_of_a_size_that_the_tower_does_not_take_is_refused(checkpoints, family, size, wanted):
    with pytest.raises(ValueError, match=wanted):
        tower_config(checkpoints(family)[0]).tokens(*size)


@pytest.mark.parametrize(
    ("family", "file", "changes", "cause"),
    [
        ("idefics3", "processor_config.json", {"image_seq_len": 4}, "a crop's tokens is 4 in the processor's files"),
        ("idefics3", "config.json", {"scale_factor": 4}, "6 patches a side do not make whole tokens"),
        ("gemma3", "preprocessor_config.json", {"size": {"height": 32, "width": 48}}, "a crop's size"),
        ("qwen3_5", "preprocessor_config.json", {"merge_size": 3}, "a token's side is 12"),
        ("qwen3_5", "preprocessor_config.json", {"image_std": 0}, "image_std"),
        ("gemma4", "preprocessor_config.json", {"max_soft_tokens": 140}, "position_embedding_size is 210"),
    ],
)
def test_files_that_disagree_are_refused_by_name(checkpoints, tmp_path, family, file, changes, cause):
    folder = shutil.copytree(checkpoints(family)[0], tmp_path / "model")
    edit_json(folder / file, **changes)

    with pytest.raises(UnsupportedError, match=cause):
        tower_config(folder)


def prepared(folder, **settings):
    return prepare(folder, WorkerSettings(**{"device": "cpu", "kv_cache_tokens": 512, **settings}))


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_worker_checks_and_loads_the_tower_unless_it_is_told_not_to(checkpoints, family):
    folder, oracle = checkpoints(family)

    whole, text = prepared(folder), prepared(folder, language_model_only=True, kernel_check=False)

    assert largest_error(whole.tower, folder, oracle) <= 2e-5
    assert text.tower is None
    assert text.fingerprint != whole.fingerprint


@pytest.mark.parametrize("family", ["idefics3", "gemma4"])
def test_a_tower_wide_enough_for_int16_passes_its_check_and_is_as_close_as_float16(tmp_path, family):
    oracle = save_vision_model(tmp_path, family, vision={"hidden_size": 256, "intermediate_size": 300})

    error = largest_error(prepared(tmp_path).tower, tmp_path, oracle)

    assert 2e-5 < error <= 2 * torch.finfo(torch.float16).eps


def test_a_fault_in_a_kernel_that_only_the_tower_uses_stops_the_start(checkpoints, monkeypatch):
    attend = CpuKernels.encoder_attention
    monkeypatch.setattr(CpuKernels, "encoder_attention", lambda *arguments: 1.1 * attend(*arguments))

    with pytest.raises(UnsupportedError, match="encoder_attention failed its check"):
        prepared(checkpoints("qwen3_5")[0])


def test_the_fingerprint_follows_the_tower_s_weights_and_colours_but_not_its_largest_crop(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("qwen3_5")[0], tmp_path / "model")
    changes = [
        lambda: edit_json(folder / "preprocessor_config.json", max_pixels=9999),
        lambda: edit_json(folder / "preprocessor_config.json", image_mean=0.5),
        lambda: edit_weights(folder, lambda tensors: tensors["model.visual.merger.norm.bias"].add_(1)),
    ]
    fingerprints = [prepared(folder, kernel_check=False).fingerprint]
    for change in changes:
        change()
        fingerprints.append(prepared(folder, kernel_check=False).fingerprint)

    assert [one == other for one, other in pairwise(fingerprints)] == [True, False, False]


def without(part):
    return lambda folder: edit_weights(folder, lambda each: [each.pop(name) for name in list(each) if part in name])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without("vision_tower"), "has no tensor"),
        (without("mm_input_projection"), "mm_input_projection"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", do_resize=False), "do_resize"),
        (lambda folder: edit_json(folder / "config.json", mm_tokens_per_image=4), "a crop's tokens"),
    ],
)
def test_a_checkpoint_whose_tower_cannot_be_loaded_serves_text(checkpoints, tmp_path, caplog, change, cause):
    folder = shutil.copytree(checkpoints("gemma3")[0], tmp_path / "model")
    change(folder)

    assert prepared(folder, kernel_check=False).tower is None
    assert "Serving text alone" in caplog.text
    assert cause in caplog.text


@pytest.mark.parametrize("kv_cache_tokens", [None, 512])
def test_a_model_that_fits_only_without_its_tower_serves_text(checkpoints, monkeypatch, caplog, kv_cache_tokens):
    monkeypatch.setattr(host, "free_memory", lambda: 64 << 20)
    settings = {"kv_cache_tokens": kv_cache_tokens, "image_cache_tokens": 1 << 20, "kernel_check": False}

    assert prepared(checkpoints("gemma3")[0], **settings).tower is None
    assert "Serving text alone, since the vision tower needs" in caplog.text


def test_a_cpu_takes_no_crop_of_more_patches_than_gemma_3_s_unless_it_is_asked_to(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("qwen3_5")[0], tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", max_pixels=10**9)

    workers = [prepared(folder, kernel_check=False, kv_cache_tokens=4096, image_cache_tokens=n) for n in (None, 2000)]

    assert [each.runner.limits.images.max_image_tokens for each in workers] == [1024, 2000]


def test_the_largest_crop_s_memory_is_set_aside_and_leaves_most_to_the_kv_cache(checkpoints, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoints("qwen3_5")[0], tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", max_pixels=10**9)
    free = 256 << 20
    monkeypatch.setattr(host, "free_memory", lambda: free)
    settings = {"kv_cache_tokens": None, "kernel_check": False, "max_num_seqs": 256}

    whole = prepared(folder, image_cache_tokens=4096, **settings)
    text = prepared(folder, language_model_only=True, **settings)

    lost_blocks = text.runner.limits.blocks - whole.runner.limits.blocks
    assert 2048 < whole.tower.config.max_tokens < 4096
    size = block_bytes(whole.model.config, whole.model.kernels)
    assert whole.tower.config.working_bytes(4) <= (lost_blocks + 1) * size < free / 4


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_simulator_and_the_shares_of_a_machine_count_a_whole_tower_on_each_rank(checkpoints, family):
    folder, oracle = checkpoints(family)
    shape, ranks = shape_of(str(folder)), WorkerSettings(tensor_parallel_size=2, max_context_tokens=512)
    text = replace(ranks, language_model_only=True)
    decoder = {"language_model", "text_model", "lm_head"}
    parameters = sum(each.numel() for name, each in oracle.named_parameters() if decoder.isdisjoint(name.split(".")))
    small_gpu = replace(GPUS["h100"], memory_bytes=64 << 20)

    blocks = [roofline_machine("", shape, small_gpu, each).limits.blocks for each in (ranks, text)]
    needs = [footprint_of("", folder, each).weights for each in (ranks, text)]

    assert shape.tower.parameters == parameters
    assert blocks[0] < blocks[1]
    assert needs[0] - needs[1] > 2 * (2 * parameters)
