"""The CPU's kernels for encoders match the reference, and give an input the same bits in any batch."""

from itertools import accumulate
from typing import get_args

import pytest
import torch
from kernel_backends import assert_close, strided
from packages import package

package("numba")

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.interface import Activation, PackedBatch, PoolingMode
from ropeway.kernels.reference.backend import ReferenceKernels

LENGTHS = [1, 17, 300, 5, 64, 16, 2, 131]
MODES = get_args(PoolingMode)
REFERENCE = ReferenceKernels()


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(2)


def packed(lengths, spare_rows=0, spare_inputs=0):
    lengths = [*lengths, *[0] * spare_inputs]
    positions = [position for length in lengths for position in range(length)] + [0] * spare_rows
    columns = positions, [0, *accumulate(lengths)], [length // 5 for length in lengths]
    positions, starts, skipped = (torch.tensor(column, dtype=torch.int32) for column in columns)
    return PackedBatch(positions, positions, positions, starts, skipped, max(lengths))


def rotary_table(head_dim):
    angles = torch.rand(max(LENGTHS), head_dim // 2) * 7
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@pytest.mark.parametrize(
    ("head_dim", "rotates", "reach"), [(32, False, None), (64, True, 64), (26, True, 3), (8, False, 0)]
)
def test_attention_matches_the_reference_and_gives_an_input_the_bits_that_it_has_alone(cpu, head_dim, rotates, reach):
    batch, heads = packed(LENGTHS, spare_rows=70, spare_inputs=3), 3
    qkv = torch.randn(len(batch.positions), 3 * heads * head_dim)
    rotary = rotary_table(head_dim) if rotates else None

    together = cpu.encoder_attention(strided(qkv), heads, batch, rotary, reach)

    assert_close(together, REFERENCE.encoder_attention(qkv, heads, batch, rotary, reach), torch.float32)
    for own, result in zip(*(x[: sum(LENGTHS)].split(LENGTHS) for x in (qkv, together)), strict=True):
        alone = CpuKernels(1).encoder_attention(own.clone(), heads, packed([len(own)]), rotary, reach)
        assert torch.equal(alone, result)


def test_nan_in_one_input_reaches_its_own_vector_and_no_other(cpu):
    batch, qkv = packed([7, 20, 3]), torch.randn(30, 96)
    qkv[7, 32:] = qkv[26, 32:] = torch.nan

    vectors = cpu.unit_length(cpu.pool(cpu.encoder_attention(qkv, 2, batch), batch.starts, batch.skipped, MODES))

    assert vectors[1].isnan().all()
    assert vectors[[0, 2]].isfinite().all()


def test_pooling_matches_the_reference_in_every_mode(cpu):
    batch, x = packed(LENGTHS, spare_inputs=2), strided(torch.randn(sum(LENGTHS), 200))
    batch.skipped[3] = LENGTHS[3]
    arguments = x, batch.starts, batch.skipped, MODES

    pooled = cpu.pool(*arguments)

    assert_close(pooled, REFERENCE.pool(*arguments), torch.float32)
    assert_close(cpu.unit_length(strided(pooled)), REFERENCE.unit_length(pooled), torch.float32)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_an_activation_is_within_a_few_millionths_of_the_reference(cpu, activation):
    x = strided(torch.cat([torch.linspace(-12, 12, 4196), torch.tensor([0, 1e30, -1e30, torch.nan])]).view(2, -1))
    factors, inputs, weight = torch.rand(x.shape), torch.randn(9, 16), torch.randn(40, 16) / 4

    def results(kernels):
        fused = kernels.activated_linear(inputs, kernels.pack(weight), activation)
        return kernels.activate(x, activation), kernels.gated(factors, x, activation), fused

    torch.testing.assert_close(results(cpu), results(REFERENCE), atol=2e-6, rtol=1e-6, equal_nan=True)


def test_one_recording_serves_every_mix_of_lengths(cpu):
    x, recorded = torch.randn(60, 96), []

    def step(batch, kernels=cpu):
        recorded.append(kernels)
        attended = kernels.encoder_attention(kernels.add(x, x), 2, batch)
        return kernels.unit_length(kernels.pool(attended, batch.starts, batch.skipped, ("mean",)))

    compiled, batch = cpu.compile(step), packed([60], spare_inputs=3)
    for other in packed([60, 0, 0, 0]), packed([9, 20, 1, 30]), packed([3, 4], spare_rows=53, spare_inputs=2):
        batch.starts.copy_(other.starts)
        batch.skipped.copy_(other.skipped)
        assert_close(compiled(batch), step(batch, REFERENCE), torch.float32)
    assert recorded.count(cpu) == 1
