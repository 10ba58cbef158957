"""Launches of the kernels in `plain_kernels.py`, at the sizes of a language model."""

import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

SIZE, LENGTH, HEADS, PROGRAMS = 4096, 4096, 32, 132


class Array(NamedTuple):
    """`fill` is "normal", "zeros" for a result, "shuffled" for a permutation, or the range of its integers."""

    dtype: str
    shape: tuple[int, ...]
    fill: Any = "normal"
    block: tuple[int, ...] = ()  # if it is passed as a tensor descriptor


class Case(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]


def case(kernel: str, grid: tuple[int, ...], *args: Any, **options: Any) -> Case:
    return Case(kernel, grid, args, options)


def result(dtype: str, *shape: int) -> Array:
    return Array(dtype, shape, "zeros")


def streaming() -> Iterator[tuple[str, Case]]:
    m, n = 4 * SIZE, SIZE
    x, out, row = Array("bfloat16", (m, n)), result("bfloat16", m, n), Array("bfloat16", (n,))
    yield "add", case("add", (m * n // 1024,), x, x, out, m * n, 1024)
    yield "swiglu", case("swiglu", (m,), x, x, out, n, n, n, num_warps=8)
    yield "dropout", case("dropout", (m * n // 1024,), x, out, m * n, 0.1, 123, 1024)
    yield "transpose", case("transpose", (m // 64, n // 64), x, out, m, n, 64)
    yield "softmax", case("softmax", (4 * PROGRAMS,), x, out, m, n, n, 3, num_warps=8)
    yield "layer norm", case("layer_norm", (m,), x, row, row, out, n, 1e-5, 2048, num_warps=8)
    partial = result("float32", 256, n)
    yield "RMS norm gradient", case("rms_norm_gradient", (256,), x, row, x, out, partial, m, n, 64, n, num_warps=8)
    yield "column sums", case("column_sums", (n // 32,), x, result("float32", n), m, n, 128, 32)
    labels, losses = Array("int64", (2048,), range(32000)), result("float32", 2048)
    yield "cross entropy", case("cross_entropy", (2048,), x, labels, losses, out, 32000, 8192, num_warps=16)
    angles = Array("float32", (m, 64))
    yield "rotary", case("rotary", (m,), x, angles, angles, out, 32, 128)
    codes, scales = result("int8", m, n), result("float32", m, n // 128)
    yield "quantize", case("quantize", (m // 32, n // 128), x, codes, scales, n, 32, 128)
    yield "embedding", case("embedding", (m // 8,), x, Array("int32", (m,), range(m)), out, m, 8, 512)


def dense(name: str, dtype: str, tile: tuple[int, int, int], strides: tuple[int, ...], **options: Any) -> Any:
    x, grid = Array(dtype, (SIZE, SIZE)), (SIZE // tile[0] * (SIZE // tile[1]),)
    return name, case("matmul", grid, x, x, result("float16", SIZE, SIZE), SIZE, SIZE, SIZE, *strides, *tile, **options)


def matmuls(fp8: str) -> Iterator[tuple[str, Case]]:
    n, rows, columns = SIZE, (SIZE, 1), (1, SIZE)
    yield dense("matmul 128 x 256", "float16", (128, 256, 64), rows + rows, num_warps=8)
    yield dense("matmul 128 x 128", "bfloat16", (128, 128, 64), rows + columns)
    yield dense("matmul, A transposed", "float16", (128, 128, 32), columns + rows)
    yield dense("matmul in fp8", fp8, (128, 256, 128), rows + columns, num_warps=8)
    yield dense("matmul in fp32", "float32", (128, 64, 32), rows + rows)
    x, out, brain = Array("float16", (n, n)), result("float16", n, n), result("bfloat16", n, n)
    yield "split-K matmul", case("split_k", (n // 64, 8), x, x, result("float32", 16, n), 16, n, n, 16, 64, 128)
    blocks = x._replace(block=(128, 64)), x._replace(block=(256, 64)), out._replace(block=(128, 256))
    yield "described matmul", case("described_matmul", (PROGRAMS,), *blocks, n, n, n, 128, 256, 64, num_warps=8)
    routes = Array("int32", (n,), "shuffled"), Array("int32", (n // 64,), range(8))
    weights = Array("float16", (8, n, n))
    yield "experts", case("experts", (n // 128, n // 64), x, weights, brain, *routes, n, n, n, 64, 128, 64)
    narrow, scales = Array(fp8, (n, n)), Array("float32", (n, n // 128))
    factors = narrow, narrow, scales, scales
    yield "fp8 with block scales", case("scaled_matmul", (n // 64, n // 128), *factors, brain, n, n, 64, 128, 128)
    packed = Array("int32", (n // 8, n), range(2**31 - 1))
    yield "int4 weights", case("int4_matmul", (1, n // 64), x, packed, x, out, n, n, 16, 64, 128)
    yield "int4 weights, 128 rows", case("int4_matmul", (8, n // 128), x, packed, x, out, n, n, 128, 128, 32)
    pairs, codes = Array("uint8", (n, n // 2), range(256)), Array("uint8", (n, n // 32), range(122, 126))
    yield "mxfp4", case("mxfp4_matmul", (32, 32), pairs, pairs, codes, codes, out, n, n, 128, 128, 128, num_warps=8)


def attentions() -> Iterator[tuple[str, Case]]:
    n, sums = LENGTH, Array("float32", (HEADS, LENGTH))
    for d, warps in (64, 4), (128, 8):
        x, out = Array("float16", (HEADS, n, d)), result("float16", HEADS, n, d)
        grid, lse, dq = (n // 128, HEADS), result("float32", HEADS, n), result("float32", HEADS, n, d)
        yield f"attention {d}", case("attention", grid, x, x, x, out, lse, n, 0.1, d, 128, 64, num_warps=warps)
        gradients = x, x, x, x, sums, sums, dq, out, out, n, d, d // 2, 128, d == 128
        yield f"attention gradient {d}", case("attention_gradient", grid, *gradients, num_warps=warps)
    yield "described attention", case("described_attention", grid, x, x, x, out, n, 0.1, 128, 128, 64, num_warps=8)
    pages = Array("int32", (HEADS * n,), "shuffled")
    yield "paged decode", case("paged_decode", (256,), x, x, x, pages, out, 512, 128, 16, 64)
    x, out = Array("bfloat16", (256, 1024, 64)), result("bfloat16", 256, 1024, 64)
    yield "linear attention", case("linear_attention", (256,), x, x, x, out, 1024, 64, 64)


def cases(target: str, words: Any = (), others: bool = False) -> dict[str, Case]:
    """Those whose names have one of the `words`, if any are given. `others` takes the second set instead."""
    from plain_other_cases import other_cases

    fp8 = "float8_e4m3fnuz" if target == "gfx942" else "float8_e4m3fn"
    every = other_cases(fp8) if others else [*streaming(), *matmuls(fp8), *attentions()]
    return {name: each for name, each in every if not words or any(word in name for word in words)}


def warm_up(target: str) -> Case:
    """A compiler's first kernel also imports it. This one is like no case, so it fills no cache for them."""
    return cases(target)["matmul 128 x 128"]._replace(options={"num_warps": 8})


def load(compiler: str, others: bool = False) -> ModuleType:
    """A new module each time, whose kernels have compiled nothing yet. With `others` it has both sets."""
    module = _load(compiler, "plain_kernels")
    if others:
        vars(module).update((name, x) for name, x in vars(_load(compiler, "plain_others")).items() if name[0] != "_")
    return module


def _load(compiler: str, name: str) -> ModuleType:
    path = Path(__file__).with_name(f"{name}.py")
    spec = importlib.util.spec_from_file_location(f"{name}_{compiler}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    source = path.read_text()
    if compiler == "gluon":
        source = source.replace("import triton\n", "import gluon.compat.plain as triton\n")
        source = source.replace("import triton.language as", "import gluon.compat.modules.language as")
    exec(compile(source, path, "exec"), vars(module))
    return module
