"""Operands whose products are exact in any order, for the tests of the library's matmuls."""

import ml_dtypes  # noqa: F401  (gives NumPy the names of bfloat16 and fp8)
import numpy as np
import pytest

from gluon.kernels import replays
from gluon.kernels.gemm import routes


def whole(shape, dtype="float16", order="r", seed=0):
    """Small whole numbers. The order is by rows or by columns, and in capitals it is misaligned too."""
    values = np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)
    stored = values.swapaxes(-1, -2) if order in "cC" else values
    pitch = -(-stored.shape[-1] // 16) * 16 + order.isupper()
    view = np.full((*stored.shape[:-1], pitch), np.nan, dtype)[..., int(order.isupper()) :][..., : stored.shape[-1]]
    view[...] = stored
    return view.swapaxes(-1, -2) if order in "cC" else view


def operands(m, n, k, dtype="float16", orders="rc"):
    return whole((m, k), dtype, orders[0]), whole((k, n), dtype, orders[1], 1)


def powers_of_two(shape, seed=0):
    return (2.0 ** np.random.default_rng([seed, *shape]).integers(-2, 2, shape)).astype("float32")


def scaled(x, scale):
    """In float64, with each factor spread over its elements."""
    for axis in -2, -1:
        if scale.ndim and scale.shape[axis] not in (1, x.shape[axis]):
            scale = scale.repeat(128, axis).take(range(x.shape[axis]), axis)
    return x.astype(float) * scale


def assert_exact(got, want):
    assert got.shape == want.shape
    np.testing.assert_array_equal(got.astype(float), want.astype(got.dtype).astype(float))


def assert_is_product(c, a, b):
    assert_exact(c, a.astype(float) @ b.astype(float))


@pytest.fixture
def launched(monkeypatch, request):
    """The module and name of each kernel that the library launches. None of them may spill or be serialized."""
    found, launch = [], replays.launch
    if marker := request.node.get_closest_marker("target"):  # a GPU that stands in for an older one takes its route
        family = routes.family_of(marker.args[0])
        monkeypatch.setattr(routes, "family_of", lambda target: family)

    def watched(kernel, grid, *args, **options):
        compiled = launch(kernel, grid, *args, **options)
        assert not compiled.n_spills and not compiled.warnings
        found.append(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.name}".removesuffix("_kernel"))
        return compiled

    monkeypatch.setattr(replays, "launch", watched)
    monkeypatch.setattr(replays.Replayed, "__call__", lambda self, *args: self.function(*args))
    return found
