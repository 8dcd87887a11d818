"""Published models' config.json files and lists of tensors, from the shared data if it is there. No weight is read."""

import json
import re
from pathlib import Path

import pytest
import torch
from families import stored_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ropeway.kernels.interface import Linear
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.simulator.shapes import shape_of_config
from ropeway.worker.models.config import parse_config
from ropeway.worker.models.decoder import Decoder

DATA = Path(__file__).parents[4] / "shared/data"
CONFIGS = sorted(path.stem for path in (DATA / "configs").glob("*.json"))
# The vision towers have a test of their own. Audio is not served.
NOT_TEXT = re.compile(r"vision_tower|visual|multi_modal_projector|embed_vision|vision_embedder|audio_tower|embed_audio")
NOT_SIMULATED = re.compile(r"conv1d|shared_expert_gate|_bias")
PACKED = re.compile(r"_blocks$|_scales$|(?<=\.weight)_scale$")  # These are the parts of a quantised matrix.


class EmptyCheckpoint:
    """Has the tensors that transformers' model has, and records those that are read."""

    def __init__(self, shapes):
        self.shapes, self.names_read = shapes, set()

    def __contains__(self, name):
        return name in self.shapes

    def read(self, name, *shape, dtypes=()):
        assert shape == self.shapes[name], name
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


def in_one_form(name):
    return PACKED.sub("", name).replace("language_model.model.", "model.language_model.")


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_model_has_the_tensors_and_the_size_that_transformers_gives_it(name):
    settings = json.loads((DATA / f"configs/{name}.json").read_text())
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
    if (index := DATA / f"indexes/{name}.json").exists():
        listed = json.loads(index.read_text())["weight_map"]
        assert {in_one_form(key) for key in listed if not NOT_TEXT.search(key)} == checkpoint.names_read
