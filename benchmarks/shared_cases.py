"""Inputs, launches and references for the kernels of `shared_kernels.py`, on torch's or NumPy's arrays.

A case takes the loaded kernels and a maker of arrays, which chooses between the full size and a small one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

LOG2_E = math.log2(math.e)


@dataclass
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    results: Callable[[], tuple[Any, Any]]  # what the kernel gave, and what it should have
    tolerance: float = 0.0  # relative to the largest result
    options: dict[str, int] = field(default_factory=dict)

    def __call__(self):
        return self.kernel[self.grid](*self.args, **self.options)

    def compile(self):
        return self.kernel.warmup(*self.args, grid=self.grid, **self.options)

    def error(self) -> float:
        got, want = self.results()
        return float(abs(got - want).max() / abs(want).max())


class HostArrays:
    """NumPy's, at sizes for the emulator."""

    xp = np

    def __init__(self):
        import ml_dtypes  # noqa: F401  (registers the narrow types' names)

        self.rng = np.random.default_rng(0)

    def size(self, full, small):
        return small

    def normal(self, shape, dtype):
        return self.rng.standard_normal(shape).astype(dtype)

    def integers(self, shape, low, high):
        return self.rng.integers(low, high, shape, "int32")

    def zeros(self, shape, dtype):
        return np.zeros(shape, dtype)

    def wide(self, array):
        return array.astype("float64")

    def count(self, n):
        return np.arange(n)

    def erf(self, array):
        return np.vectorize(math.erf)(array)


class DeviceArrays:
    """Torch's, at full size."""

    def __init__(self):
        import torch

        self.xp, self.erf = torch, torch.erf
        torch.manual_seed(0)

    def size(self, full, small):
        return full

    def normal(self, shape, dtype):
        return self.xp.randn(shape, device="cuda").to(getattr(self.xp, dtype))

    def integers(self, shape, low, high):
        return self.xp.randint(low, high, shape, device="cuda", dtype=self.xp.int32)

    def zeros(self, shape, dtype):
        return self.xp.zeros(shape, device="cuda", dtype=getattr(self.xp, dtype))

    def wide(self, array):
        return array.double()

    def count(self, n):
        return self.xp.arange(n, device="cuda")


def _block(n):
    return 1 << (n - 1).bit_length()


def _softmax(xp, x):
    weights = xp.exp(x - xp.amax(x, -1)[..., None])
    return weights / weights.sum(-1)[..., None]


