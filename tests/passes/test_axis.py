"""How strong the analysis is. test_random_programs.py tests that it is sound."""

import pytest

import gluon
import gluon.language as gl
from gluon.ir import ops
from support.planning import find, planned

LINE = gl.constexpr(gl.BlockedLayout([32], [32], [4], [0]))
PLANE = gl.BlockedLayout([2, 8], [4, 8], [4, 1], [1, 0])
COLUMNS = gl.BlockedLayout([8, 2], [4, 8], [4, 1], [0, 1])


def width(kernel, *args):
    module, plan = planned(kernel, *args)
    store = find(module, ops.store)[-1]
    return plan.vector_width(store["ptr"], store["mask"])


@gluon.jit
def line_kernel(x, n, CASE: gl.constexpr):
    i, mask = gl.program_id(0) * 4096 + gl.arange(0, 4096, LINE), None
    if CASE == "mask":
        mask = (i < n) & (n > i) & (i >= 64) & (i <= 4095)
    elif CASE == "inclusive mask":
        mask = i <= n
    elif CASE == "shifted":
        i += 2
    elif CASE == "wrapped":
        i %= n
    elif CASE == "rows":
        i = i // 8 * 64 + i % 8
    elif CASE == "negative":
        i = (i - 64) % 16
    elif CASE == "swizzled":
        i ^= (i >> 4) & 12
    elif CASE == "chosen":
        i = gl.where(i < n, i, gl.minimum(i + 32, i + 64)).to(gl.int64)
    elif CASE == "loaded":
        i += gl.load(x).to(gl.int32)
    elif CASE == "hinted":
        i += gl.multiple_of(gl.load(x).to(gl.int32), 4)
    elif CASE == "hinted runs":
        i = gl.max_contiguous(gl.multiple_of(gl.load(x + i).to(gl.int32), 8), 8)
    elif CASE == "assumed":
        gl.assume(n >= 0)
        i = (i + n) % 64
    gl.store(x + i, 0, mask=mask)


@pytest.mark.parametrize(
    "case, n, want",
    [
        ("plain", "i32", 16),
        ("mask", "i32:16", 16),
        ("mask", "i32", 1),
        ("inclusive mask", "i32:16", 1),
        ("shifted", "i32", 2),
        ("wrapped", "i32:16", 16),
        ("wrapped", "i32", 1),
        ("rows", "i32", 8),
        ("negative", "i32", 1),
        ("swizzled", "i32", 4),
        ("chosen", "i32:16", 16),
        ("loaded", "i32", 1),
        ("hinted", "i32", 4),
        ("hinted runs", "i32", 8),
        ("assumed", "i32:16", 16),
    ],
)
def test_width_along_a_line(case, n, want):
    assert width(line_kernel, "*i8:16", n, case) == want


@gluon.jit
def walk_kernel(x, stride, n, STEP: gl.constexpr, LAYOUT: gl.constexpr):
    rows, cols = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))
    ptrs = x + rows[:, None] * stride + cols[None, :]
    for _ in range(n):
        gl.store(ptrs, 0)
        for _ in range(n):
            ptrs += STEP


@pytest.mark.parametrize(
    "stride, step, layout, want",
    [("i32:16", 64, PLANE, 8), ("i32:16", 2, PLANE, 2), ("i32", 64, PLANE, 1), ("i32:16", 64, COLUMNS, 1)],
)
def test_width_through_loops(stride, step, layout, want):
    assert width(walk_kernel, "*fp16:16", stride, "i32", step, layout) == want


@gluon.jit
def any_layout_kernel(x, LAYOUT: gl.constexpr):
    gl.store(x + gl.arange(0, 1024, LAYOUT), 0)


@pytest.mark.parametrize(
    "registers, lane, want", [([1, 2, 4], 8, 8), ([1, 4, 2], 8, 2), ([1, 2, 4], 10, 2), ([0, 1, 2, 4], 8, 8)]
)
def test_width_follows_the_order_of_registers(registers, lane, want):
    bases = [[[base] for base in level] for level in (registers, [lane, 16, 32, 64, 128], [256, 512], [])]
    assert width(any_layout_kernel, "*i8:16", gl.DistributedLinearLayout(*bases, [1024])) == want


def test_width_survives_reshape_and_permute():
    @gluon.jit
    def kernel(x):
        gl.store(x + gl.arange(0, 4096, LINE).reshape([512, 8]).permute([1, 0]), 0)

    assert width(kernel, "*i8:16") == 8
