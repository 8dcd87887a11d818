"""What the GPU back end promises beyond the interface."""

from dataclasses import replace

import pytest
import torch
from kernel_backends import HAS_GPU, assert_close, backend, oracle

from ropeway.kernels.check.batches import Span
from ropeway.kernels.interface import UnsupportedError
from ropeway.loadtest.selftest.attention_layer import Layer, Shape


@pytest.mark.parametrize(
    ("shape", "cause"),
    [(Shape(8, 8, 528), "head_dim is 528"), (Shape(8, 8, 72), "head_dim is 72"), (Shape(32, 5, 64), "32 query heads")],
)
def test_an_unsupported_attention_shape_is_refused_by_name(shape, cause):
    with pytest.raises(UnsupportedError, match=cause):
        backend("triton").check_attention(*shape)


@pytest.mark.parametrize("name", ["triton", "triton-fast"])
def test_a_crowded_gpu_gives_each_context_fewer_programs_and_the_same_answer(name):
    roomy, crowded = backend(name), backend(name)
    crowded.gpu = replace(roomy.gpu, multiprocessors=1)
    decodes = [Span(0, 1800, 1801), Span(1, 3, 4), Span(2, 300, 301)]

    def run(kernels):
        return Layer(kernels, Shape(4, 1, 64), [1801, 4, 301], dtype=roomy.dtype).run(decodes)

    answer = run(crowded)

    assert_close(answer, run(oracle(roomy)), roomy.dtype)
    assert not roomy.exact or torch.equal(answer, run(roomy))


def test_the_exact_tiles_of_chips_before_hopper_decode_as_they_prefill():
    kernels, shape, chunk = backend("triton"), Shape(4, 1, 64), [Span(0, 590, 600)]
    if not HAS_GPU:
        kernels.gpu = replace(kernels.gpu, capability=(8, 0))
    layer, reference = (Layer(each, shape, [600], dtype=kernels.dtype) for each in (kernels, oracle(kernels)))

    prefilled = layer.run(chunks=chunk)

    assert_close(prefilled, reference.run(chunks=chunk), kernels.dtype)
    assert torch.equal(layer.step([Span(0, 595, 596)])[0], prefilled[5])


def test_every_tiling_of_the_exact_linear_layer_is_right(monkeypatch):
    kernels = backend("triton")
    from ropeway.kernels.cuda import matmul

    x, weight = torch.randn(1100, 136).to(kernels.dtype), (torch.randn(40, 136) / 12).to(kernels.dtype)

    for tiling in matmul.TILINGS:
        monkeypatch.setattr(matmul, "TILINGS", (tiling,))
        product = kernels.linear(x.to(kernels.device), kernels.pack(weight))
        assert_close(product, x.float() @ weight.float().T, kernels.dtype)
