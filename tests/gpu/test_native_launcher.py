"""The native launcher on a real GPU, with the arrays of torch and CuPy."""

import sys
import threading
import warnings

import pytest

import gluon
from gluon.kernels import attention, flash_attn_with_kvcache, matmul
from support.launch_kernels import axpy, describe, double_tiles, fresh


@pytest.fixture
def torch(monkeypatch):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    monkeypatch.delenv("GLUON_DEVICE", raising=False)
    monkeypatch.delenv("GLUON_NATIVE_LAUNCHER", raising=False)
    return torch


def natively(function):
    """The result of a call that has been repeated, which must not have gone through Python's launch paths."""
    for _ in range(2):
        function()
    entered = []
    sys.setprofile(lambda frame, *_: frame.f_code.co_name in ("launch", "_in_python") and entered.append(frame.f_code))
    try:
        result = function()
    finally:
        sys.setprofile(None)
    assert not entered
    return result


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_aligned_and_unaligned_views(torch, library):
    arrays = pytest.importorskip(library)
    whole = arrays.asarray(torch.arange(200.0, device="cuda"))
    for x in whole[:128], whole[1:129], whole[4:132]:
        out = arrays.zeros_like(x)
        natively(lambda: axpy[(1,)](x, x, out, 128, 2.0))  # noqa: B023
        assert (out == 3 * x).all()


def test_tensors_that_have_no_plain_memory_are_refused(torch):
    x = torch.ones(128, device="cuda")
    natively(lambda: axpy[(1,)](x, x, x, 128, 0.0))
    negated = torch.ones(128, device="cuda", dtype=torch.complex64).conj().imag
    for wrong in x.to_sparse(), x.to("meta"), x.cpu(), negated:
        with pytest.raises(gluon.LaunchError):
            axpy[(1,)](x, wrong, x, 128, 0.0)
    with pytest.raises(gluon.LaunchError, match="no dense memory"):
        torch.vmap(lambda row: axpy[(1,)](x, row, x, 128, 0.0))(x[None])


def test_descriptors_follow_their_shapes_and_addresses(torch):
    if gluon.device("cuda").target != "sm_90":
        pytest.skip("needs sm_90")
    source = torch.randn(96, 256, device="cuda")
    for rows, columns in (64, 128), (50, 100), (33, 128):
        x, out = source[96 - rows :, 8 : 8 + columns], torch.zeros(64, 128, device="cuda")
        natively(lambda: double_tiles[(2, 2)](describe(x), describe(out[:rows, :columns])))  # noqa: B023
        assert torch.equal(out[:rows, :columns], 2 * x) and not out[rows:].any() and not out[:, columns:].any()


def test_replays_tell_strides_apart_and_give_ordinary_tensors(torch):
    a, b = (torch.randn(64, 64, device="cuda").half() for _ in range(2))
    for left, right in (a, b), (a.T, b), (a, b.T), (a, a), (b, a), (a[:1], torch.nn.Parameter(b, False)):
        result = natively(lambda: matmul(left, right))  # noqa: B023
        torch.testing.assert_close(result, left @ right, atol=0.02, rtol=0.01)
    assert result.is_contiguous() and not result.is_inference() and result.untyped_storage().resizable()
    with torch.inference_mode():
        assert matmul(a, b).is_inference()


def test_replays_in_graphs_and_on_new_threads(torch):
    q, k, v = (torch.randn(1, 2, 200, 64, device="cuda").half() for _ in range(3))
    natively(lambda: attention(q, k, v))
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        results.append(attention(q, k, v))
    v.normal_()
    graph.replay()
    thread = threading.Thread(target=lambda: results.append(attention(q, k, v)))
    thread.start()
    thread.join()
    with gluon.settings.using(native_launcher=False):
        assert len(results) == 2 and all(torch.equal(result, attention(q, k, v)) for result in results)


def test_loops_whose_lengths_grow(torch):
    q, k, v = (
        torch.randn(2, heads, length, 64, device="cuda").half() for heads, length in ((8, 1), (2, 400), (2, 400))
    )
    x, w = torch.randn(400, 256, device="cuda").half(), torch.randn(256, 128, device="cuda").half()
    token, *caches = (each.transpose(1, 2) for each in (q, k, v))
    steps = [
        lambda n: attention(q, k[:, :, :n], v[:, :, :n]),
        lambda n: attention(q, k[:, :, :n].contiguous(), v[:, :, :n].contiguous()),
        lambda n: flash_attn_with_kvcache(token, *caches, cache_seqlens=n),
        lambda n: matmul(x[:n], w),
    ]
    for step in steps:
        results = [step(n) for n in range(240, 290)]
        with gluon.settings.using(native_launcher=False):
            assert all(torch.equal(result, step(n)) for n, result in enumerate(results, 240))


def test_a_bare_launch_under_torch_compile_only_breaks_the_graph(torch):
    kernel, x = fresh(axpy), torch.ones(128, device="cuda")

    def function(x):
        out = x + 1
        kernel[(1,)](x, x, out, 128, 2.0)
        return out * 2

    natively(lambda: function(x))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        compiled = torch.compile(function, backend="eager")
        assert all((compiled(x) == 6).all() for _ in range(3))
    assert not [each for each in caught if "builtin" in str(each.message)]
