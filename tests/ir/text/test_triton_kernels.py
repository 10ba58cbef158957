"""The optimized TTGIR of ordinary Triton kernels compiles, and runs right on the emulator with its checks on."""

from importlib.util import find_spec

import numpy as np
import pytest

import gluon
from support.triton_oracle import Oracle
from support.ttgir import assert_fixed_point

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")]
every_target = pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
ROWS = {"x": "*fp32:16", "y": "*fp32:16", "rows": "i32", "columns": "i32"}


@pytest.fixture(scope="module")
def triton():
    with Oracle() as oracle:
        yield oracle


@pytest.fixture
def build(triton, target, tmp_path):
    def compile_by_both(name, signature, constexprs, expect=(), **options):
        text = triton.generate(f"support.triton_kernels:{name}", target, signature, constexprs, **options)
        assert all(word in text for word in expect)
        (path := tmp_path / f"{name}.ttgir").write_text(text)
        compiled = gluon.compile(path)
        assert_fixed_point(compiled.asm["ttgir"])
        return compiled

    with gluon.device(f"emu:{target}"):
        yield compile_by_both


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@every_target
@pytest.mark.parametrize(
    ("name", "programs", "word"), [("softmax", 7, "cf.cond_br"), ("looping_softmax", 2, "scf.for")]
)
def test_softmax(build, name, programs, word):
    x, y = normal(np.float32, 5, 200), np.zeros((5, 200), np.float32)
    build(name, ROWS, {"BLOCK": 256}, [word])[(programs,)](x, y, 5, 200)
    np.testing.assert_allclose(y, softmax(x), rtol=1e-5)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_reductions_and_a_scan(build):
    x, y = normal(np.float32, 3, 700), np.zeros((3, 700), np.float32)
    build("normalize", ROWS, {"BLOCK": 1024})[(3,)](x, y, 3, 700)
    scores = (x - x.mean(1, keepdims=True, dtype=np.float64)) / x.std(1, keepdims=True, dtype=np.float64)
    np.testing.assert_allclose(y, scores.cumsum(1), atol=1e-4)


@pytest.mark.parametrize(
    ("target", "name", "tile", "num_warps", "words"),
    [
        ("sm_80", "matmul", (64, 64, 32), 4, ["async_copy", "tt.dot"]),
        ("sm_90", "matmul", (64, 64, 32), 4, ["async_copy", "isAsync"]),
        ("sm_90", "matmul", (128, 128, 64), 8, ["async_copy", "isAsync"]),
        ("sm_90", "descriptor_matmul", (64, 64, 32), 4, ["tensormap_create", "wait_barrier"]),
        ("sm_100", "matmul", (128, 64, 32), 4, ["tc_gen5_mma"]),
        ("sm_100", "descriptor_matmul", (64, 64, 32), 4, ["tensormap_create", "tc_gen5_mma"]),
        ("gfx942", "matmul", (64, 64, 32), 4, ["buffer_load", "amd_mfma"]),
        ("gfx942", "matmul", (256, 256, 64), 8, ["cond_barrier"]),
    ],
    ids=str,
)
def test_pipelined_matmul(build, name, tile, num_warps, words):
    m, n, k = 100, 80, 272
    a, b, c = normal(np.float16, m, k), normal(np.float16, k, n), np.zeros((m, n), np.float32)
    signature = {"a": "*fp16:16", "b": "*fp16:16", "c": "*fp32:16", "m": "i32", "n": "i32:16", "k": "i32:16"}
    kernel = build(name, signature, dict(zip(("BM", "BN", "BK"), tile)), words, num_warps=num_warps)
    kernel[-(-m // tile[0]), -(-n // tile[1])](a, b, c, m, n, k)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), atol=1e-3)


@every_target
@pytest.mark.parametrize("causal", [False, True])
def test_attention(build, causal):
    heads, length, depth = 2, 256, 64
    q, k, v = normal(np.float16, 3, heads, length, depth)
    out = np.zeros_like(q)
    signature = dict.fromkeys(("q", "k", "v", "out"), "*fp16:16") | {"length": "i32:16", "scale": "fp32"}
    kernel = build("attention", signature, {"BM": 64, "BN": 64, "D": depth, "CAUSAL": causal})
    kernel[length // 64, heads](q, k, v, out, length, 0.125)
    scores = q.astype(np.float32) @ k.astype(np.float32).swapaxes(1, 2) / 8
    scores = np.where(np.tri(length, dtype=bool) | (not causal), scores, -np.inf)
    np.testing.assert_allclose(out, softmax(scores) @ v.astype(np.float32), atol=2e-3)
