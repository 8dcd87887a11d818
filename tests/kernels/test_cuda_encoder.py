"""The GPU's kernels for encoders match the reference, and give an input the same bits in any batch."""

from typing import get_args

import pytest
import torch
from kernel_backends import assert_close, backend, plain, randn, strided

from ropeway.kernels.check.batches import make_packed
from ropeway.kernels.interface import Activation, PoolingMode
from ropeway.kernels.reference.backend import ReferenceKernels

LENGTHS = [1, 17, 140, 5, 64]
MODES = get_args(PoolingMode)
REFERENCE, HOST = ReferenceKernels(), torch.device("cpu")


@pytest.fixture(scope="module")
def gpu():
    return backend("triton")


@pytest.mark.parametrize(
    ("head_dim", "rotates", "reach"), [(32, False, None), (64, True, 64), (26, True, 1), (72, False, 0)]
)
def test_attention_matches_the_reference_and_gives_an_input_the_bits_that_it_has_alone(gpu, head_dim, rotates, reach):
    """The batch has two spare inputs, and more than a tile of spare rows."""
    heads, lengths = 2, [*LENGTHS, 0, 0]
    batch, qkv = make_packed(lengths, gpu.device, spare_rows=70), randn(gpu, sum(LENGTHS) + 70, 3 * heads * head_dim)
    angles = torch.rand(max(LENGTHS), head_dim // 2) * 7
    table = torch.cat([angles.cos(), angles.sin()], dim=1) if rotates else None
    rotary = table.to(gpu.device) if rotates else None
    expected = REFERENCE.encoder_attention(plain(qkv), heads, make_packed(lengths, HOST, 70), table, reach)

    together = gpu.encoder_attention(strided(qkv), heads, batch, rotary, reach)

    assert_close(together, expected, gpu.dtype)
    [sdpa] = backend("triton-fast").fallbacks("encoder_attention")
    assert_close(sdpa.function(qkv, heads, batch, rotary, reach), expected, gpu.dtype)
    own, result = (x[: sum(LENGTHS)].split(LENGTHS)[2] for x in (qkv, together))
    assert torch.equal(gpu.encoder_attention(own, heads, make_packed([len(own)], gpu.device), rotary, reach), result)


def test_nan_in_one_input_reaches_its_own_vector_and_no_other(gpu):
    batch, qkv = make_packed([7, 20, 3], gpu.device), randn(gpu, 30, 96)
    qkv[7, 32:] = qkv[26, 32:] = torch.nan

    vectors = gpu.unit_length(gpu.pool(gpu.encoder_attention(qkv, 2, batch), batch.starts, batch.skipped, MODES))

    assert vectors[1].isnan().all()
    assert vectors[[0, 2]].isfinite().all()


def test_the_maximum_keeps_one_row_s_nan(gpu):
    batch, x = make_packed([70], gpu.device), randn(gpu, 70, 2)
    x[30, 0] = torch.nan

    assert gpu.pool(x, batch.starts, batch.skipped, ("max",)).isnan().tolist() == [[True, False]]


def test_pooling_matches_the_reference_in_every_mode_and_gives_an_input_the_bits_that_it_has_alone(gpu):
    batch, x = make_packed([*LENGTHS, 0], gpu.device), strided(randn(gpu, sum(LENGTHS), 72))
    batch.skipped[3] = LENGTHS[3]
    alone = make_packed(LENGTHS[2:3], gpu.device)

    pooled = gpu.pool(x, batch.starts, batch.skipped, MODES)

    assert_close(pooled, REFERENCE.pool(plain(x), batch.starts, batch.skipped, MODES), gpu.dtype)
    assert torch.equal(gpu.pool(x.split(LENGTHS)[2], alone.starts, alone.skipped, MODES), pooled[2:3])
    for rows in (strided(pooled), pooled.float()):
        assert_close(gpu.unit_length(rows), REFERENCE.unit_length(plain(pooled)), torch.float32)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_an_activation_is_within_a_few_millionths_of_the_reference(gpu, activation):
    """In float32, which tells the two forms of GELU apart."""
    x = torch.cat([torch.linspace(-12, 12, 2196), torch.tensor([0, 1e30, -1e30, torch.nan])]).view(2, -1)
    factors, given = torch.rand(x.shape), strided(x.to(gpu.device))

    results = gpu.activate(given, activation).cpu(), gpu.gated(factors.to(gpu.device), given, activation).cpu()

    expected = REFERENCE.activate(x, activation), REFERENCE.gated(factors, x, activation)
    torch.testing.assert_close(results, expected, atol=2e-6, rtol=1e-6, equal_nan=True)
