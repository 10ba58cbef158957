"""Cheaper forms of arithmetic: that they are chosen, and that they hold at the edges of the float range."""

import numpy as np
import pytest

import gluon
import gluon.language as gl

pytestmark = pytest.mark.target("sm_90")
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [32, 1], [4, 1], [1, 0]))
LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def by_rows(x, divisors, out, HOW: gl.constexpr):
    rows = gl.arange(0, 128, gl.SliceLayout(1, ROWS))[:, None]
    at = rows * 8 + gl.arange(0, 8, gl.SliceLayout(0, ROWS))[None, :]
    divisor = gl.load(divisors + rows)
    gl.store(out + at, gl.load(x + at) / (gl.sqrt(divisor) if HOW == "root" else divisor))


@pytest.mark.parametrize("how", ["plain", "root"])
def test_a_row_shares_its_divisors_reciprocal(how):
    rng = np.random.default_rng(0)
    divisors = (rng.uniform(1, 1.99, (128, 1)) * 2.0 ** np.linspace(-140, 127, 128).round()[:, None]).astype("float32")
    if how == "root":
        divisors = np.maximum(divisors, np.float32(2**-126))
    exact = np.sqrt(divisors.astype(float)) if how == "root" else divisors.astype(float)
    x, out = (rng.uniform(-1, 1, (128, 8)) * exact).astype("float32"), np.zeros((128, 8), "float32")
    ptx = by_rows[(1,)](x, divisors, out, how).asm["ptx"]
    np.testing.assert_allclose(out, x / exact, rtol=4e-7)
    assert (ptx.count("rcp.approx"), ptx.count("div."), "selp" in ptx) == (1, 0, how == "plain")


@gluon.jit
def logistic(x, out, exponentials, KEEP: gl.constexpr):
    i = gl.arange(0, 128, LINE)
    exponential = gl.exp(-gl.load(x + i))
    gl.store(out + i, 3 / (1 + exponential))
    if KEEP:
        gl.store(exponentials + i, exponential)


@pytest.mark.parametrize("keep", [False, True])
def test_an_exponential_flushes_only_where_a_sum_hides_it(keep):
    x = np.linspace(-88.5, 100, 128, dtype="float32")
    out, exponentials = np.zeros_like(x), np.zeros_like(x)
    ptx = logistic[(1,)](x, out, exponentials, keep).asm["ptx"]
    np.testing.assert_allclose(out, 3 / (1 + np.exp(-x.astype(float))), rtol=1e-5)
    assert ("ex2.approx.ftz" in ptx, "div." in ptx) == (not keep, False)
    assert not keep or exponentials[-1] > 0


@gluon.jit
def extremes(x, out):
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    rows = gl.arange(0, 8, gl.SliceLayout(1, layout))
    tile = gl.load(x + rows[:, None] * 32 + gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :])
    gl.store(out + rows, gl.max(tile, 1))
    gl.store(out + 8 + rows, gl.min(tile, 1))


def test_float_extremes_across_a_warp_take_no_shuffle_and_skip_nan():
    x = np.random.default_rng(0).standard_normal((8, 32)).astype("float32")
    x[1], x[2], x[3], x[4] = abs(x[1]), -abs(x[2]), np.nan, -np.inf
    x[5, :2], x[7] = (np.inf, -np.inf), x[7] * 1e-42
    x[[4, 6], :4] = np.array([0x7F800001, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF], "uint32").view("float32")
    out = np.zeros((2, 8), "float32")
    ptx = extremes[(1,)](x, out).asm["ptx"]
    numbers = np.where(np.isnan(x), np.nan, x)
    np.testing.assert_array_equal(out, [np.fmax.reduce(numbers, 1), np.fmin.reduce(numbers, 1)])
    assert "shfl.sync.bfly" not in ptx
