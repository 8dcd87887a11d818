"""Published models' towers: SmolVLM's own weights, and the others' configs and names, where there are copies."""

import pytest
import torch
from empty_kernels import META
from published import CONFIGS, INDEXES, full_sized_config, published
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForImageTextToText
from vision_checkpoints import image_processor_of

from ropeway.hub.download import model_folder
from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.benchmarks.images.pictures import drawn_picture
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import parse_config, read_config
from ropeway.worker.models.vision.config import parse_tower_config, read_tower_config
from ropeway.worker.models.vision.tower import Tower

_WITH_TOWERS = ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")
_PUBLISHED = [name for name in CONFIGS if published("configs", name)["model_type"] in _WITH_TOWERS]
_TOWER_MODULES = {"vision_tower", "vision_model", "visual", "connector", "multi_modal_projector", "embed_vision"}


class Names:
    """Weights that hold no data, and note which of them are read."""

    def __init__(self, names, shapes=None):
        self.names, self.shapes, self.names_read = set(names), shapes or {}, set()

    def __contains__(self, name):
        return name in self.names

    def read(self, name, *shape, dtypes=()):
        assert self.shapes.get(name, shape) == shape
        self.names_read.add(name)
        return torch.empty(shape, device=META) if shape else torch.zeros(())


def in_tower(name):
    return not _TOWER_MODULES.isdisjoint(name.split("."))


def tower_config_of(given):
    return parse_tower_config(given, parse_config(given | {"quantization_config": None}))


def assert_reads_every_name(config, weights):
    Tower(config, weights, ReferenceKernels(META))
    assert weights.names_read == set(filter(in_tower, weights.names))


@pytest.fixture(scope="module")
def smolvlm():
    return model_folder("HuggingFaceTB/SmolVLM-256M-Instruct", text=True, weights=True)


@pytest.mark.parametrize("name", ["gemma4", *_PUBLISHED])
def test_a_full_sized_config_gives_the_parameters_and_tensors_that_transformers_has(name):
    given = full_sized_config(name)
    with META:
        oracle = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**given))
    shapes = {name: tuple(tensor.shape) for name, tensor in oracle.state_dict().items()}
    config = tower_config_of(given)

    assert config.parameters == sum(each.numel() for name, each in oracle.named_parameters() if in_tower(name))
    assert_reads_every_name(config, Names(shapes, shapes))


@pytest.mark.parametrize("name", [name for name in _PUBLISHED if name in INDEXES])
def test_every_tensor_of_the_tower_in_a_published_index_is_read(name):
    index = published("indexes", name)

    assert_reads_every_name(tower_config_of(published("configs", name)), Names(index["weight_map"]))


def test_smolvlm_s_tower_reads_all_its_weights_and_matches_transformers(smolvlm):
    config, tile = read_tower_config(smolvlm, read_config(smolvlm)), drawn_picture().resize((512, 512))
    oracle = AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    inputs = image_processor_of(smolvlm)([tile], do_resize=False, do_image_splitting=False, return_tensors="pt")
    with torch.no_grad():
        expected = oracle.model.get_image_features(inputs["pixel_values"], return_dict=True).pooler_output[0]
    pixels = torch.frombuffer(bytearray(tile.tobytes()), dtype=torch.uint8).view(512, 512, 3)

    def error(kernels):
        return (Tower(config, Safetensors(smolvlm), kernels).embed(pixels) - expected).norm() / expected.norm()

    assert error(ReferenceKernels()) <= 2e-5
    assert error(CpuKernels(2)) <= 2 * torch.finfo(torch.float16).eps  # Its products are in 16 bits.
    assert config.parameters == sum(each.numel() for name, each in oracle.named_parameters() if in_tower(name))
    with safe_open(smolvlm / "model.safetensors", framework="pt") as stored:
        assert_reads_every_name(config, Names(stored.keys()))
