"""Kernel fragments and inputs for the Blackwell tests. They keep to Triton 3.6's names, so that it can run them too."""

import ml_dtypes
import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.language.nvidia import blackwell as bw
from gluon.language.nvidia.blackwell import mbarrier
from gluon.nvidia.hopper import TensorDescriptor

beyond_triton = pytest.mark.skipif(gluon.__name__ != "gluon", reason="Triton 3.6 refuses or miscompiles this")
BY_ROWS, ONE_CTA = gl.constexpr("32x32b"), gl.constexpr(())
DTYPES = {
    "float16": gl.float16,
    "bfloat16": gl.bfloat16,
    "float32": gl.float32,
    "float8_e4m3fn": gl.float8e4nv,
    "float8_e5m2": gl.float8e5,
    "uint8": gl.uint8,
    "int8": gl.int8,
    "int32": gl.int32,
}


def ours(*values):
    return pytest.param(*values, marks=[beyond_triton, pytest.mark.slow])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def small(shape, dtype, seed=0):
    """Whole numbers, so that products and their sums are exact."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def assert_equal(got, want):
    np.testing.assert_array_equal(got.astype(float), np.asarray(want).astype(float))


def product(a, b):
    return a.astype(float) @ b.astype(float)


def describe(array, block, layout=None):
    layout = layout or gl.NVMMASharedLayout.get_default_for(block, DTYPES[array.dtype.name])
    return TensorDescriptor.from_tensor(array, block, layout)


def microscaled(rows, k, format, group=32, scale_dtype="uint8", seed=0):
    """The stored elements with K contiguous, their scales, and the values that they stand for."""
    rng = np.random.default_rng([seed, rows, k])
    if format == "e2m1":
        codes = rng.integers(0, 16, (rows, k), np.uint8)
        stored, values = codes[:, ::2] | codes[:, 1::2] << 4, codes.view(ml_dtypes.float4_e2m1fn)
    else:
        stored = values = small((rows, k), {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}[format], seed)
    exponents = rng.integers(-1, 2, (rows, k // group))
    factors = 2.0**exponents * (1 if scale_dtype == "uint8" else rng.choice([1, 1.5], exponents.shape))
    scales = (exponents + 127 if scale_dtype == "uint8" else factors).astype(scale_dtype)
    return stored, scales, values.astype(float) * factors.repeat(group, 1)


@gluon.constexpr_function
def plane(warps, ctas=()):
    return gl.BlockedLayout([1, 4], [4, 8], [warps, 1], [1, 0], [list(base) for base in ctas])


@gluon.jit
def offsets(M: gl.constexpr, N: gl.constexpr, layout: gl.constexpr):
    return gl.arange(0, M, gl.SliceLayout(1, layout))[:, None] * N + gl.arange(0, N, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def new_barrier(count: gl.constexpr = 1):
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=count)
    return barrier


@gluon.jit
def new_barriers(STAGES: gl.constexpr, count: gl.constexpr = 1):
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=count)
    return barriers


@gluon.jit
def stage(pointer, M: gl.constexpr, N: gl.constexpr, layout: gl.constexpr):
    """A row-major matrix in a new shared buffer, ready for the tensor core."""
    tile = gl.load(pointer + offsets(M, N, plane(gl.num_warps(), layout.cga_layout)))
    buffer = gl.allocate_shared_memory(tile.dtype, [M, N], layout, tile)
    bw.fence_async_shared()
    return buffer


@gluon.jit
def upload(buffer, pointer, variant: gl.constexpr = BY_ROWS, ctas: gl.constexpr = ONE_CTA):
    layout: gl.constexpr = bw.get_tmem_reg_layout(
        buffer.dtype, buffer.shape, buffer.layout, gl.num_warps(), variant, ctas
    )
    buffer.store(gl.load(pointer + offsets(buffer.shape[0], buffer.shape[1], layout)))


@gluon.jit
def download(pointer, buffer, variant: gl.constexpr = BY_ROWS, ctas: gl.constexpr = ONE_CTA):
    layout: gl.constexpr = bw.get_tmem_reg_layout(
        buffer.dtype, buffer.shape, buffer.layout, gl.num_warps(), variant, ctas
    )
    gl.store(pointer + offsets(buffer.shape[0], buffer.shape[1], layout), buffer.load(layout))
