"""The portable language on each target: lane exchanges, conversions, math, atomics and control flow."""

import math

import ml_dtypes
import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.language.amd import cdna3
from gluon_runtime import emulator
from support.amd_kernels import read, write


@pytest.fixture(params=["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1200", "gfx1250"])
def device(request, on):
    return on(request.param)


@gluon.constexpr_function
def line(per_thread, wave_size):
    return gl.BlockedLayout([per_thread], [wave_size], [4], [0])


@gluon.jit
def add(a, b):
    return a + b


@gluon.jit
def collectives_kernel(x, out, LAYOUT: gl.constexpr, OTHER: gl.constexpr):
    tile = read(x, 64, 64, LAYOUT)
    write(out, gl.sum(tile, 1)[:, None].to(tile.dtype) + gl.max(tile, 0)[None, :].to(tile.dtype))
    write(out + 4096, gl.associative_scan(tile, 1, add))
    write(out + 8192, gl.convert_layout(tile, OTHER))


@pytest.mark.parametrize("dtype, across", [("float32", 64), ("int64", 16), ("float16", 4)])
def test_reductions_scans_and_conversions(device, dtype, across):
    size, x = device.warp_size, np.random.default_rng(4).integers(-9, 10, (64, 64))
    across = min(across, size)
    layout = gl.BlockedLayout([2, 1], [size // across, across], [4, 1], [1, 0])
    other = gl.BlockedLayout([1, 2], [2 * size // across, across // 2], [4, 1], [1, 0])
    out = device.put(np.zeros((3, 64, 64), dtype))
    collectives_kernel[(1,)](device.put(x.astype(dtype)), out, layout, other)
    np.testing.assert_array_equal(device.get(out), [x.sum(1)[:, None] + x.max(0), x.cumsum(1), x])


@gluon.jit
def convert_kernel(x, out, SOURCE: gl.constexpr, TARGET: gl.constexpr):
    write(out, gl.convert_layout(read(x, 64, 64, SOURCE), TARGET))


@pytest.mark.parametrize("lane_bit, instruction", [(4, "permlane16.swap"), (5, "permlane32.swap")])
def test_swaps_of_rows(on, lane_bit, instruction):
    registers, lanes = [[1, 0], [2, 0], [4, 0], [8, 0]], [[0, 1 << bit] for bit in range(6)]
    source = gl.DistributedLinearLayout(list(registers), list(lanes), [[16, 0], [32, 0]], [], [64, 64])
    registers[1], lanes[lane_bit] = lanes[lane_bit], registers[1]
    target = gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 64])
    device, x = on("gfx950"), np.arange(4096, dtype="int32").reshape(64, 64)
    convert_kernel[(1,)](device.put(x), out := device.put(np.zeros_like(x)), source, target)
    assert instruction in device.code
    np.testing.assert_array_equal(device.get(out), x)


@gluon.jit
def cast_kernel(x, out, W: gl.constexpr):
    i = gl.arange(0, 2048, line(8, W))
    gl.store(out + i, gl.load(x + i).to(out.dtype.element_ty))


@pytest.mark.parametrize("wide", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "target, narrow",
    [
        *((target, name) for target in ("gfx950", "gfx1200", "gfx1250") for name in ("float8_e4m3fn", "float8_e5m2")),
        ("gfx942", "float8_e4m3fnuz"),
        ("gfx942", "float8_e5m2fnuz"),
    ],
)
def test_floats_of_eight_bits(on, target, narrow, wide):
    device, rng = on(target), np.random.default_rng(5)
    x = (rng.uniform(-1, 1, 2048) * 2.0 ** rng.integers(-8, 8, 2048)).astype("bfloat16").astype(wide)
    if target in ("gfx942", "gfx950"):
        x[:2] = 60000, -60000
    small, back = device.put(np.zeros(2048, narrow)), device.put(np.zeros(2048, wide))
    cast_kernel[(1,)](device.put(x), small, device.warp_size)
    cast_kernel[(1,)](small, back, device.warp_size)
    top = float(ml_dtypes.finfo(narrow).max)
    np.testing.assert_array_equal(device.get(back).astype(float), x.astype(float).clip(-top, top).astype(narrow))


@gluon.jit
def math_kernel(x, out, W: gl.constexpr):
    i = gl.arange(0, 256, line(1, W))
    v = gl.load(x + i)
    results = (gl.exp(v), gl.exp2(v), gl.log(v), gl.sqrt(v), gl.rsqrt(v), gl.erf(v), gl.sin(v), gl.cos(v * 2.0**40))
    for row in gl.static_range(8):
        gl.store(out + row * 256 + i, results[row])


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-6), ("float64", 1e-15)])
def test_math_library(device, dtype, tolerance):
    x = np.linspace(0.1, 9, 256, dtype=dtype)
    math_kernel[(1,)](device.put(x), out := device.put(np.zeros((8, 256), dtype)), device.warp_size)
    x = x.astype(float)
    want = [np.exp(x), 2**x, np.log(x), x**0.5, x**-0.5, [*map(math.erf, x)], np.sin(x), np.cos(x * 2.0**40)]
    np.testing.assert_allclose(device.get(out), want, rtol=tolerance)


