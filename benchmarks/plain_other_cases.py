"""Launches of the kernels in `plain_others.py`, and of some in `plain_kernels.py` with other sizes and options."""

from collections.abc import Iterator
from typing import Any

from plain_cases import PROGRAMS, Array, Case, case, result

Cases = Iterator[tuple[str, Case]]
M, N = 8192, 4096
X, OUT, ROW = Array("bfloat16", (M, N)), result("bfloat16", M, N), Array("bfloat16", (4 * N,))
FLOATS, FLOATS_OUT, STATS = Array("float32", (M // 2, N)), result("float32", M // 2, N), result("float32", M * N // 64)
HALVES, HALVES_OUT = Array("float16", (N, N)), result("float16", N, N)


def tuned(name: str, launch: Case, tile: tuple[int, ...], warps: int, stages: int) -> tuple[str, Case]:
    options = launch.options | {"num_warps": warps, "num_stages": stages}
    return f"{name} {'x'.join(map(str, tile))} w{warps} s{stages}", launch._replace(options=options)


def elementwise(fp8: str) -> Cases:
    size = M * N
    yield "pointwise", case("pointwise", (size // 1024,), X, ROW, X, OUT, size, N, 1024)
    yield "pointwise, odd", case("pointwise", (size // 512,), X, ROW, X, OUT, size - 3, 1000, 512, num_warps=8)
    yield "add, odd", case("add", (size // 1024,), X, X, OUT, size - 3, 1024)
    yield "adam", case("adam", (size // 2048,), FLOATS, X, FLOATS, FLOATS, FLOATS_OUT, 0.1, size // 2, 1024)
    for group, warps in (128, 1), (N, 8):
        launch = case("token_quantize", (size // group,), X, result(fp8, M, N), STATS, group, group, num_warps=warps)
        yield f"token quantize {group}", launch
    pairs = Array("uint8", (M, N // 2), range(256))
    yield "unpack nibbles", case("unpack_nibbles", (M // 16, N // 256), pairs, FLOATS, OUT, N, 16, 128)
    yield "paired rotary", case("paired_rotary", (M // 16, 32), X, FLOATS, FLOATS, OUT, 32, 128, 16)
    yield "short convolution", case("short_convolution", (N // 128, M // 32), X, ROW, OUT, 2048, N, 4, 32, 128)


def reductions() -> Cases:
    for n, block, warps in (128, 128, 4), (781, 1024, 4), (2048, 2048, 8), (16384, 16384, 16):
        grid = (M * N // 2 // block,)
        yield f"softmax {n}", case("row_softmax", grid, FLOATS_OUT, FLOATS, n, n, n, block, num_warps=warps)
    for n, rows, block, warps in (64, 8, 64, 2), (128, 32, 128, 4), (768, 4, 1024, 4), (N, 1, N, 8):
        m = M * N // block
        yield f"norm {n}", case("rows_norm", (m // rows,), X, X, ROW, OUT, STATS, m, n, rows, block, num_warps=warps)
    yield "three passes, one block", case("three_pass_norm", (M,), X, OUT, ROW, ROW, STATS, N, N, num_warps=8)
    yield "three passes, 8 blocks", case("three_pass_norm", (M // 2,), X, OUT, ROW, ROW, STATS, 2 * N, 1024)
    sums = result("float32", 64, N)
    yield "norm gradient", case("norm_gradient", (M,), X, X, ROW, FLOATS, OUT, sums, N, N, num_warps=8)
    yield "variance", case("variance", (M // 4,), X, STATS, M, N, 4, 512, num_warps=8)
    yield "greedy", case("greedy", (256,), X, result("int32", 256), 128256, 4096, num_warps=8)
    yield "matvec", case("matvec", (M // 16,), X, ROW, STATS, N, 16, 256)
    yield "route", case("route", (4096,), FLOATS, STATS, result("int32", 65536, 4), 64, 4, 16)
    yield "sort", case("sort_rows", (2048,), FLOATS, FLOATS_OUT, 4, 256)
    slots = Array("int32", (M * 32,), "shuffled")
    yield "vector decode", case("vector_decode", (256,), X, X, X, slots, OUT, 1024, 128, 64)


def recurrences() -> Cases:
    yield "running sums", case("running_sums", (4, 128), X, OUT, 2048, 128, 64, 32)
    yield "recurrence", case("recurrence", (2 * M,), X, X, OUT, 2048)
    yield "recurrent attention", case("recurrent_attention", (2, 128), X, X, X, OUT, 256, 128, 64)
    yield "triangular inverse", case("triangular_inverse", (16384,), FLOATS, FLOATS_OUT, 16, num_warps=1)
    x, out = Array("bfloat16", (64, 2048, 128)), result("bfloat16", 64, 2048, 128)
    gates, states = Array("float32", (64, 2048)), Array("bfloat16", (64, 32, 128, 128))
    for rows, warps, stages in (64, 4, 3), (32, 2, 2):
        arrays = x, x, gates, states._replace(fill="zeros")
        launch = case("chunk_states", (128 // rows, 2, 64), *arrays, 2048, 128, 64, rows, 64)
        yield tuned("chunk states", launch, (rows, 64), warps, stages)
    for size, warps in (64, 4), (128, 8):
        launch = case("chunk_outputs", (128 // size, 32, 64), x, x, x, states, gates, out, 2048, 128, 64, size, size)
        yield tuned("chunk outputs", launch, (size, size), warps, 3)
    last = result("float32", 64, 128, 128)
    yield "delta states", case("delta_states", (4, 64), x, x, x, out, last, 2048, 128, 64, 32, num_stages=2)


def linear(dtypes: str, sizes: tuple[int, ...], order: str, tile: tuple[int, ...], *config: int, **more: Any) -> Any:
    """`dtypes` are those of A, B and the result. In `order`, t marks an operand that is stored by columns."""
    (batch, m, n, k), (left, right, out) = sizes, dtypes.split()
    a, b = (
        Array(dtype, shape, range(-100, 100) if dtype == "int8" else "normal")
        for dtype, shape in ((left, (batch, m, k)), (right, (batch, k, n)))
    )
    strides = m * k, *((k, 1) if order[0] == "n" else (1, m)), k * n, *((n, 1) if order[1] == "n" else (1, k))
    grid = -(-m // tile[0]) * -(-n // tile[1]), batch
    arrays = a, b, Array("float32", (n,)), result(out, batch, m, n)
    name = f"linear {more.get('PRECISION', right)} {m} {order}"
    return tuned(name, case("linear", grid, *arrays, m, n, k, *strides, *tile, **more), tile, *config)


def linears() -> Cases:
    halves, floats, square = "float16 float16 float16", "float32 float32 float32", (1, N, N, N)
    yield linear(halves, square, "nt", (128, 128, 64), 4, 3)
    yield linear(halves, square, "tn", (128, 256, 64), 8, 4)
    yield linear(halves, (1, 1024, 1024, 1024), "nn", (64, 64, 64), 4, 3)
    yield linear(halves, (1, 4000, 4000, 4000), "nn", (128, 128, 32), 8, 3)
    yield linear(halves, (1, 1000, 1000, 1000), "nn", (64, 64, 32), 4, 3)
    yield linear(halves, (1, 2047, 2049, 1023), "nn", (128, 64, 32), 4, 3)
    yield linear(halves, (128, 512, 512, 128), "nn", (128, 128, 32), 4, 3)
    yield linear("float16 float16 float32", (128, 512, 512, 64), "nt", (64, 64, 64), 4, 2)
    yield linear(halves, (1, 16, 2 * N, N), "nt", (16, 64, 128), 4, 4)
    yield linear("float16 int8 float16", (1, 16, 2 * N, N), "nn", (16, 64, 128), 4, 3)
    yield linear("bfloat16 int8 float32", (1, 2048, N, N), "nt", (128, 128, 64), 4, 3)
    yield linear("int8 int8 float32", square, "nt", (128, 128, 128), 8, 3)
    yield linear(floats, (1, 2048, N, N), "nt", (128, 128, 32), 8, 3, PRECISION="tf32")
    for precision in "ieee", "tf32x3":
        yield linear(floats, (1, 2048, 2048, 1024), "nn", (64, 64, 32), 4, 3, PRECISION=precision)


def matmuls() -> Cases:
    x, out = HALVES, HALVES_OUT
    sweep = [(64, 256, 32, 4, 4), (128, 128, 32, 4, 4), (128, 64, 32, 4, 4), (128, 32, 32, 4, 4), (64, 32, 32, 2, 5)]
    sweep += [(64, 64, 32, 4, 2), (128, 128, 64, 8, 4), (256, 128, 64, 8, 4), (128, 128, 32, 4, 1), (32, 32, 32, 4, 3)]
    for m, n, k, warps, stages in sweep:
        launch = case("matmul", (N // m * (N // n),), x, x, out, N, N, N, N, 1, N, 1, m, n, k)
        yield tuned("matmul", launch, (m, n, k), warps, stages)
    yield "block pointers", case("block_matmul", (32, 32), x, x, out, N, N, N, 128, 128, 64)
    for k, flatten in (N, True), (512, True), (512, False):
        launch = case("persistent_matmul", (PROGRAMS,), x, x, out, N, N, k, 128, 256, 64, flatten, num_warps=8)
        yield f"persistent {k}{', flattened' * flatten}", launch
    sizes = Array("int32", (8,), range(1000, 1024))
    yield "grouped", case("grouped_matmul", (PROGRAMS,), x, x, out, sizes, 8, 2048, 1024, 128, 128, 64)
    yield "gated", case("gated_matmul", (32, 32), x, x, x, result("bfloat16", N, N), N, N, 128, 128, 64, num_warps=8)
    yield "convolution", case("convolution", (512, 2), x, x, out, 64, 64, 128, 256, 3, 128, 128, 64)


def attentions() -> Cases:
    heads, sums = 16, Array("float32", (16, N))
    x, out = Array("float16", (heads, N, 128)), result("float16", heads, N, 128)
    sweep = [(64, 128, 64, 4, 3, False), (64, 64, 64, 4, 3, True), (64, 128, 128, 8, 2, False)]
    sweep += [(128, 128, 128, 8, 3, False), (128, 128, 64, 8, 3, True), (128, 64, 32, 4, 2, False)]
    for d, m, n, warps, stages, causal in sweep:
        launch = case("flash", (N // m, heads), x, x, x, out, sums._replace(fill="zeros"), N, 0.1, d, m, n, causal)
        yield tuned(f"{'causal ' * causal}flash {d}", launch, (m, n), warps, stages)
    lengths = Array("int32", (4,), range(700, 1024))
    for m, n, warps, stages in (128, 128, 8, 1), (64, 64, 4, 2), (128, 64, 8, 3):
        launch = case("prefill", (1024 // m, heads, 4), x, x, x, out, lengths, 1024, heads, 0.1, 128, m, n)
        yield tuned("prefill", launch, (m, n), warps, stages)
    yield "biased attention", case("biased_attention", (32, 32), x, x, x, x, out, 2048, 64, 64, 64)
    for d, n, warps, stages in (64, 32, 4, 5), (128, 64, 8, 3):
        launch = case("query_gradient", (32, heads), x, x, x, x, sums, sums, out, N, d, 128, n)
        yield tuned(f"query gradient {d}", launch, (128, n), warps, stages)


def other_cases(fp8: str) -> list[tuple[str, Case]]:
    return [*elementwise(fp8), *reductions(), *recurrences(), *linears(), *matmuls(), *attentions()]
