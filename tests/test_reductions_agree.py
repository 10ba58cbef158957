"""Every thread that holds the result of a reduction holds the same bits."""

import numpy as np
import pytest

import gluon
import gluon.language as gl


@gluon.jit
def merge_moments(mean, count, other_mean, other_count):
    total = count + other_count
    return mean + (other_mean - mean) * other_count / total, total


@gluon.jit
def either_largest(value, index, other_value, other_index):
    wins = value > other_value
    return gl.where(wins, value, other_value), gl.where(wins, index, other_index)


@gluon.jit
def spread(x, out, KIND: gl.constexpr, SIZE: gl.constexpr, LANES: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [LANES], [4], [0])
    at = gl.arange(0, SIZE, layout)
    values = gl.load(x + gl.program_id(0) * SIZE + at)
    if KIND == "squares":
        found = gl.sum(values * values)
    elif KIND == "mean":
        found = gl.reduce((values, gl.full_like(values, 1)), 0, merge_moments)[0]
    else:
        found = gl.reduce((gl.floor(values), at), 0, either_largest)[1].to(gl.float32)
    thread = gl.arange(0, 4 * LANES, layout)
    gl.store(out + gl.program_id(0) * 4 * LANES + thread, found)


@pytest.mark.parametrize("size", [16, 64, 128])
@pytest.mark.parametrize("kind", ["squares", "mean", "tie"])
@pytest.mark.parametrize("lanes", [32, pytest.param(64, marks=pytest.mark.target("gfx942"))])
def test_all_threads_get_one_result(kind, size, lanes):
    x = np.random.default_rng(0).uniform(0, 3, (16, size)).astype("float32")
    out = np.zeros((16, 4 * lanes), "float32")
    spread[(16,)](x, out, kind, size, lanes)
    assert (out == out[:, :1]).all()
    if kind == "tie":
        assert (np.take_along_axis(x, out[:, :1].astype(int), 1) >= 2).all()
    else:
        np.testing.assert_allclose(out[:, 0], (x * x).sum(1) if kind == "squares" else x.mean(1), rtol=1e-5)
