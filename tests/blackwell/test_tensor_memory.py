"""Loads, stores, views and copies of tensor memory."""

import re

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.language.nvidia import blackwell as bw
from gluon.language.nvidia.blackwell import TensorMemoryLayout, allocate_tensor_memory, mbarrier
from support.blackwell import assert_equal, beyond_triton, download, new_barrier, offsets, ours, slow, stage, upload

pytestmark = pytest.mark.target("sm_100")


def numbered(shape, dtype="float32"):
    return np.random.default_rng(1).integers(-120, 120, shape).astype(dtype)


@gluon.jit
def round_trip(x, out, SHAPE: gl.constexpr, LAYOUT: gl.constexpr, STORE: gl.constexpr, LOAD: gl.constexpr):
    buffer = allocate_tensor_memory(x.dtype.element_ty, [SHAPE[0], SHAPE[1]], LAYOUT)
    upload(buffer, x, STORE)
    download(out, buffer, LOAD)


@pytest.mark.parametrize(
    "dtype, shape, block, stride, store, load, warps",
    [
        ("float32", (128, 32), (128, 32), 1, "16x64b", "16x256b", 4),
        ("float16", (64, 32), (64, 32), 2, "32x32b", "16x128b", 8),
        slow("float32", (128, 256), (128, 256), 1, "32x32b", "16x128b", 4),
        slow("float32", (256, 32), (128, 16), 1, "32x32b", "16x256b", 8),
        slow("float32", (128, 1), (128, 1), 1, "32x32b", "32x32b", 8),
        ours("float32", (64, 1), (64, 1), 1, "32x32b", "32x32b", 4),
        slow("float32", (128, 32), (64, 32), 1, "32x32b", "16x64b", 4),
        slow("float32", (64, 64), (64, 16), 1, "16x128b", "32x32b_splitn", 4),
        slow("float32", (128, 64), (128, 64), 1, "32x32b_splitn", "16x256b", 16),
        slow("float16", (128, 64), (128, 64), 2, "16x64b", "32x32b", 4),
        slow("bfloat16", (128, 64), (128, 64), 1, "16x256b", "32x32b_splitn", 8),
        slow("int8", (128, 64), (128, 64), 1, "32x32b", "16x128b", 4),
        ours("int8", (128, 16), (128, 16), 4, "32x32b", "16x128b", 4),
        ours("float16", (128, 1), (128, 1), 1, "32x32b", "32x32b", 4),
    ],
)
def test_a_tile_comes_back_through_another_access_shape(dtype, shape, block, stride, store, load, warps):
    x = numbered(shape, dtype)
    out = np.zeros_like(x)
    round_trip[(1,)](x, out, shape, TensorMemoryLayout(block, stride), store, load, num_warps=warps)
    assert_equal(out, x)


@gluon.jit
def as_words(x, out, N: gl.constexpr, STRIDE: gl.constexpr, WORDS: gl.constexpr, M: gl.constexpr):
    buffer = allocate_tensor_memory(x.dtype.element_ty, [M, N], TensorMemoryLayout((M, N), STRIDE))
    upload(buffer, x)
    download(out, buffer._reinterpret(gl.int32, [M, WORDS], TensorMemoryLayout((M, WORDS), 1)))


@pytest.mark.parametrize("dtype, stride, m", [("int8", 1, 128), slow("float16", 1, 128), slow("float16", 2, 64)])
def test_narrow_elements_fill_a_column_from_its_low_bits(dtype, stride, m):
    x = numbered((m, 16), dtype)
    out = np.zeros((m, 4 * x.itemsize * stride), "int32")
    as_words[(1,)](x, out, 16, stride, out.shape[1], m)
    assert_equal(out.view(dtype)[:, ::stride], x)


