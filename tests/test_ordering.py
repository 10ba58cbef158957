"""Sorting and the positions of extremes, on the values where keys and shortcuts could go wrong."""

import ml_dtypes
import numpy as np
import pytest

import gluon
import gluon.language as gl

DTYPES = ["bool", "int8", "uint16", "int64", "float16", "float32", "float64", "bfloat16", "float8_e4m3fn"]
ROWS = 4


def awkward(dtype, extent):
    """Many ties. Floats have both zeros, both infinities, NaNs of both signs, and a row of nothing else."""
    rng, dtype = np.random.default_rng(extent), np.dtype(getattr(ml_dtypes, dtype, dtype))
    if dtype.kind in "biu":
        ends = (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return rng.choice(np.array([*ends, 0, 1, 2, 3, 100], dtype), (ROWS, extent))
    x = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2.5, -7], (ROWS, extent))
    x[1], x[2] = np.nan, rng.choice([np.nan, -np.inf], extent)
    return x.astype(dtype)


def ranks(x):
    return np.unique(x if x.dtype.kind in "biu" else x.astype("float64"), return_inverse=True)[1].reshape(x.shape)


@gluon.jit
def store_rows(out, x):
    at = gl.arange(0, x.shape[0])[:, None] * x.shape[1] + gl.arange(0, x.shape[1])[None, :]
    gl.store(out + at, x)


@gluon.jit(choose_layouts=True)
def leaders(x, alone, values, places, N: gl.constexpr, K: gl.constexpr, DESCENDING: gl.constexpr):
    x = gl.load(x + gl.arange(0, 4)[:, None] * N + gl.arange(0, N)[None, :])
    store_rows(alone, gl.topk(x, K, descending=DESCENDING))
    found, origins = gl.topk(x, K, descending=DESCENDING, return_indices=True)
    store_rows(values, found)
    store_rows(places, origins)


@pytest.mark.parametrize(
    "dtype, extent, k, descending",
    [
        *((dtype, 32, 32 if i % 2 else 4, i % 3 == 0) for i, dtype in enumerate(DTYPES)),
        *(("float32", 128, k, True) for k in (1, 16)),
        *(("float32", 48, k, False) for k in (2, 32)),
    ],
)
def test_the_first_k_are_those_of_a_stable_sort(dtype, extent, k, descending):
    x = awkward(dtype, extent)
    alone, values, places = *np.zeros((2, ROWS, k), x.dtype), np.zeros((ROWS, k), "int32")
    leaders[(1,)](x, alone, values, places, extent, k, descending)
    order = np.argsort(-ranks(x) if descending else ranks(x), kind="stable")[:, :k]
    np.testing.assert_array_equal(places, order)
    for found in alone, values:
        np.testing.assert_array_equal(found.astype("float64"), np.take_along_axis(x, order, 1).astype("float64"))


@gluon.jit(choose_layouts=True)
def extremes(x, out, N: gl.constexpr):
    rows = gl.arange(0, 4)
    x = gl.load(x + rows[:, None] * N + gl.arange(0, N)[None, :])
    gl.store(out + rows, gl.argmax(x, 1))
    gl.store(out + 4 + rows[:, None], gl.argmin(x, 1, keep_dims=True))
    gl.store(out + 8, gl.argmax(x))


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_extreme_is_the_first_of_its_kind_and_never_a_nan_beside_a_number(dtype):
    x, out = awkward(dtype, 64), np.zeros(9, "int32")
    extremes[(1,)](x, out, 64)
    is_nan = np.isnan(x.astype("float64"))
    rising, falling = np.where(is_nan, -1, ranks(x)), np.where(is_nan, x.size, ranks(x))
    assert out.tolist() == [*rising.argmax(1), *falling.argmin(1), rising.argmax()]
