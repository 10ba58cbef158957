"""`attention()`, its gradients and paged decoding, against NumPy's float64."""

import numpy as np
import pytest

import attention
import hopper_attention
import paged_decode
from support.tiles import on, poison, pretend_multiprocessors

TOLERANCES = {"float16": 3e-3, "bfloat16": 2.4e-2}  # three units in the last place of a result near 1


def inputs(heads, kv_heads, queries, keys, size, dtype, batches=1):
    rng = np.random.default_rng(queries + keys)
    shapes = (heads, queries), (kv_heads, keys), (kv_heads, keys)
    return [rng.standard_normal((batches, *shape, size)).astype(dtype) for shape in shapes]


def assert_close(got, want):
    tolerance = TOLERANCES[got.dtype.name]
    np.testing.assert_allclose(got.astype(float), want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "sizes, dtype, causal",
    [
        on("sm_90", (2, 1, 150, 150, 64), "float16", True, quick=True),
        on("sm_90", (1, 1, 1, 1, 64), "bfloat16", False),
        on("sm_90", (4, 2, 70, 300, 128), "bfloat16", False),
        on("sm_90", (1, 1, 400, 130, 128), "float16", True),
        on("sm_90", (2, 2, 200, 200, 256), "float16", True),
        on("sm_100", (2, 1, 300, 300, 128), "bfloat16", True),
        on("sm_100", (1, 1, 33, 260, 64), "float16", False),
        on("sm_103", (1, 1, 130, 70, 256), "float16", True),
        on("gfx950", (2, 1, 70, 90, 64), "float16", True),
    ],
)
def test_forward(sizes, dtype, causal):
    q, k, v = inputs(*sizes, dtype)
    assert_close(attention.attention(q, k, v, causal, 0.1), attention.reference(q, k, v, causal, 0.1))


@pytest.mark.slow
@pytest.mark.target("sm_90")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size, length", [(64, 1024), (64, 16384), (128, 4096), (256, 4096)])
def test_programs_that_take_several_tiles(size, length, causal, monkeypatch):
    """With the tiling that a large problem of this length gets."""
    tiling = hopper_attention.choose_tiling(2**19 // length, length, size, causal, 132)
    pretend_multiprocessors(monkeypatch, 2)
    q, k, v = inputs(1, 1, 420, 420, size, "float16", batches=2)
    o = poison(q.shape, q.dtype)
    compiled = hopper_attention.launch(q, k, v, o, None, causal, size**-0.5, tiling)
    assert_close(o, attention.reference(q, k, v, causal))
    assert not compiled.n_spills and not compiled.warnings


def gradients(q, k, v, do, causal, scale):
    group = q.shape[1] // k.shape[1]
    q, k, v, do = (x.astype(float).repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v, do))
    p = np.exp(q @ k.swapaxes(2, 3) * scale) * (np.tri(q.shape[2], k.shape[2]) if causal else 1)
    p /= p.sum(3, keepdims=True)
    dp = do @ v.swapaxes(2, 3)
    ds = p * (dp - (p * dp).sum(3, keepdims=True)) * scale
    shared = ds.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ do
    return ds @ k, *(x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in shared)


@pytest.mark.parametrize(
    "sizes, dtype, causal",
    [
        on("sm_90", (2, 1, 150, 150, 64), "float16", True),
        on("sm_90", (2, 2, 67, 200, 128), "bfloat16", False),
        on("sm_90", (1, 1, 100, 300, 128), "float16", True),
        on("sm_90", (1, 1, 301, 5, 64), "float16", False),
    ],
)
def test_backward(sizes, dtype, causal):
    q, k, v = inputs(*sizes, dtype)
    do, lse = np.random.default_rng(0).standard_normal(q.shape).astype(dtype), poison(q.shape[:3], "float32")
    o = attention.forward(q, k, v, causal, 0.1, lse)
    for got, want in zip(attention.backward(q, k, v, o, lse, do, causal, 0.1), gradients(q, k, v, do, causal, 0.1)):
        assert_close(got, want)


@pytest.mark.parametrize(
    "arrays, error, words",
    [
        (inputs(3, 2, 8, 8, 64, "float16"), ValueError, "must divide the query heads"),
        (inputs(1, 1, 8, 8, 96, "float16"), ValueError, "64, 128 or 256"),
        (inputs(1, 1, 8, 8, 64, "float32"), TypeError, "fp16"),
        ([x[0] for x in inputs(1, 1, 8, 8, 64, "float16")], ValueError, "batch, heads, length"),
    ],
)
def test_refusals(arrays, error, words):
    with pytest.raises(error, match=words):
        attention.attention(*arrays)


@pytest.mark.parametrize(
    "heads, kv_heads, size, page, dtype",
    [on("sm_80", 4, 2, 64, 16, "float16", quick=True), on("sm_90", 16, 1, 128, 5, "bfloat16")],
)
def test_paged_decode(heads, kv_heads, size, page, dtype):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((3, heads, size)).astype(dtype)
    k, v = rng.standard_normal((2, 90, page, kv_heads, size)).astype(dtype)
    arrays = q, k, v, rng.permutation(90).reshape(3, 30).astype("int32"), np.array([30 * page, 0, 37], "int32")
    assert_close(paged_decode.paged_decode(*arrays), paged_decode.reference(*arrays))
