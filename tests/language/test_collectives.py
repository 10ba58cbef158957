"""Reductions, scans, gathers and changes of shape, against NumPy."""

import numpy as np
import pytest

import gluon
import gluon.language as gl
from support.tiles import FLOATS, INTEGERS, PLANE, check, random, some

# Lane bases that alternate between the axes, and a warp that holds a copy.
INTERLEAVED = gl.DistributedLinearLayout(
    [[4, 0], [0, 8], [0, 1]], [[8, 0], [0, 2], [1, 0], [0, 16], [2, 0]], [[0, 4], [0, 0]], [], [16, 32]
)
MMA = gl.NVMMADistributedLayout([2, 0], [2, 2], [16, 8])
LAYOUTS = {"blocked": PLANE, "interleaved": INTERLEAVED, "mma": MMA, "operand": gl.DotOperandLayout(0, MMA, 2)}


@gluon.jit
def reductions(x, AXIS: gl.constexpr):
    return gl.sum(x, AXIS), x.max(AXIS), gl.min(x, AXIS, keep_dims=True), gl.argmax(x, AXIS), x.argmin(AXIS)


def reduced(x, axis):
    narrow = x.itemsize < 4
    integer = x.dtype.kind in "iub"
    summed = ("int32" if x.dtype.kind == "i" else "uint32") if narrow and integer else x.dtype
    wide = x.astype(("int32" if integer else "float32") if narrow else x.dtype)
    total = wide.sum(axis, dtype=summed if integer else None).astype(summed)
    return [total, wide.max(axis), wide.min(axis, keepdims=True), *np.int32([wide.argmax(axis), wide.argmin(axis)])]


@pytest.mark.parametrize("dtype", some(["bool", *INTEGERS, *FLOATS], "uint8", "int64", "float16"))
def test_reductions_of_every_dtype(dtype):
    x = random(dtype, (16, 32))
    x = x.astype(float).round().astype(dtype) if dtype in FLOATS else x
    check(reductions, [x], reduced(x, 1), 1)


@pytest.mark.parametrize("axis", some([0, -1, None], 0))
@pytest.mark.parametrize("layout", some(LAYOUTS, "interleaved", "mma"))
def test_reductions_over_layouts(layout, axis):
    x = random("int32", (16, 32)) >> 27
    check(reductions, [x], reduced(x, axis), axis, layout=LAYOUTS[layout])


@gluon.jit
def merge_moments(n1, sum1, n2, sum2):
    return n1 + n2, sum1 + sum2


@gluon.jit
def other_reductions(i, x):
    counted = gl.reduce((gl.full_like(i, 1), x.to(gl.float64)), 0, merge_moments)
    return gl.xor_sum(i, 1), gl.reduce_or(i, 0), i.sum(dtype=gl.int64), *counted, *gl.max(x, 1, return_indices=True)


def test_tuples_bits_and_nan():
    i, x = random("int16", (16, 32)), random("float32", (16, 32)).round()
    x[3, 0] = np.nan
    bits = [np.bitwise_xor.reduce(i, 1), np.bitwise_or.reduce(i, 0), i.sum(dtype="int64")]
    best = [np.nanmax(x, 1), np.nanargmax(x, 1).astype("int32")]
    check(other_reductions, [i, x], [*bits, np.full(32, 16, "int16"), x.sum(0, dtype=float), *best])


@gluon.jit
def compose(a0, b0, a1, b1):
    return a0 * a1, b0 * a1 + b1


@gluon.jit
def scans(a, b, AXIS: gl.constexpr):
    forward, backward = [gl.associative_scan((a, b), AXIS, compose, reverse)[1] for reverse in (False, True)]
    return forward, backward, gl.cumsum(b, AXIS), a.cumprod(AXIS)


def recurrence(a, b, axis):
    state = np.moveaxis(b.copy(), axis, 0)
    for step in range(1, len(state)):
        state[step : step + 1] += np.moveaxis(a, axis, 0)[step] * state[step - 1 : step]
    return np.moveaxis(state, 0, axis)


def check_scans(shape, axis, layout=None):
    a, b = random("uint32", shape) | 1, random("uint32", shape, seed=1)
    backward = np.flip(recurrence(np.flip(a, axis), np.flip(b, axis), axis), axis)
    wanted = [recurrence(a, b, axis), backward, b.cumsum(axis, "uint32"), a.cumprod(axis, "uint32")]
    check(scans, [a, b], wanted, axis, layout=layout)


@pytest.mark.parametrize("axis", some([0, 1], 1))
@pytest.mark.parametrize("layout", some(LAYOUTS, "interleaved"))
def test_scans_that_do_not_commute(layout, axis):
    check_scans((16, 32), axis, LAYOUTS[layout])


@pytest.mark.parametrize("length", some([1, 8, 512], 512))
def test_scans_shorter_and_longer_than_a_warp(length):
    check_scans((length,), 0)


@gluon.jit
def moves(x, rows, columns):
    return gl.gather(x, rows, 0), x.gather(columns, 1), gl.flip(x, 0), gl.flip(x)


@pytest.mark.parametrize("dtype", some(["bool", "int8", "float16", "float32", "int64"], "float16"))
def test_gather(dtype):
    x, rows, columns = random(dtype, (16, 32)), random("uint8", (8, 32)) % 16, random("int64", (16, 64)) % 32
    wanted = [np.take_along_axis(x, rows, 0), np.take_along_axis(x, columns, 1), x[::-1], x[:, ::-1]]
    check(moves, [x, rows, columns], wanted)


