"""Runs a kernel function on whole arrays, so that a test only states inputs and expected results."""

import ml_dtypes  # noqa: F401  (gives NumPy the names of bfloat16 and fp8)
import numpy as np
import pytest

import gluon
import gluon.language as gl

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
FP8 = ["float8_e4m3fn", "float8_e5m2"]
LINE = gl.BlockedLayout([2], [32], [4], [0])
PLANE = gl.BlockedLayout([1, 2], [4, 8], [2, 2], [1, 0])


def some(names, *quick):
    """Parameters of which only `quick` run by default."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def on(target, *values, quick=False):
    """Parameters of a test that runs on `target`."""
    marks = [pytest.mark.target(target), *([] if quick else [pytest.mark.slow])]
    return pytest.param(*values, marks=marks, id="-".join(map(str, (target, *values))))


def pretend_multiprocessors(monkeypatch, count):
    """Makes persistent kernels take several tiles of a small problem."""
    monkeypatch.setattr(type(gluon.device_of()), "multiprocessors", property(lambda _: count), raising=False)


def random(dtype, shape=256, seed=0):
    """Integers over their whole range, and floats of moderate size."""
    rng = np.random.default_rng(seed)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if dtype in INTEGERS:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return (rng.standard_normal(shape) * 4).astype(dtype)


def poison(shape, dtype):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[...] = 1 if array.dtype == bool else 0x5A
    return array


def assert_same(got, want, tolerance=0.0, what=""):
    want = np.asarray(want)
    assert got.shape == want.shape, what
    if got.dtype.kind in "iub":
        np.testing.assert_array_equal(got, want, what)
    else:
        np.testing.assert_allclose(got.astype(float), want.astype(float), tolerance, tolerance, err_msg=what)


@gluon.constexpr_function
def sliced(layout, rank, dim):
    for other in reversed(range(rank)):
        layout = layout if other == dim else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def offsets(shape: gl.constexpr, layout: gl.constexpr):
    """The row-major position of each element of a tile."""
    rank: gl.constexpr = len(shape)
    total = gl.zeros(shape, gl.int32, layout)
    for dim in gl.static_range(rank):
        along = gl.arange(0, shape[dim], sliced(layout, rank, dim))
        total = total * shape[dim] + along.expand_dims([other for other in range(rank) if other != dim])
    return total


@gluon.jit
def load_tile(pointer, shape: gl.constexpr, layout: gl.constexpr):
    return gl.load(pointer + offsets(shape, layout) if shape else pointer)


@gluon.jit
def store_tile(pointer, tile):
    gl.store(pointer + offsets(tile.shape, tile.type.layout) if tile.shape else pointer, tile)


@gluon.jit
def _apply(inputs, outputs, FN: gl.constexpr, SHAPES: gl.constexpr, LAYOUTS: gl.constexpr, EXTRA: gl.constexpr):
    results = FN(*[load_tile(*each) for each in zip(inputs, SHAPES[0], LAYOUTS)], *EXTRA)
    gl.static_assert(len(results) == len(outputs), f"there are {len(results)} results")
    for k, result in enumerate(results):
        gl.static_assert(result.dtype == outputs[k].dtype.element_ty, f"result {k} has the dtype {result.dtype}")
        gl.static_assert(result.shape == SHAPES[1][k], f"result {k} has the shape {result.shape}")
        store_tile(outputs[k], result)


def check(fn, inputs, wanted, *constants, layout=None, tolerance=0.0, **options):
    """`fn(*tiles, *constants)` must return tensors with the dtypes, shapes and values of `wanted`."""
    inputs, wanted = [np.array(x) for x in inputs], [np.asarray(x) for x in wanted]
    layouts = layout if isinstance(layout, list) else [layout or (PLANE if x.ndim == 2 else LINE) for x in inputs]
    outputs = [poison(x.shape, x.dtype) for x in wanted]
    shapes = tuple(tuple(x.shape for x in arrays) for arrays in (inputs, wanted))
    flat = (tuple(x.reshape(-1) for x in arrays) for arrays in (inputs, outputs))
    compiled = _apply[(1,)](*flat, fn, shapes, tuple(layouts), constants, **options)
    for k, (got, want) in enumerate(zip(outputs, wanted)):
        assert_same(got, want, tolerance, f"result {k}")
    return compiled
