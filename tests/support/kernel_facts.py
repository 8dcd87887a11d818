"""What a compiled kernel's intermediate forms and machine code say about it."""

import re
import subprocess
import tempfile
from itertools import groupby
from pathlib import Path

import triton
import wgmma_hazards


def describe(kernel):
    ptx, ttgir = kernel.asm["ptx"], kernel.asm["ttgir"]
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", _dump(kernel, "-res-usage")).groups()
    matrix_instructions = sorted(set(re.findall(r"\b(wgmma|mma|tcgen05)\.(?:mma_async|sync|mma)\b", ptx)))
    facts = {
        "name": kernel.name,
        "registers": int(registers),
        "spilled_bytes": int(stack),
        "shared_bytes": kernel.metadata.shared,
        "tensor_memory_columns": kernel.metadata.tmem_size or 0,
        "matrix_instructions": matrix_instructions,
        "row_reductions": _row_reductions(ttgir),
        "vector_sums": _vector_sums(ttgir),
        "operand_widths": sorted(set(re.findall(r"opIdx = (\d), parent = \S+ kWidth = (\d+)", ttgir))),
        "pipelined": "cp.async.cg" in ptx,  # The form that copies 16 bytes a thread.
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", ptx)),
        "around_acquire": _around_acquire(ptx),
        "chained_products": _chained_products(kernel.asm["ttir"]),
        "wgmmas_from_registers": 0,
        "early_writes": [],
    }
    if "wgmma" in matrix_instructions:
        sass = _dump(kernel, "-sass")
        instructions = wgmma_hazards.parse(sass)
        facts["wgmmas_from_registers"] = sum(bool(wgmma_hazards.left_operand(each)) for each in instructions)
        facts["early_writes"] = wgmma_hazards.early_writes(sass)
    return facts


def _chained_products(ttir):
    """The products that add to another product's result with nothing in between. `+=` has been folded in by now."""
    products = re.findall(r"(%\S+) = tt\.dot %\S+, %\S+, (%[^\s,]+)", ttir)
    assert len(products) == ttir.count("tt.dot "), "the scan cannot read a product"
    return sum(sums in dict(products) for _, sums in products)


def _dump(kernel, what):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, what, cubin]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _around_acquire(ptx):
    """The barriers and global accesses on either side of an atomic that acquires and releases, with no repeats."""
    kinds = r"bar(?:rier)?\.sync|atom\.global\.gpu\.acq_rel|st\.global|ld\.global(?:\.cg)?"
    order = [kind.replace("barrier", "bar") for kind, _ in groupby(re.findall(kinds, ptx))]
    atomic = "atom.global.gpu.acq_rel"
    if atomic not in order:
        return None
    at = order.index(atomic)
    return {"before": order[at - 1], "after": order[at + 1], "loads": sorted({k for k in order[at:] if "ld" in k})}


def _vector_sums(ttgir):
    """The length of each float vector that is summed whole, and its layouts, which fix the order of the sum.

    Triton first reshapes it, and may then keep each value in whichever thread already has it.
    """
    layouts = dict(re.findall(r"^(#\w+) = (.*)$", ttgir, re.MULTILINE))
    reshapes = re.findall(r"tt\.reshape .* tensor<(\d+)xf32, (#\w+)> -> tensor<\d+xf32, (#\w+)>", ttgir)
    return sorted({f"{length} {layouts[before]} {layouts[after]}" for length, before, after in reshapes})


def _row_reductions(ttgir):
    """The shape and layout of each matrix whose rows are reduced, which fix the order of a row's sum.

    Where each warp has whole rows, the order depends neither on the number of rows nor on the number of warps.
    """
    layouts = dict(re.findall(r"^(#\w+) = (.*)$", ttgir, re.MULTILINE))
    reductions = set()
    for rows, columns, alias in re.findall(r"\}\) : \(tensor<(\d+)x(\d+)xf32, (#\w+)>\) ->", ttgir):
        layout, whole_rows = re.subn(r"(nvidia_mma<.*warpsPerCTA = )\[\d+, 1\]", r"\1[any, 1]", layouts[alias])
        reductions.add(f"{'any' if whole_rows else rows} x {columns} {layout}")
    return sorted(reductions)
