"""What overlaps: products, warpgroups, the tiles of a persistent kernel, and the loads of loops without products."""

import re

import numpy as np
import pytest

import gluon
import gluon.language as gl
from support.shipped import jit, normal, tile

pytestmark = pytest.mark.target("sm_90")


def integers(*shape, dtype="float16"):
    return np.random.default_rng(shape).integers(0, 2, shape).astype(dtype)


@gluon.jit(choose_layouts=True, do_not_specialize=["n"])
def chain(q, k, v, out, n, M: gl.constexpr, SCALES: gl.constexpr):
    rows, at, acc = gl.arange(0, M), gl.arange(0, 32), gl.zeros([M, 32], gl.float32)
    queries = gl.load(tile(q, rows, at, 32))
    for _ in range(2):
        for i in range(n):
            keys, values = gl.load(tile(k + i * 1024, at, at, 32)), gl.load(tile(v + i * 1024, at, at, 32))
            weights = gl.dot(queries, keys.T) % 4
            if SCALES:
                acc = acc % 8
            else:
                weights *= gl.dot(queries, values.T) % 2
            acc += gl.dot(weights.to(gl.float16), values)
    gl.store(tile(out, rows, at, 32), acc)


@pytest.mark.parametrize(
    ("warps", "stages", "scales"),
    [
        (8, 3, True),
        (8, 3, False),
        pytest.param(8, 4, True, marks=pytest.mark.slow),
        pytest.param(8, 2, True, marks=pytest.mark.slow),
        pytest.param(4, 3, False, marks=pytest.mark.slow),
    ],
)
def test_a_chain_of_products(warps, stages, scales):
    q, k, v = integers(16 * warps, 32), integers(6, 32, 32), integers(7, 32, 32)
    for n in (0, 1, 6):
        out, acc = np.ones(q.shape, "float32"), np.zeros(q.shape)
        compiled = chain[(1,)](q, k, v, out, n, len(q), scales, num_warps=warps, num_stages=stages)
        for i in [*range(n)] * 2:
            weights = q @ k[i].T % 4 * (1 if scales else q @ v[i].T % 2)
            acc = (acc % 8 if scales else acc) + weights @ v[i]
        np.testing.assert_array_equal(out, acc)
    assert ("in turns" in str(compiled.report())) == (warps == 8 and stages > 2)


@gluon.jit(choose_layouts=True, do_not_specialize=["tiles", "k"])
def persistent(a, b, c, tiles, k, FLATTEN: gl.constexpr):
    at = gl.arange(0, 64)
    for index in gl.range(gl.program_id(0), tiles, gl.num_programs(0), flatten=FLATTEN):
        acc = gl.zeros([64, 64], gl.float32)
        for i in range(k):
            acc += gl.dot(
                gl.load(tile(a + index * 64 * 192 + i * 64, at, at, 192)), gl.load(tile(b, i * 64 + at, at, 64))
            )
        gl.store(tile(c + index * 4096, at, at, 64), acc.to(gl.float16))


@pytest.mark.parametrize(
    "target",
    [
        "sm_90",
        *(pytest.param(x, marks=[pytest.mark.target(x), pytest.mark.slow]) for x in ("sm_80", "sm_100", "gfx950")),
    ],
)
def test_flatten_starts_the_next_tile_before_the_stores(target):
    a, b = integers(3, 64, 192), integers(192, 64)
    for tiles, k in (3, 3), (1, 1), (3, 0):
        c = np.zeros((3, 64, 64), "float16")
        ttgir = persistent[(2,)](a, b, c, tiles, k, True).asm["ttgir"]
        np.testing.assert_array_equal(c[:tiles], a[:tiles, :, : 64 * k] @ b[: 64 * k])
    assert "async_copy" in ttgir[ttgir.rindex("async_wait") : ttgir.index("tt.store")]


@jit
def short(a, c, TRIPS: gl.constexpr):
    at, acc = gl.arange(0, 64), gl.zeros([64, 64], gl.float32)
    for i in range(TRIPS):
        square = gl.load(tile(a + i * 4096, at, at, 64))
        acc += gl.dot(square, square)
    gl.store(tile(c, at, at, 64), acc)


def test_a_ring_has_no_more_slots_than_its_loop_has_iterations():
    a, c = integers(2, 64, 64), np.zeros((64, 64), "float32")
    assert "memdesc<2x64x64xf16" in short[(1,)](a, c, 2, num_stages=4).asm["ttgir"]
    np.testing.assert_array_equal(c, (a @ a).sum(0))


@gluon.jit(choose_layouts=True, do_not_specialize=["n"])
def gathered_maxima(x, picks, out, n):
    total = 0.0
    for i in range(n):
        total += gl.max(gl.load(x + gl.load(picks + i) * 512 + gl.arange(0, 512)))
    gl.store(out, total)


def test_a_loop_that_only_reads_keeps_its_next_tiles_in_registers():
    x = normal(4, 512).round()
    for n in (0, 1, 5):
        picks, out = np.arange(max(n, 1), dtype="int32") * 3 % 4, np.ones(1, "float32")
        compiled = gathered_maxima[(1,)](x, picks, out, n)
        assert out == x[picks[:n]].max(1).sum()
    assert "fetched into registers" in str(compiled.report())


@jit
def merged(parts, weights, out, n):
    at, total = gl.arange(0, 128), gl.zeros([128], gl.float32)
    for i in range(n):
        total += gl.load(parts + i * 128 + at) * gl.exp(gl.load(weights + i))
    gl.store(out + at, total)


def test_a_short_loop_is_left_to_the_assembler():
    compiled = gluon.compile(merged, ["*bf16:16", "*fp32:16", "*fp32:16", "i32"], target="sm_90")
    assert "fetched" not in str(compiled.report())


@jit
def recurrence(old, new, n):
    at = gl.arange(0, 128)
    for i in range(n):
        gl.store(new + i * 128 + at, gl.load(old + i * 128 + at) + 1)


def test_a_loop_that_stores_sees_its_stores_through_another_argument():
    x = np.zeros((6, 128), "float32")
    compiled = recurrence[(1,)](x, x[1:], 5)
    np.testing.assert_array_equal(x[:, 0], np.arange(6))
    assert "fetched into the cache" in str(compiled.report())


@jit
def doubled(x, out, n):
    at = gl.arange(0, 1024)
    gl.store(out + at, 2 * gl.load(x + at, at < n), at < n)


def test_a_length_that_is_no_multiple_of_16_still_gets_vectors():
    x, out = integers(1024), np.zeros(1024, "float16")
    assert "ld.global.v4" in doubled[(1,)](x, out, 1003).asm["ptx"]
    np.testing.assert_array_equal(out, np.where(np.arange(1024) < 1003, 2 * x, 0))


def test_no_wide_product_is_left_beside_wgmmas():
    signature = ["*fp16:16"] * 3 + ["i32"] * 2
    ptx = gluon.compile(persistent, signature, {"FLATTEN": False}, "sm_90").asm["ptx"]
    assert "wgmma.mma_async" in ptx and not re.search(r"mul\.wide.* 2;", ptx)
