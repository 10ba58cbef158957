"""Every family of matrix instruction, fed from global memory and through transposing reads of LDS."""

import ml_dtypes
import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.language.amd import AMDMFMALayout, AMDWMMALayout, cdna3, cdna4, gfx1250, rdna3, rdna4
from support.amd_kernels import read, rows_layout, write

E4, E5, E4_FNUZ, E5_FNUZ = "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"
VERSIONS = {"gfx90a": 2, "gfx942": 3, "gfx950": 4, "gfx1100": 1, "gfx1200": 2, "gfx1250": 3}


@gluon.jit
def staged(pointer, M: gl.constexpr, N: gl.constexpr, layout: gl.constexpr, order: gl.constexpr, W: gl.constexpr):
    shared: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, order)
    tile = read(pointer, M, N, rows_layout(4, W))
    return gl.allocate_shared_memory(tile.dtype, [M, N], shared, tile).load(layout)


@gluon.jit
def dot_kernel(
    x, y, z, MMA: gl.constexpr, K_WIDTH: gl.constexpr, TARGET: gl.constexpr, W: gl.constexpr, LDS: gl.constexpr
):
    a_layout: gl.constexpr = gl.DotOperandLayout(0, MMA, K_WIDTH)
    b_layout: gl.constexpr = gl.DotOperandLayout(1, MMA, K_WIDTH)
    if LDS:
        a, b = staged(x, 64, 128, a_layout, [0, 1], W), staged(y, 128, 64, b_layout, [1, 0], W)
    else:
        a, b = read(x, 64, 128, a_layout), read(y, 128, 64, b_layout)
    c = read(z, 64, 64, MMA)
    if W == 64:
        c = cdna3.mfma(a, b, c)
    elif TARGET == "gfx1100":
        c = rdna3.wmma(a, b, c)
    elif TARGET == "gfx1200":
        c = rdna4.wmma(a, b, c)
    else:
        c = gfx1250.wmma(a, b, c)
    write(z, c)


def check_dot(device, dtypes, layout, k_width, instruction, lds=False, total=None):
    """Small integers keep every sum exact."""
    a_type, b_type = (dtypes, dtypes) if isinstance(dtypes, str) else dtypes
    total = total or {"int8": "int32", "float64": "float64"}.get(a_type, "float32")
    rng, top = np.random.default_rng(1), {"int32": 127, "float16": 3, "bfloat16": 1}.get(total, 4)
    a, b, c = (rng.integers(-top, top + 1, shape) for shape in [(64, 128), (128, 64), (64, 64)])
    x, y, z = device.put(a.astype(a_type)), device.put(b.astype(b_type)), device.put(c.astype(total))
    dot_kernel[(1,)](x, y, z, layout, k_width, device.target, device.warp_size, lds)
    assert instruction in device.code
    np.testing.assert_array_equal(device.get(z).astype(float), a @ b + c)


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize(
    "target, dtypes, per_lane, suffix",
    [
        ("gfx90a", "float32", 1, "f32"),
        ("gfx90a", "float16", 4, "f16"),
        ("gfx90a", "bfloat16", 4, "bf16.1k"),
        ("gfx90a", "int8", 4, "i8"),
        ("gfx942", "float16", 4, "f16"),
        ("gfx942", "int8", 8, ".i8"),
        ("gfx942", (E4_FNUZ, E5_FNUZ), 8, "."),
        ("gfx942", (E5_FNUZ, E4_FNUZ), 8, "."),
        ("gfx950", (E4, E5), 8, "."),
        ("gfx950", (E4, E4), 8, ".fp8.fp8"),
        ("gfx950", "float16", 8, ".f16"),
        ("gfx950", "bfloat16", 8, ".bf16"),
        ("gfx950", "int8", 16, ".i8"),
    ],
)
def test_mfma(on, target, dtypes, per_lane, suffix, size):
    depth = per_lane * 64 // size
    # Triton swaps the operands of a transposed layout, but not their two fp8 formats.
    layout = AMDMFMALayout(VERSIONS[target], [size, size, depth], size == 16 and isinstance(dtypes, str), [2, 2])
    check_dot(on(target), dtypes, layout, per_lane, f"{size}x{size}x{depth}{suffix}")


@pytest.mark.parametrize("transposed", [False, True])
def test_mfma_of_doubles(on, transposed):
    layout = AMDMFMALayout(3, [16, 16, 4], transposed, [2, 2], 64)
    check_dot(on("gfx942"), "float64", layout, 1, "mfma.f64.16x16x4f64")