def copy(k, a, dtype, ragged=0):
    n = a.size(1 << 26, 4096) - ragged
    x, out = a.normal((n,), dtype), a.zeros((n,), dtype)
    return Launch(k.copy, (-(-n // 1024),), (x, out, n, 1024), lambda: (a.wide(out), a.wide(x)))


def swiglu(k, a, skip=0):
    n = a.size(1 << 25, 4096)
    gate, up = (a.normal((n + skip,), "bfloat16")[skip:] for _ in range(2))
    out = a.zeros((n,), "bfloat16")

    def results():
        return a.wide(out), a.wide(gate) / (1 + a.xp.exp(-a.wide(gate))) * a.wide(up)

    return Launch(k.swiglu, (n // 2048,), (gate, up, out, n, 2048), results, 4e-3)


def gelu(k, a):
    n = a.size(1 << 25, 4096)
    x, out = a.normal((n,), "float16"), a.zeros((n,), "float16")

    def results():
        return a.wide(out), a.wide(x) * (1 + a.erf(a.wide(x) / math.sqrt(2))) / 2

    return Launch(k.gelu, (n // 2048,), (x, out, n, 2048), results, 5e-4)


def divide(k, a):
    n = a.size(1 << 25, 2048)
    x, out = a.integers((n,), 0, 1 << 30), a.zeros((n,), "int32")
    args = x, out, n, 37, 1024
    return Launch(
        k.divide, (n // 1024,), args, lambda: (a.wide(out), a.wide(x // 37 + x % 37 + x // 8 + a.count(n) % 3))
    )


def quantize(k, a):
    n = a.size(1 << 18, 64)
    x, out, scales = a.normal((n, 128), "bfloat16"), a.zeros((n, 128), "float8_e4m3fn"), a.zeros((n, 1), "float32")
    args = x, out, scales, n, 32
    return Launch(k.quantize, (n // 32,), args, lambda: (a.wide(out) * a.wide(scales), a.wide(x)), 0.04)


def scatter_add(k, a):
    n, bins = a.size((1 << 23, 1 << 18), (1024, 64))
    keys, values, sums = a.integers((n,), 0, bins), a.integers((n,), -99, 99), a.zeros((bins,), "int32")
    args = keys, values, sums, n, 512
    return Launch(k.scatter_add, (n // 512,), args, lambda: (a.wide(sums), a.xp.bincount(keys, a.wide(values), bins)))


def transpose(k, a, dtype, vector):
    m, n = a.size((8192, 4096), (128, 64))
    x, out = a.normal((m, n), dtype), a.zeros((n, m), dtype)
    return Launch(k.transpose, (m // 64, n // 64), (x, out, m, n, 64, vector), lambda: (a.wide(out), a.wide(x).T))


def transpose_shared(k, a):
    m, n = a.size((8192, 4096), (128, 64))
    x, out = a.normal((m, n), "float16"), a.zeros((n, m), "float16")
    return Launch(k.transpose_shared, (m // 64, n // 64), (x, out, m, n, 64), lambda: (a.wide(out), a.wide(x).T))


def softmax(k, a, dtype, n, vector, warps):
    m = a.size((1 << 25) // n, 2)
    x, out = a.normal((m, n), dtype), a.zeros((m, n), dtype)
    args, tolerance = (x, out, n, _block(n), vector), 1e-5 if dtype == "float32" else 1e-3
    return Launch(
        k.softmax, (m,), args, lambda: (a.wide(out), _softmax(a.xp, a.wide(x))), tolerance, {"num_warps": warps}
    )


def softmax_tiles(k, a):
    m, n = a.size(1 << 17, 16) + 3, 201
    x, out = a.normal((m, n), "float32"), a.zeros((m, n), "float32")
    args = x, out, m, n, 8, 256
    return Launch(k.softmax_tiles, (-(-m // 8),), args, lambda: (a.wide(out), _softmax(a.xp, a.wide(x))), 1e-5)


def layer_norm(k, a, n=4096):
    m = a.size(8192, 2)
    x, weight, bias = a.normal((m, n), "float16"), a.normal((n,), "float16"), a.normal((n,), "float16")
    out = a.zeros((m, n), "float16")

    def results():
        centered = a.wide(x) - a.wide(x).mean(-1)[:, None]
        return a.wide(out), centered / ((centered**2).mean(-1)[:, None] + 1e-5) ** 0.5 * a.wide(weight) + a.wide(bias)

    return Launch(k.layer_norm, (m,), (x, weight, bias, out, n, _block(n)), results, 1e-3)


def prefix_sums(k, a):
    m, n = a.size(8192, 2), 4096
    x, out = a.normal((m, n), "float32"), a.zeros((m, n), "float32")
    return Launch(k.prefix_sums, (m,), (x, out, n), lambda: (a.wide(out), a.wide(x).cumsum(-1)), 1e-5)


def recurrence(k, a):
    m, n = a.size(1 << 15, 8), 1024
    decays, values, out = a.normal((m, n), "float16") / 2, a.normal((m, n), "float16"), a.zeros((m, n), "float16")

    def results():
        want, factors = a.wide(values), a.wide(decays)
        for t in range(1, n):
            want[:, t] += factors[:, t] * want[:, t - 1]
        return a.wide(out), want

    return Launch(k.recurrence, (m // 4,), (decays, values, out, 4, n), results, 1e-3)


def row_sums(k, a):
    m, n = a.size((8192, 8192), (8, 1024))
    x, out = a.normal((m, n), "float16"), a.zeros((m,), "float32")
    return Launch(k.row_sums, (m // 4,), (x, out, n, 4, 512), lambda: (a.wide(out), a.wide(x).sum(-1)), 1e-5)


def argmax(k, a):
    m, n = a.size(16384, 2), 4096
    x, out = a.normal((m, n), "float16"), a.zeros((m,), "int32")
    return Launch(k.argmax, (m,), (x, out, n), lambda: (a.wide(out), a.wide(a.wide(x).argmax(-1))))


def variances(k, a):
    m, n = a.size((128, 1 << 18), (16, 128))
    x, out = a.normal((m, n), "float32"), a.zeros((n,), "float32")

    def results():
        kept = a.wide(x[a.count(m) % 3 != 1])
        return a.wide(out), ((kept - kept.mean(0)) ** 2).mean(0)

    return Launch(k.variances, (n // 128,), (x, out, m, n), results, 1e-5)


def histogram(k, a):
    m, n, bins = a.size(8192, 2), 2048, 128
    x, out = a.integers((m, n), 0, bins), a.zeros((m, bins), "int32")

    def results():
        want = a.xp.bincount((x + a.count(m)[:, None] * bins).reshape(-1), minlength=m * bins)
        return a.wide(out).reshape(-1), a.wide(want)

    return Launch(k.histogram, (m,), (x, out, n, bins), results)


def _matrices(a):
    m, n, depth = a.size((4096, 4096, 4096), (128, 256, 320))
    x, y, out = a.normal((m, depth), "float16"), a.normal((depth, n), "float16"), a.zeros((m, n), "float16")
    return (x, y, out), (m, n, depth), lambda: (a.wide(out), a.wide(x) @ a.wide(y))


def matmul_mma(k, a):
    arrays, (m, n, depth), results = _matrices(a)
    return Launch(k.matmul_mma, (m // 128, n // 128), (*arrays, m, n, depth, 128, 128, 32, 4), results, 1e-3)


def _descriptors(k, arrays, rows, cols):
    return tuple(map(k.describe, arrays, ([rows, 64], [64, cols], [rows, cols])))


def matmul_wgmma(k, a):
    arrays, (m, n, _), results = _matrices(a)
    args = *_descriptors(k, arrays, 128, 256), 4
    return Launch(k.matmul_wgmma, (m // 128, n // 256), args, results, 1e-3, {"num_warps": 8})


def matmul_specialized(k, a, rows, cols, programs, **options):
    arrays, _, results = _matrices(a)
    args = *_descriptors(k, arrays, rows, cols), 3
    return Launch(k.matmul_specialized, (a.size(programs, 2),), args, results, 1e-3, options)


def _heads(a, size, causal):
    heads, length = a.size((32, 2048), (1, 256))
    q, k, v = (a.normal((heads * length, size), "float16") for _ in range(3))
    out = a.zeros((heads * length, size), "float16")

    def results():
        got, queries, keys, values = (a.wide(x).reshape(heads, length, size) for x in (out, q, k, v))
        scores = queries @ keys.swapaxes(1, 2) / math.sqrt(size)
        if causal:
            scores[:, a.count(length)[:, None] < a.count(length)] = -math.inf
        return got, _softmax(a.xp, scores) @ values

    return (q, k, v, out), (length // 128, heads), (length, LOG2_E / math.sqrt(size)), results


def attention_mma(k, a):
    arrays, grid, scalars, results = _heads(a, 64, causal=True)
    return Launch(k.attention_mma, grid, (*arrays, *scalars, 128, 64, 64), results, 2e-3)


def attention_wgmma(k, a, size):
    arrays, grid, scalars, results = _heads(a, size, causal=False)
    descriptors = (k.describe(array, [128, size]) for array in arrays)
    return Launch(k.attention_wgmma, grid, (*descriptors, *scalars), results, 2e-3, {"num_warps": 8})


CASES = {
    "copy fp32": partial(copy, dtype="float32"),
    "copy fp16, odd length": partial(copy, dtype="float16", ragged=3),
    "swiglu bf16": swiglu,
    "swiglu bf16, misaligned": partial(swiglu, skip=1),
    "gelu fp16": gelu,
    "integer division": divide,
    "quantize to fp8": quantize,
    "scatter add": scatter_add,
    "transpose fp16": partial(transpose, dtype="float16", vector=8),
    "transpose fp32": partial(transpose, dtype="float32", vector=4),
    "transpose through a buffer": transpose_shared,
    "softmax fp32 1024": partial(softmax, dtype="float32", n=1024, vector=4, warps=4),
    "softmax fp16 8192": partial(softmax, dtype="float16", n=8192, vector=8, warps=8),
    "softmax fp32 781": partial(softmax, dtype="float32", n=781, vector=4, warps=4),
    "softmax fp16 1000": partial(softmax, dtype="float16", n=1000, vector=8, warps=4),
    "softmax in tiles": softmax_tiles,
    "layer norm": layer_norm,
    "layer norm 3000": partial(layer_norm, n=3000),
    "layer norm 4001": partial(layer_norm, n=4001),
    "prefix sums": prefix_sums,
    "recurrence": recurrence,
    "row sums": row_sums,
    "argmax": argmax,
    "variances": variances,
    "histogram": histogram,
    "matmul mma_v2": matmul_mma,
    "matmul wgmma": matmul_wgmma,
    "matmul specialized 128x256": partial(matmul_specialized, rows=128, cols=256, programs=132, num_warps=8),
    "matmul specialized 64x64": partial(matmul_specialized, rows=64, cols=64, programs=264, maxnreg=128),
    "attention mma_v2": attention_mma,
    "attention wgmma 64": partial(attention_wgmma, size=64),
    "attention wgmma 128": partial(attention_wgmma, size=128),
}
