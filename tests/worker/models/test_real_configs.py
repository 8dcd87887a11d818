"""Full-sized models' configs and lists of tensors. No weight is read."""

import json
import re

import pytest
import torch
from families import stored_weights
from published import CONFIGS, DEFAULTS, INDEXES, full_sized_config, published
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ropeway.kernels.interface import Linear
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.simulator.shapes import shape_of_config
from ropeway.worker.models.config import parse_config
from ropeway.worker.models.decoder import Decoder

# The vision towers have a test of their own. Audio is not served.
NOT_TEXT = re.compile(r"vision_tower|visual|multi_modal_projector|embed_vision|vision_embedder|audio_tower|embed_audio")
NOT_SIMULATED = re.compile(r"conv1d|shared_expert_gate|_bias")
PACKED = re.compile(r"_blocks$|_scales$|(?<=\.weight)_scale$")  # These are the parts of a quantised matrix.


class EmptyCheckpoint:
    """Has tensors without data, and records those that are read. A shape of None stands for any."""

    def __init__(self, shapes):
        self.shapes, self.names_read = shapes, set()

    def __contains__(self, name):
        return name in self.shapes

    def read(self, name, *shape, dtypes=()):
        assert self.shapes[name] in (shape, None), name
        self.names_read.add(name)
        return torch.ones(1) if shape == (1,) else torch.empty(shape, device="meta")


class NoKernels(ReferenceKernels):
    def __init__(self):
        super().__init__()
        self.device = torch.device("meta")

    def pack(self, weight, bias=None):
        return Linear(None, None, 0, 0)

    def pack_experts(self, weights, count, biases=None):
        return self.pack(next(iter(weights)))


def text_model_of(settings):
    """Return the tensors of transformers' model in floats, without its towers."""
    config = AutoConfig.for_model(**json.loads(json.dumps(settings)))
    kind = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
    with torch.device("meta"):
        tensors = kind.from_config(config).state_dict()
    return {name: each.shape for name, each in tensors.items() if not NOT_TEXT.search(name)}


def in_floats_of_one_expert(name):
    return re.sub(r"experts\.\d+", "experts.0", PACKED.sub("", name))


@pytest.mark.parametrize("name", [*DEFAULTS, *CONFIGS])
def test_a_full_sized_model_has_the_tensors_and_the_size_that_transformers_gives_it(name):
    settings = full_sized_config(name)
    parse_config(settings)
    settings.pop("quantization_config", None)
    config, shapes = parse_config(settings), text_model_of(settings)
    if config.tied_embeddings:
        del shapes["lm_head.weight"]
    checkpoint = EmptyCheckpoint(shapes)

    Decoder(config, checkpoint, NoKernels(), max_positions=16)

    assert checkpoint.names_read == set(shapes)
    matrices = [shape.numel() for key, shape in shapes.items() if len(shape) > 1 and not NOT_SIMULATED.search(key)]
    assert stored_weights(shape_of_config(config)) == sum(matrices)


@pytest.mark.parametrize("name", INDEXES)
def test_every_tensor_of_a_published_index_is_read_under_its_stored_name(name):
    config = parse_config(published("configs", name) | {"quantization_config": None})
    listed = published("indexes", name)["weight_map"]
    checkpoint = EmptyCheckpoint(dict.fromkeys(map(in_floats_of_one_expert, listed)))
    head_weights = checkpoint if config.names.multi_token_head else None
    glm_head = f"model.layers.{config.layers}."  # GLM's multi-token head is not served.

    Decoder(config, checkpoint, NoKernels(), max_positions=16, head_weights=head_weights)

    unread = checkpoint.shapes.keys() - checkpoint.names_read
    assert [key for key in unread if not NOT_TEXT.search(key) and not key.startswith(glm_head)] == []
