"""TMA gathers and scatters, and arithmetic on pairs of floats."""

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.language.nvidia import blackwell as bw
from gluon.language.nvidia.blackwell import float2, mbarrier, tma
from support.blackwell import assert_equal, beyond_triton, describe, new_barrier, offsets, plane, slow, small

pytestmark = pytest.mark.target("sm_100")
SPREAD = gl.SliceLayout(0, gl.BlockedLayout([1, 4], [32, 1], [1, 4], [1, 0]))


@gluon.jit
def gather(source, rows, column, out, M: gl.constexpr, LAYOUT: gl.constexpr):
    N: gl.constexpr = source.block_shape[1]
    buffers, landed = gl.allocate_shared_memory(source.dtype, [2, M, N], source.layout), new_barrier()
    numbers = gl.load(rows + gl.arange(0, M, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))
    mbarrier.expect(landed, M * source.block_type.nbytes)
    tma.async_gather(source, gl.convert_layout(numbers, LAYOUT), column, landed, buffers.index(1))
    tma.async_gather(source, gl.convert_layout(numbers * 0, LAYOUT), 0, landed, buffers.index(1), pred=column > 999)
    mbarrier.wait(landed, 0)
    gl.store(out + offsets(M, N, plane(gl.num_warps())), buffers.index(1).load(plane(gl.num_warps())))


@gluon.jit
def scatter(target, rows, column, x, M: gl.constexpr, LAYOUT: gl.constexpr):
    N: gl.constexpr = target.block_shape[1]
    buffer = gl.allocate_shared_memory(target.dtype, [M, N], target.layout, gl.load(x + offsets(M, N, plane(4))))
    bw.fence_async_shared()
    tma.async_scatter(target, gl.load(rows + gl.arange(0, M, LAYOUT)), column, buffer)
    tma.store_wait(0)


CASES = [
    ("float16", 32, 128, 128, SPREAD),
    slow("float32", 8, 8, 32, SPREAD),
    slow("int8", 64, 64, 64, gl.BlockedLayout([64], [32], [4], [0])),
    slow("bfloat16", 128, 32, 32, gl.SliceLayout(0, gl.BlockedLayout([1, 8], [32, 1], [2, 2], [1, 0]))),
    slow("float32", 16, 16, 0, SPREAD),
]


def check_gather(dtype, m, n, swizzle, layout, column):
    x, out = small((50, 160), dtype), np.ones((m, n), dtype)
    rows = np.random.default_rng(0).integers(-3, 55, m, "int32")
    source = describe(x, [1, n], gl.NVMMASharedLayout(swizzle, 8 * x.itemsize))
    gather[(1,)](source, rows, column, out, m, layout)
    assert_equal(out, np.pad(x.astype(float), ((3, 5), (16, 160)))[rows + 3, column + 16 : column + 16 + n])


@pytest.mark.parametrize("dtype, m, n, swizzle, layout", CASES)
def test_a_gather_reads_zeros_outside_the_matrix(dtype, m, n, swizzle, layout):
    for column in (-16, 144):
        check_gather(dtype, m, n, swizzle, layout, column)


@beyond_triton
@pytest.mark.target("sm_120")
def test_sm_120_gathers_too():
    check_gather(*CASES[0], 16)


@pytest.mark.parametrize("dtype, m, n, swizzle, layout", CASES)
def test_a_scatter_drops_what_lies_outside_the_matrix(dtype, m, n, swizzle, layout):
    x, out, want = small((m, n), dtype), np.zeros((130, 160), dtype), np.zeros((140, 320))
    rows = np.random.default_rng(0).permutation(140)[:m].astype("int32")
    want[rows, 48 : 48 + n] = x
    scatter[(1,)](describe(out, [1, n], gl.NVMMASharedLayout(swizzle, 8 * x.itemsize)), rows, 48, x, m, layout)
    assert_equal(out, want[:130, :160])


@gluon.jit
def in_pairs(x, out, sums, factor, n, AXIS: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([2, 4], [16, 2], [4, 1], [1, 0])
    pairs = float2.pack(gl.load(x + offsets(128, 8, layout)), axis=AXIS)
    total = pairs * pairs - pairs
    for _ in range(n):
        total = float2.fma(pairs, float2.full_like(pairs, factor), total) + pairs
    gl.store(out + offsets(128, 8, layout), gl.convert_layout(float2.unpack(total, axis=AXIS), layout))
    first, second = float2.unpack2(float2.Float2Tensor(total.value).sum(axis=AXIS))
    gl.store(sums + gl.arange(0, first.shape[0], first.type.layout), first - second)


@pytest.mark.parametrize("axis", [slow(0), 1])
def test_floats_in_pairs(axis):
    x = small((128, 8), "float32")
    out, sums, want = np.zeros_like(x), np.zeros(x.shape[1 - axis], "float32"), x * x - x + 2 * 3.5 * x
    in_pairs[(1,)](x, out, sums, 2.5, 2, axis)
    assert_equal(out, want)
    along = np.moveaxis(want, axis, 0)
    assert_equal(sums, (along[::2] - along[1::2]).sum(0))
