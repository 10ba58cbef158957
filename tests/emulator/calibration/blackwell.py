"""Gluon kernels for what the tile language does not reach on sm_100. `test_calibration.py` runs this file."""

import numpy as np
import pytest
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell as bw
from triton.experimental.gluon.language.nvidia.blackwell import float2

from support.triton_emulated import Device, Tensor

rng = np.random.default_rng(6)


@gluon.jit
def offsets(M: gl.constexpr, N: gl.constexpr, layout: gl.constexpr):
    return gl.arange(0, M, gl.SliceLayout(1, layout))[:, None] * N + gl.arange(0, N, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def copy_through(x, out, N: gl.constexpr, SWIZZLE: gl.constexpr):
    tmem = bw.allocate_tensor_memory(gl.float32, [128, N], bw.TensorMemoryLayout((128, N), 1))
    layout: gl.constexpr = bw.get_tmem_reg_layout(gl.float32, [128, N], tmem.layout, 4)
    tile = gl.load(x + offsets(128, N, layout))
    smem = gl.allocate_shared_memory(gl.float32, [128, N], gl.NVMMASharedLayout(SWIZZLE, 32), tile)
    bar = gl.allocate_shared_memory(gl.int64, [1], bw.mbarrier.MBarrierLayout())
    bw.mbarrier.init(bar, count=1)
    bw.fence_async_shared()
    gl.thread_barrier()
    bw.tcgen05_copy(smem, tmem)
    bw.tcgen05_commit(bar)
    bw.mbarrier.wait(bar, 0, deps=[smem])
    pairs = float2.pack(tmem.load(layout), axis=1)
    result = float2.unpack(float2.fma(pairs, pairs, pairs) - pairs * pairs, axis=1)
    gl.store(out + offsets(128, N, layout), gl.convert_layout(result, layout))


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_copy_to_tensor_memory_and_packed_floats(monkeypatch, swizzle):
    device = Device("sm_100", monkeypatch)
    x, out = rng.integers(-99, 99, (128, 64)).astype("float32"), np.zeros((128, 64), "float32")
    copy_through[(1,)](Tensor(x), Tensor(out), 64, swizzle)
    assert "tcgen05.cp" in device.launches[0][0].code and "f32x2" in device.launches[0][0].code
    np.testing.assert_array_equal(out, x)


@gluon.jit
def pair_matmul(a, b, out, M: gl.constexpr, N: gl.constexpr):
    by_rows: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], [[1, 0]])
    by_columns: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], [[0, 1]])
    a_layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, cga_layout=[[1, 0]])
    b_layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, cga_layout=[[0, 1]])
    left = gl.allocate_shared_memory(gl.float16, [M, 64], a_layout, gl.load(a + offsets(M, 64, by_rows)))
    right = gl.allocate_shared_memory(gl.float16, [64, N], b_layout, gl.load(b + offsets(64, N, by_columns)))
    tmem_layout: gl.constexpr = bw.TensorMemoryLayout((M // 2, N), 1, cta_split_num=(2, 1), two_ctas=True)
    total = bw.allocate_tensor_memory(gl.float32, [M, N], tmem_layout)
    bar = gl.allocate_shared_memory(gl.int64, [1], bw.mbarrier.MBarrierLayout(cga_layout=[[0]]))
    bw.mbarrier.init(bar, count=1)
    bw.fence_async_shared(cluster=True)
    bw.tcgen05_mma(left, right, total, use_acc=False, mbarriers=[bar])
    bw.mbarrier.wait(bar, 0, deps=[left, right])
    layout: gl.constexpr = bw.get_tmem_reg_layout(gl.float32, [M, N], tmem_layout, 4, cga_layout=[[1, 0]])
    gl.store(out + offsets(M, N, layout), total.load(layout))


@pytest.mark.parametrize("m", [128, 256])
def test_matmul_on_two_ctas(monkeypatch, m):
    device = Device("sm_100", monkeypatch)
    a, b = (rng.integers(-4, 5, shape).astype("float16") for shape in ((m, 64), (64, 128)))
    out = np.zeros((m, 128), "float32")
    pair_matmul[(1,)](Tensor(a), Tensor(b), Tensor(out), m, 128, num_ctas=2)
    assert "tcgen05.mma.cta_group::2" in device.launches[0][0].code
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float))


@gluon.jit
def bytes_through_shared(x, out, STORE: gl.constexpr, LOAD: gl.constexpr, SHARED: gl.constexpr):
    smem = gl.allocate_shared_memory(gl.int8, [64, 64], SHARED, gl.load(x + offsets(64, 64, STORE)))
    gl.store(out + offsets(64, 64, LOAD), smem.load(LOAD))


@pytest.mark.parametrize("instruction", ["ldmatrix.sync.aligned.m16n16", "stmatrix.sync.aligned.m16n8"])
def test_transposing_byte_matrices(monkeypatch, instruction):
    device = Device("sm_100", monkeypatch)
    x, out = rng.integers(-128, 128, (64, 64), "int8"), np.zeros((64, 64), "int8")
    mma, plain = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]), gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    layouts = (plain, gl.DotOperandLayout(0, mma, 4)) if instruction.startswith("ld") else (mma, plain)
    bytes_through_shared[(1,)](Tensor(x), Tensor(out), *layouts, gl.SwizzledSharedLayout(16, 2, 4, [0, 1]))
    assert instruction in device.launches[0][0].code
    np.testing.assert_array_equal(out, x)
