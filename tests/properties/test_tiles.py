"""Operations that move data between threads, in random layouts, against NumPy."""

import numpy as np
from hypothesis import strategies as st

import gluon
import gluon.language as gl
from gluon.testing import shapes
from support.properties import UNSIGNED, WARPS, layouts, load, noise, seeded, store


def tile(draw, max_elements=2048):
    shape, warps = draw(shapes(max_elements=max_elements)), draw(WARPS)
    return shape, warps, layouts(shape, warps)


@gluon.jit
def convert_kernel(x, out, SHAPE: gl.constexpr, A: gl.constexpr, B: gl.constexpr, AS: gl.constexpr):
    values = load(x, SHAPE, A)
    if AS == "bool":
        values = gl.convert_layout(values & 1 != 0, B).to(values.dtype)
    elif AS == "pointer":
        values = gl.load(gl.convert_layout(x + (values & 0).to(gl.int32), B)) ^ gl.convert_layout(values, B)
    else:
        values = gl.convert_layout(values, B)
    store(out, values)


@seeded
def test_conversion(draw):
    shape, warps, fitting = tile(draw)
    x, kind = noise(shape, draw(UNSIGNED)), draw(st.sampled_from(["int", "int", "float", "bool", "pointer"]))
    out = np.zeros_like(x)
    seen = [array.view(f"f{x.itemsize}") if kind == "float" and x.itemsize > 1 else array for array in (x, out)]
    convert_kernel[(1,)](*seen, shape, draw(fitting), draw(fitting), kind, num_warps=warps)
    np.testing.assert_array_equal(out, {"bool": x & 1, "pointer": x ^ x.flat[0]}.get(kind, x))


@gluon.jit
def add_and_max(a0, b0, a1, b1):
    return a0 + a1, gl.maximum(b0, b1)


@gluon.jit
def reduce_kernel(x, y, sums, peaks, SHAPE: gl.constexpr, LAYOUT: gl.constexpr, AXIS: gl.constexpr, PAIR: gl.constexpr):
    a, b = load(x, SHAPE, LAYOUT), load(y, SHAPE, LAYOUT)
    if PAIR:
        total, peak = gl.reduce((a, b), AXIS, add_and_max)
    else:
        total, peak = gl.sum(a, AXIS).to(a.dtype), gl.max(b, AXIS).to(b.dtype)
    store(sums, total)
    store(peaks, peak)


@seeded
def test_reduction(draw):
    shape, warps, fitting = tile(draw)
    x, y = (
        noise(shape, draw(UNSIGNED)),
        noise(shape, "int32", 1).astype(draw(st.sampled_from(["i1", "i2", "i4", "f4", "f8"]))),
    )
    axis = draw(st.integers(0, len(shape) - 1))
    want = np.atleast_1d(x.sum(axis, x.dtype)), np.atleast_1d(y.max(axis))
    got = [np.zeros_like(array) for array in want]
    reduce_kernel[(1,)](x, y, *got, shape, draw(fitting), axis, draw(st.booleans()), num_warps=warps)
    for pair in zip(got, want):
        np.testing.assert_array_equal(*pair)


@gluon.jit
def compose(a0, b0, a1, b1):
    return a0 * a1, b0 * a1 + b1


@gluon.jit
def scan_kernel(a, b, out, SHAPE: gl.constexpr, LAYOUT: gl.constexpr, AXIS: gl.constexpr, REVERSE: gl.constexpr):
    store(out, gl.associative_scan((load(a, SHAPE, LAYOUT), load(b, SHAPE, LAYOUT)), AXIS, compose, REVERSE)[1])


@seeded
def test_scan_that_does_not_commute(draw):
    shape, warps, fitting = tile(draw, 1024)
    dtype, axis, reverse = draw(UNSIGNED), draw(st.integers(0, len(shape) - 1)), draw(st.booleans())
    a, b = noise(shape, dtype) | 1, noise(shape, dtype, 1)
    out, want = np.zeros_like(b), b.copy()
    scan_kernel[(1,)](a, b, out, shape, draw(fitting), axis, reverse, num_warps=warps)
    factor, state = (x[..., None].swapaxes(0, axis)[:: -1 if reverse else 1] for x in (a, want))
    for step in range(1, len(state)):
        state[step] += factor[step] * state[step - 1]
    np.testing.assert_array_equal(out, want)


@gluon.jit
def gather_kernel(x, at, out, SHAPES: gl.constexpr, LAYOUTS: gl.constexpr, AXIS: gl.constexpr):
    store(out, gl.gather(load(x, SHAPES[0], LAYOUTS[0]), load(at, SHAPES[1], LAYOUTS[1]), AXIS))


@seeded
def test_gather(draw):
    shape, warps, fitting = tile(draw, 1024)
    axis, source = draw(st.integers(0, len(shape) - 1)), draw(fitting)
    if draw(st.booleans()):  # one layout for both is the case that can stay within a warp
        picked, layout = shape, source
    else:
        picked = (*shape[:axis], max(shape[axis] * draw(st.sampled_from([4, 1, 8])) // 4, 1), *shape[axis + 1 :])
        layout = draw(layouts(picked, warps))
    x, at = noise(shape, draw(UNSIGNED)), noise(picked, draw(st.sampled_from(["int32", "int64"])), 1) % shape[axis]
    out = np.zeros(picked, x.dtype)
    gather_kernel[(1,)](x, at, out, (shape, picked), (source, layout), axis, num_warps=warps)
    np.testing.assert_array_equal(out, np.take_along_axis(x, at, axis))
