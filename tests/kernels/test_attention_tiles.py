"""Attention is right with every chip's tiles. Other tests use only those of the GPU at hand, or an H100's."""

import pytest
import torch
from kernel_backends import HAS_GPU, assert_close, backend, oracle

pytest.importorskip("triton")

from kernel_matrix import GPUS

from ropeway.kernels.check.batches import Span
from ropeway.kernels.cuda.attention_tiles import choose_tiles
from ropeway.loadtest.selftest.attention_layer import Layer, Shape


def one_case_for_each_choice_of_tiles():
    cases = {}
    for capability, gpu in GPUS.items():
        for head_dim in (64, 208, 512):
            for exact in (False, True):
                for eight_bit in (False, True):
                    tiles = choose_tiles(gpu, head_dim, exact=exact, eight_bit=eight_bit)
                    # The interpreter has no pipeline, so its depth makes no other case.
                    cases.setdefault((tiles._replace(stages=0), head_dim), (capability, head_dim, exact, eight_bit))
    return list(cases.values())


@pytest.mark.skipif(HAS_GPU, reason="another chip's tiles may not fit this one")
@pytest.mark.parametrize(("capability", "head_dim", "exact", "eight_bit"), one_case_for_each_choice_of_tiles())
def test_prefill_and_decode_match_the_reference_and_when_exact_each_other(capability, head_dim, exact, eight_bit):
    kernels = backend("triton" if exact else "triton-fast", kv_dtype=torch.int8 if eight_bit else None)
    kernels.gpu = GPUS[capability]
    chunk, decode = [Span(0, 295, 331)], [Span(0, 330, 331)]  # Over a stripe of keys, and over a tile of rows.
    layer, reference = (
        Layer(each, Shape(4, 1, head_dim), [331], dtype=kernels.dtype) for each in (kernels, oracle(kernels))
    )
    expected = reference.run(chunks=chunk)

    prefilled = layer.run(chunks=chunk)
    decoded = layer.step(decode)

    assert_close(prefilled, expected, kernels.dtype)
    assert_close(decoded, expected[-1:], kernels.dtype)
    assert not exact or torch.equal(decoded, prefilled[-1:])