@gluon.jit
def one_slice(x, out, SHAPE: gl.constexpr, LAYOUT: gl.constexpr, START: gl.constexpr, LENGTH: gl.constexpr, stage):
    stages = allocate_tensor_memory(x.dtype.element_ty, [2, SHAPE[0], SHAPE[1]], LAYOUT)
    for each in gl.static_range(2):
        upload(stages.index(each), x + each * SHAPE[0] * SHAPE[1])
    download(out, stages.index(stage - 2).slice(START, LENGTH))


@pytest.mark.parametrize(
    "dtype, shape, block, start, length",
    [
        ("float32", (128, 32), (128, 32), 8, 16),
        slow("float32", (128, 32), (128, 32), 19, 1),
        slow("float16", (128, 32), (128, 32), 18, 2),
        slow("float32", (64, 64), (64, 64), 32, 32),
        slow("float32", (64, 64), (64, 32), 48, 16),
        slow("float32", (128, 32), (64, 32), 16, 16),
        ours("float32", (64, 128), (64, 32), 64, 64),
        ours("float32", (64, 128), (64, 32), 96, 32),
        ours("float32", (256, 32), (128, 32), 16, 8),
        ours("float32", (256, 32), (128, 8), 16, 16),
    ],
)
def test_a_slice_of_a_stage_holds_its_columns(dtype, shape, block, start, length):
    x, out = numbered((2, *shape), dtype), np.zeros((shape[0], length), dtype)
    one_slice[(1,)](x, out, shape, TensorMemoryLayout(block, 1), start, length, 3)
    assert_equal(out, x[1, :, start : start + length])


@gluon.jit
def accumulate_some(x, out, n):
    """Blocked layouts serve, if they happen to be the right map."""
    rows: gl.constexpr = gl.BlockedLayout([1, 16], [32, 1], [4, 1], [0, 1])
    total = allocate_tensor_memory(
        gl.float32, [128, 16], TensorMemoryLayout((128, 16), 1), gl.full([128, 16], 1, gl.float32, rows)
    )
    for i in range(n):
        total.store(total.load(rows) + gl.load(x + i * 128 * 16 + offsets(128, 16, rows)), pred=i % 2 == 0)
    gl.store(out + offsets(128, 16, rows), total.load(rows))


def test_an_initial_value_and_stores_under_a_predicate():
    x, out = numbered((5, 128, 16)), np.zeros((128, 16), "float32")
    accumulate_some[(1,)](x, out, 5)
    assert_equal(out, 1 + x[::2].sum(0))


@beyond_triton
def test_four_warps_need_no_barrier_between_their_own_loads_and_stores():
    compiled = gluon.compile(accumulate_some, {"x": "*fp32", "out": "*fp32", "n": "i32"}, target="sm_100")
    assert [row["reason"] for row in compiled.report()["barriers"] if "release" not in row["reason"]] == []


@gluon.jit
def one_after_another(x, out):
    layout: gl.constexpr = TensorMemoryLayout((128, 16), 1)
    for step in gl.static_range(3):
        wide = allocate_tensor_memory(gl.float32, [16, 128, 16], layout)
        upload(wide.index(15), x + step * 128 * 16, "16x256b")
        download(out + step * 128 * 16, wide.index(15))


@beyond_triton
def test_columns_are_reused_after_a_buffers_last_use():
    x = numbered((3, 128, 16))
    out = np.zeros_like(x)
    compiled = one_after_another[(2,)](x, out, num_warps=8)
    assert_equal(out, x)
    assert re.search(r"tcgen05.alloc.*, 256;", compiled.asm["ptx"])


@gluon.jit
def many_half_tiles(x, out):
    layout: gl.constexpr = TensorMemoryLayout((64, 32), 1)
    a, b = allocate_tensor_memory(gl.int32, [8, 64, 32], layout), allocate_tensor_memory(gl.int32, [8, 64, 32], layout)
    c, d = allocate_tensor_memory(gl.int32, [8, 64, 32], layout), allocate_tensor_memory(gl.int32, [8, 64, 32], layout)
    tiles = a.index(7), b.index(7), c.index(7), d.index(7)
    for i in gl.static_range(4):
        upload(tiles[i], x + i * 64 * 32)
    for i in gl.static_range(4):
        download(out + i * 64 * 32, tiles[i])