@gluon.jit
def tally_kernel(keys, values, sums, W: gl.constexpr, BUFFER: gl.constexpr):
    i = gl.program_id(0) * 512 + gl.arange(0, 512, line(2, W))
    key, value = gl.load(keys + i), gl.load(values + i)
    if BUFFER:
        cdna3.buffer_atomic_add(sums, key, value, mask=key != 3)
    else:
        gl.atomic_add(sums + key, value, mask=key != 3)


def check_tally(device, dtype, buffer):
    rng = np.random.default_rng(6)
    keys, values = rng.integers(0, 40, 1024, "int32"), rng.integers(-3, 4, 1024)
    sums = device.put(np.zeros(40, dtype))
    tally_kernel[(2,)](device.put(keys), device.put(values.astype(dtype)), sums, device.warp_size, buffer)
    np.testing.assert_array_equal(device.get(sums).astype(float), np.bincount(keys, values * (keys != 3)))


@pytest.mark.parametrize("dtype", ["int32", "float32", "float16"])
def test_atomics_that_collide(device, dtype):
    check_tally(device, dtype, False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_buffer_atomics(on, dtype):
    check_tally(on("gfx942"), dtype, True)


@gluon.jit
def bits_kernel(keys, table):
    i = gl.arange(0, 256, line(1, 64))
    key = gl.load(keys + i)
    cdna3.buffer_atomic_xor(table, key, i)
    cdna3.buffer_atomic_or(table + 40, key, i, mask=i % 7 == 0)
    gl.store(keys + i, cdna3.buffer_atomic_and(table + 80, i, key))


def test_buffer_atomics_on_bits(on):
    device, i = on("gfx942"), np.arange(256, dtype="int32")
    key, want = np.random.default_rng(8).integers(0, 40, 256, "int32"), np.arange(336, dtype="int32")
    bits_kernel[(1,)](keys := device.put(key), table := device.put(want))
    np.testing.assert_array_equal(device.get(keys), want[80:])
    np.bitwise_xor.at(want, key, i)
    np.bitwise_or.at(want, key[::7] + 40, i[::7])
    np.testing.assert_array_equal(device.get(table), [*want[:80], *want[80:] & key])


@gluon.jit
def lock_kernel(lock, total, W: gl.constexpr, LOCKED: gl.constexpr):
    i = gl.arange(0, 256, line(1, W))
    if LOCKED:
        while gl.atomic_cas(lock, 0, 1) != 0:
            pass
    gl.store(total + i, gl.load(total + i) + i + gl.program_id(0))
    gl.thread_barrier()
    if LOCKED == 1:
        gl.atomic_xchg(lock, 0)


@pytest.mark.parametrize("shuffle", [None, 1])
@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "gfx1200"])
def test_lock(on, target, shuffle):
    device = on(target)
    lock, total = device.put(np.zeros(1, "int32")), device.put(np.zeros(256, "int32"))
    with emulator.settings(shuffle=shuffle):
        lock_kernel[(5,)](lock, total, device.warp_size, 1)
    np.testing.assert_array_equal(device.get(total), 5 * np.arange(256) + 10)


@pytest.mark.parametrize("locked, kind", [(0, "race"), (2, "deadlock")])
def test_lock_that_is_not_taken_or_not_released(on, locked, kind):
    device = on("gfx942")
    with pytest.raises(gluon.KernelFault, match=f"^{kind}"):
        lock_kernel[(3,)](device.put(np.zeros(1, "int32")), device.put(np.zeros(256, "int32")), 64, locked)


@gluon.jit
def histogram_kernel(x, counts, picked, W: gl.constexpr):
    i = gl.arange(0, 512, line(2, W))
    v = gl.load(x + i)
    gl.store(counts + gl.arange(0, 64, line(1, W)), gl.histogram(v, 64, layout=line(1, W)))
    gl.store(picked + i, gl.gather(v, v * 8, 0))


def test_histogram_and_gather(device):
    x = np.random.default_rng(7).integers(0, 64, 512, "int32")
    counts, picked = device.put(np.zeros(64, "int32")), device.put(np.zeros_like(x))
    histogram_kernel[(1,)](device.put(x), counts, picked, device.warp_size)
    np.testing.assert_array_equal(device.get(counts), np.bincount(x, minlength=64))
    np.testing.assert_array_equal(device.get(picked), x[x * 8])