def test_mfma_in_blocks(on):
    check_dot(on("gfx942"), "float16", AMDMFMALayout(3, [4, 64, 64], False, [4, 1]), 4, "mfma.f32.4x4x4f16")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "target, dtypes, depth, k_width, total, instruction",
    [
        ("gfx1100", "float16", 16, 16, None, "f32.16x16x16.f16"),
        ("gfx1100", "bfloat16", 16, 16, None, "f32.16x16x16.bf16"),
        ("gfx1100", "float16", 16, 16, "float16", "f16.16x16x16.f16"),
        ("gfx1100", "int8", 16, 16, None, "i32.16x16x16.iu8"),
        ("gfx1200", "float16", 16, 8, None, "f32.16x16x16.f16"),
        ("gfx1200", "bfloat16", 16, 4, None, "f32.16x16x16.bf16"),
        ("gfx1200", "float16", 16, 8, "float16", "f16.16x16x16.f16"),
        ("gfx1200", "int8", 16, 8, None, "i32.16x16x16.iu8"),
        ("gfx1200", (E4, E5), 16, 8, None, "f32.16x16x16."),
        ("gfx1250", "float16", 32, 8, None, "f32.16x16x32.f16"),
        ("gfx1250", "bfloat16", 32, 8, None, "f32.16x16x32.bf16"),
        ("gfx1250", "float32", 4, 2, None, "f32.16x16x4.f32"),
        ("gfx1250", (E4, E5), 64, 8, None, "f32.16x16x64."),
        ("gfx1250", (E5, E4), 128, 8, None, "f32.16x16x128."),
    ],
)
def test_wmma(on, target, dtypes, depth, k_width, total, instruction, transposed):
    layout = AMDWMMALayout(VERSIONS[target], transposed, [2, 2], [16, 16, depth])
    check_dot(on(target), dtypes, layout, k_width, f"wmma.{instruction}", total=total)


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize("dtype, per_lane, bits", [("float16", 8, 16), ("bfloat16", 4, 16), ("int8", 16, 8)])
def test_transposing_reads_of_gfx950(on, dtype, per_lane, bits, size):
    layout = AMDMFMALayout(4, [size, size, per_lane * 64 // size], True, [2, 2])
    check_dot(on("gfx950"), dtype, layout, per_lane, f"ds.read.tr{bits}.b64", lds=True)


@pytest.mark.parametrize("dtype, depth, instruction", [("float16", 32, "tr16.b128"), (E4, 64, "tr8.b64")])
def test_transposing_reads_of_gfx1250(on, dtype, depth, instruction):
    layout = AMDWMMALayout(3, True, [2, 2], [16, 16, depth])
    check_dot(on("gfx1250"), dtype, layout, 8, f"ds.load.{instruction}", lds=True)


@gluon.jit
def scaled_kernel(
    x, x_scales, y, y_scales, z, MMA: gl.constexpr, PACKED: gl.constexpr, A: gl.constexpr, B: gl.constexpr,
    W: gl.constexpr, SCALED: gl.constexpr,
):  # fmt: skip
    a_layout: gl.constexpr = gl.DotOperandLayout(0, PACKED if A == "e2m1" else MMA, 16)
    b_layout: gl.constexpr = gl.DotOperandLayout(1, PACKED if B == "e2m1" else MMA, 16)
    a = read(x, 64, 128 if A == "e2m1" else 256, a_layout)
    b = read(y, 128 if B == "e2m1" else 256, 64, b_layout)
    c = read(z, 64, 64, MMA)
    if not SCALED:
        c = cdna4.mfma_scaled(a, None, A, b, None, B, c)
    elif W == 64:
        a_scales = read(x_scales, 64, 8, cdna4.get_mfma_scale_layout(a_layout, [64, 8]))
        b_scales = read(y_scales, 64, 8, cdna4.get_mfma_scale_layout(b_layout, [64, 8]))
        c = cdna4.mfma_scaled(a, a_scales, A, b, b_scales, B, c)
    else:
        a_scales = read(x_scales, 64, 8, gfx1250.get_wmma_scale_layout(a_layout, [64, 8]))
        b_scales = read(y_scales, 64, 8, gfx1250.get_wmma_scale_layout(b_layout, [64, 8]))
        c = gfx1250.wmma_scaled(a, a_scales, A, b, b_scales, B, c)
    write(z, c)


def microscaled(rng, format, scaled):
    """The stored elements, the scales and the value of a matrix whose rows run along k."""
    if format == "e2m1":
        codes = rng.integers(0, 16, (64, 256), np.uint8)
        stored, value = codes[:, 0::2] | codes[:, 1::2] << 4, codes.view(ml_dtypes.float4_e2m1fn)
    else:
        stored = value = rng.integers(-4, 5, (64, 256)).astype(E4 if format == "e4m3" else E5)
    scales = rng.integers(125, 130, (64, 8), np.uint8)
    return stored, scales, value.astype(float) * np.repeat(2.0 ** (scales - 127.0), 32, 1) ** scaled


def check_scaled(device, layout, packed, formats, scaled=True):
    rng = np.random.default_rng(2)
    (x, x_scales, a), (y, y_scales, b) = (microscaled(rng, format, scaled) for format in formats)
    c = rng.integers(-9, 9, (64, 64)).astype("float32")
    args = [device.put(np.ascontiguousarray(each)) for each in (x, x_scales, y.T, y_scales, c)]
    scaled_kernel[(1,)](*args, layout, packed, *formats, device.warp_size, scaled)
    assert "f8f6f4" in device.code
    np.testing.assert_array_equal(device.get(args[-1]), a @ b.T + c)


FORMATS = [("e2m1", "e2m1"), ("e4m3", "e2m1"), ("e2m1", "e5m2"), ("e5m2", "e4m3")]


@pytest.mark.parametrize("formats", FORMATS, ids="-".join)
@pytest.mark.parametrize("shape", [[16, 16, 128], [32, 32, 64]], ids=["16", "32"])
def test_scaled_mfma(on, shape, formats):
    layout = AMDMFMALayout(4, shape, formats[0] == "e2m1", [2, 2])
    check_scaled(on("gfx950"), layout, layout, formats)


def test_scaled_mfma_without_scales(on):
    layout = AMDMFMALayout(4, [16, 16, 128], True, [2, 2])
    check_scaled(on("gfx950"), layout, layout, ("e4m3", "e2m1"), scaled=False)


@pytest.mark.parametrize("formats", FORMATS, ids="-".join)
def test_scaled_wmma(on, formats):
    layout, packed = (AMDWMMALayout(3, True, [2, 2], [16, 16, depth]) for depth in (128, 64))
    check_scaled(on("gfx1250"), layout, packed, formats)