def test_tiles_of_64_rows_share_their_columns():
    x = numbered((4, 64, 32), "int32")
    out = np.zeros_like(x)
    many_half_tiles[(1,)](x, out)
    assert_equal(out, x)


@gluon.jit
def copy_in(x, out, SHAPE: gl.constexpr, SHARED: gl.constexpr, LAYOUT: gl.constexpr):
    source, done = stage(x, SHAPE[0], SHAPE[1], SHARED), new_barrier()
    buffer = allocate_tensor_memory(x.dtype.element_ty, [SHAPE[0], SHAPE[1]], LAYOUT)
    bw.tcgen05_copy(source, buffer)
    bw.tcgen05_commit(done)
    mbarrier.wait(done, 0, deps=[source])
    download(out, buffer)


@pytest.mark.parametrize(
    "dtype, shape, swizzle, block",
    [
        ("int32", (128, 32), 64, 32),
        slow("float32", (128, 64), 128, 16),
        slow("float32", (256, 16), 32, 16),
        ours("int32", (256, 16), 64, 8),
        ours("int32", (128, 4), 0, 4),
        ours("float16", (128, 64), 128, 64),
        ours("int8", (128, 64), 32, 64),
    ],
)
def test_a_copy_from_shared_memory(dtype, shape, swizzle, block):
    x = numbered(shape, dtype)
    out = np.zeros_like(x)
    copy_in[(1,)](x, out, shape, gl.NVMMASharedLayout(swizzle, 8 * x.itemsize), TensorMemoryLayout((128, block), 1))
    assert_equal(out, x)


@gluon.jit
def copy_scales(x, out, M: gl.constexpr, K: gl.constexpr):
    packed, done = stage(x, M * K // 256, 256, gl.NVMMASharedLayout(0, 8)), new_barrier()
    scales = allocate_tensor_memory(gl.uint8, [M, K], bw.TensorMemoryScalesLayout())
    bw.tcgen05_copy(packed.reshape([M // 128, K // 4, 32, 4, 4]).permute([0, 3, 2, 1, 4]).reshape([M, K]), scales)
    bw.tcgen05_commit(done)
    mbarrier.wait(done, 0, deps=[packed])
    download(out, scales)


@beyond_triton
@pytest.mark.parametrize("m, k", [(256, 8), slow(128, 4), slow(128, 16)])
def test_a_copy_of_scales(m, k):
    x = numbered((m, k), "int8").view("uint8")
    out = np.zeros_like(x)
    packed = x.reshape(m // 128, 4, 32, k // 4, 4).transpose(0, 3, 2, 1, 4).copy()
    copy_scales[(1,)](packed, out, m, k)
    assert_equal(out, x)


@gluon.jit
def later_spellings(x, out):
    buffer = allocate_tensor_memory(gl.float32, [2, 128, 32], TensorMemoryLayout((128, 32), 1))
    buffer.index(1).store(gl.load(x + offsets(128, 32, buffer.get_reg_layout(instr_variant="16x128b"))))
    right = buffer.slice(16, 16).index(1).reinterpret(gl.int32).load().to(gl.float32, bitcast=True)
    gl.store(out + offsets(128, 16, right.type.layout), bw.fma2(right, bw.add2(right, 1.0), bw.mul2(right, 2.0)))


@beyond_triton
def test_spellings_of_later_versions():
    x, out = numbered((128, 32)), np.zeros((128, 16), "float32")
    compiled = later_spellings[(1,)](x, out)
    assert_equal(out, x[:, 16:] * (x[:, 16:] + 3))
    assert compiled.metadata.tmem_columns == 64
    assert "Tensor memory" in compiled.report() and "0 to 64  64 columns  buffer" in compiled.report()
