"""Kernels with planted faults, which the plain interpreter lets pass and the prepared one must show."""

import inspect

import interpreter
import pytest
import torch
from kernel_backends import HAS_GPU, backend
from packages import package

triton = package("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(HAS_GPU, reason="with a GPU the kernels are not interpreted")


@pytest.fixture(autouse=True)
def _prepared():
    interpreter.prepare()


def use_plain_interpreter(monkeypatch):
    builder = triton.runtime.interpreter.InterpreterBuilder
    patched = [(builder, name) for name in ("set_grid_idx", "create_masked_load", "create_masked_store")]
    for owner, name in (*patched, *interpreter.ALLOCATORS):
        monkeypatch.setattr(owner, name, inspect.unwrap(getattr(owner, name)))


@triton.jit
def _count_from_the_previous_program(counts):
    program = tl.program_id(0) + tl.program_id(1) + tl.program_id(2)
    tl.store(counts + program + 1, tl.load(counts + program) + 1)


@triton.jit
def _copy_rows(out, x, WIDTH: tl.constexpr):
    cells = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + cells, tl.load(x + cells))


@triton.jit
def _sum_masked_lanes_too(out, x, length):
    lanes = tl.arange(0, 8)
    tl.store(out, tl.sum(tl.load(x + lanes, lanes < length).to(tl.float32)))


@triton.jit
def _access(x, offset, KIND: tl.constexpr):
    cells = x + offset + tl.arange(0, 4)
    if KIND == "load":
        tl.load(cells)
    elif KIND == "store":
        tl.store(cells, 1)
    else:
        tl.atomic_add(cells, 1)


@triton.jit
def _copy_from_either(out, evens, odds):
    lanes = tl.arange(0, 8)
    tl.store(out + lanes, tl.load(tl.where(lanes % 2 == 0, evens + lanes // 2, odds + lanes // 2)))


@triton.jit
def _note_arrival(arrivals, counter):
    program = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)
    tl.store(arrivals + tl.atomic_add(counter, 1), program)


@pytest.mark.parametrize("grid", [(2,), (1, 2), (1, 1, 2), (8,)])
def test_a_race_between_programs_gives_a_wrong_result(grid, monkeypatch):
    def is_right():
        counts = torch.zeros(max(grid) + 1, dtype=torch.int32)
        _count_from_the_previous_program[grid](counts)
        return counts.tolist() == list(range(len(counts)))

    assert not any(is_right() for _ in range(8))
    use_plain_interpreter(monkeypatch)
    assert is_right()


def test_each_program_runs_once_in_an_order_that_follows_from_the_seed():
    def order():
        arrivals = torch.zeros(24, dtype=torch.int32)
        _note_arrival[2, 3, 4](arrivals, torch.zeros(1, dtype=torch.int32))
        return arrivals.tolist()

    first = order()
    second = order()
    interpreter.reseed()

    assert sorted(first) == list(range(24))
    assert second != first
    assert order() == first


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.int8])
def test_an_unwritten_row_gives_a_wrong_result(dtype, monkeypatch):
    x = torch.arange(12).view(3, 4).to(dtype)

    def is_right():
        out = torch.empty(3, 4, out=x.clone())  # An allocator often hands back the memory of the last right answer.
        _copy_rows[(2,)](out, x, 4)
        return torch.equal(out, x)

    assert not is_right()
    use_plain_interpreter(monkeypatch)
    assert is_right()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int32])
def test_a_use_of_a_masked_lane_gives_a_wrong_result(dtype, monkeypatch):
    def is_right():
        out = torch.zeros(1)
        _sum_masked_lanes_too[(1,)](out, torch.ones(5).to(dtype), 5)
        return out.item() == 5

    assert not is_right()
    use_plain_interpreter(monkeypatch)
    assert is_right()


@pytest.mark.parametrize("kind", ["load", "store", "atomic"])
@pytest.mark.parametrize("offset", [-1, 1, 4])
def test_an_access_outside_the_arguments_fails(kind, offset):
    memory = torch.zeros(12, dtype=torch.int32)
    x = torch.from_numpy(memory.numpy()[4:8])  # It has a storage of its own, and its neighbours are safe to touch.
    _access[(1,)](x, 0, kind)

    with pytest.raises(triton.runtime.InterpreterError, match="outside the storage of every argument"):
        _access[(1,)](x, offset, kind)


def test_one_load_may_read_from_two_arguments():
    out = torch.zeros(8)
    _copy_from_either[(1,)](out, torch.zeros(4), torch.ones(4))

    assert out.tolist() == [0, 1] * 4


def test_the_back_end_allocates_poison(monkeypatch):
    from ropeway.kernels.cuda import rowwise

    class Skipped:
        def __getitem__(self, grid):
            return lambda *arguments, **options: None

    kernels = backend("triton")
    monkeypatch.setattr(rowwise, "_activate", Skipped())

    assert kernels.activate(torch.ones(2, 8, dtype=kernels.dtype), "gelu").isnan().all()
    assert kernels.allocate((4,), torch.float8_e4m3fn).float().isnan().all()
    assert kernels.allocate((4,), torch.int64).min() > 2**62


def test_a_default_device_still_applies_to_empty_tensors():
    with torch.device("meta"):
        assert torch.empty(4).is_meta