@gluon.jit
def ordered(x):
    return gl.sort(x), x.sort(0, descending=True), gl.softmax(x, 1)


def test_sort_and_softmax():
    x = random("float32", (8, 16))
    weights = np.exp(x - x.max(1, keepdims=True))
    check(ordered, [x], [np.sort(x), -np.sort(-x, 0), weights / weights.sum(1, keepdims=True)], tolerance=1e-6)


@gluon.jit
def histograms(x, BINS: gl.constexpr):
    return gl.histogram(x, BINS, layout=x.type.layout), gl.histogram(x, BINS, x % 3 == 0, x.type.layout)


@pytest.mark.parametrize("length, bins", [(512, 16), pytest.param(64, 256, marks=pytest.mark.slow)])
def test_histogram(length, bins):
    x = random("int32", length) % (bins + 4)
    wanted = [np.bincount(v[v < bins], minlength=bins).astype("int32") for v in (x, x[x % 3 == 0])]
    check(histograms, [x], wanted, bins)


@gluon.jit
def collatz_steps(value):
    if value < 1:
        return -1, value
    steps = 0
    while value != 1:
        value = value // 2 if value % 2 == 0 else 3 * value + 1
        steps += 1
    return steps, value


@gluon.jit
def pairwise(a0, a1):
    return a0 + a1, a0 - a1


@gluon.jit
def mapped(x):
    return *gl.map_elementwise(collatz_steps, x), gl.map_elementwise(pairwise, x, pack=2)


def test_map_elementwise():
    x = (np.arange(256) % 16 - 2).astype("int32")
    steps = np.int32([-1, -1, -1, 0, 1, 7, 2, 5, 8, 16, 3, 19, 6, 14, 9, 9])[x + 2]
    pairs = np.stack([x[::2] + x[1::2], x[::2] - x[1::2]], 1).ravel()
    check(mapped, [x], [steps, np.minimum(x, 1), pairs])


@gluon.jit
def reshapes(x):
    joined = gl.join(x, ~x)
    cube = x.reshape(4, 4, 32).permute(2, 0, 1)
    column, _ = gl.broadcast(x.xor_sum(1)[:, None], x)
    return x.T, gl.ravel(x), cube, joined, *gl.split(joined), gl.reshape(joined, [16, 64]), column


@pytest.mark.parametrize("layout", some(LAYOUTS, "blocked", "interleaved"))
def test_changes_of_shape(layout):
    x = random("int16", (16, 32))
    joined, column = np.stack([x, ~x], -1), np.bitwise_xor.reduce(x, 1)[:, None] + 0 * x
    wanted = [x.T, x.ravel(), x.reshape(4, 4, 32).transpose(2, 0, 1), joined, x, ~x, joined.reshape(16, 64), column]
    check(reshapes, [x], wanted, layout=LAYOUTS[layout])


@gluon.jit
def converted(x, LAYOUTS: gl.constexpr):
    return [gl.convert_layout(x, layout) for layout in LAYOUTS]


@pytest.mark.parametrize("dtype", some(["bool", "int8", "bfloat16", "float32", "float64"], "bool"))
def test_convert_layout(dtype):
    x = random(dtype, (16, 32))
    check(converted, [x], [x] * len(LAYOUTS), tuple(LAYOUTS.values()))


@gluon.jit
def respelled(x, y, n):
    total = x
    for _ in range(n):
        total = y + total
    if n > 1:
        total = y - total
    return total, gl.convert_layout(x, y.type.layout, assert_trivial=True), x.sum(1)[:, None] + y


def test_a_linear_layout_is_taken_where_the_equal_blocked_one_is():
    x, y = random("int32", (16, 32)), random("int32", (16, 32), seed=1)
    wanted = [y - (x + 3 * y), x, x.sum(1, "int32")[:, None] + y]
    check(respelled, [x, y, np.int32(3)], wanted, layout=[PLANE, gl.to_linear_layout(PLANE, [16, 32]), None])


@gluon.jit
def automatic(x, n):
    total = gl.zeros([16, 32], gl.int32)
    for _ in range(n):
        total += x + gl.arange(0, 16)[:, None] * gl.arange(0, 32)[None, :]
    return (gl.set_auto_layout(total, x.type.layout),)


def test_auto_layouts_follow_their_uses():
    x = random("int32", (16, 32))
    check(automatic, [x, np.int32(2)], [2 * (x + np.outer(range(16), range(32)).astype("int32"))])


@gluon.jit
def products(a, b, c):
    a = gl.convert_layout(a, gl.DotOperandLayout(0, c.type.layout, 0))
    return (gl.dot_fma(a, gl.convert_layout(b, gl.DotOperandLayout(1, c.type.layout, 0)), c),)


@pytest.mark.parametrize("dtype", some(["float16", "float32", "float64", "int8"], "float32"))
def test_dot_fma(dtype):
    wide = {"int8": "int32", "float64": dtype}.get(dtype, "float32")
    a, b, c = ((random("int8", shape) >> 3).astype(wide) for shape in [(16, 16), (16, 32), (16, 32)])
    check(products, [a.astype(dtype), b.astype(dtype), c], [a @ b + c])
