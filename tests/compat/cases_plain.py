"""Launches of `@triton.jit` kernels. `gluon run -m pytest` runs these, with Triton or not."""

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import gluon
import gluon_runtime


@triton.autotune([triton.Config({"BLOCK": size}, num_warps=2, num_stages=3) for size in (64, 128)], key=["n"])
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit(do_not_specialize=["n"])
def double(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, None if EVEN else at < n) * 2, at < n)


def test_a_tuned_kernel():
    x, out = np.arange(200, dtype="float32"), np.zeros(200, "float32")
    double[lambda meta: (triton.cdiv(200, meta["BLOCK"]),)](x, out, 200)
    np.testing.assert_array_equal(out, 2 * x)


@triton.jit
def gram(source, out, OUT: tl.constexpr):
    if not isinstance(source, tl.tensor_descriptor):
        source = tl.make_tensor_descriptor(source, [20, 16], [16, 1], [32, 16])
    rows = source.load([0, 0])
    block = tl.make_block_ptr(out, (32, 32), (32, 1), (0, 0), (32, 32), (1, 0))
    tl.store(block, tl.dot(rows, rows.T).to(OUT).to(block.dtype.element_ty))


def test_descriptors_of_the_host_and_of_the_kernel():
    torch = pytest.importorskip("torch")
    for scale in (1, 2):  # the second launch of each kind takes the short path
        x = (torch.arange(320, device="cuda").reshape(20, 16) % 5 * scale).half()
        for source in (x, TensorDescriptor.from_tensor(x, [32, 16])):
            out = torch.ones(32, 32, device="cuda")
            compiled = gram[(1,)](source, out, OUT=tl.float16)
            assert torch.equal(out, torch.nn.functional.pad(x.float() @ x.float().T, (0, 12, 0, 12)))
    assert isinstance(compiled, gluon.CompiledKernel) and "mma.sync" in compiled.asm["ptx"]


def test_warmup_and_edited_source():
    @triton.jit
    def fill(out):
        tl.store(out + tl.arange(0, 4), 1)

    fill._unsafe_update_src(fill.src.replace("1)", "7)"))
    out = np.zeros(4, "int32")
    assert fill.warmup(out, grid=(1,)).asm["ptx"] and not out.any()
    fill[(1,)](out)
    assert (out == 7).all()


def test_an_error_has_its_line():
    @triton.jit
    def wrong(out):
        tl.store(out, tl.sum(tl.dot(tl.zeros([16, 16], tl.float16), tl.zeros([32, 16], tl.float16))))

    with pytest.raises(triton.CompilationError, match=r"(?s)K dimensions differ.*cases_plain\.py"):
        wrong[(1,)](np.zeros(1, "float32"))


@tl.constexpr
def sum_dtype(dtype):
    return tl.float32 if dtype.is_floating() else tl.int64


@triton.jit
def is_floating(x):
    return (x + tl.zeros((1,), tl.int1)).dtype.is_floating()


@triton.jit
def larger(a, b):
    wins = a > b
    if is_floating(a):
        wins |= a != a
    return tl.where(wins, a, b)


@triton.jit
def running_peak(kernel, run, theirs):
    at = tl.arange(0, 64)
    x = tl.load(kernel + at).to(sum_dtype(kernel.dtype.element_ty))
    tl.store(run + at, tl.associative_scan(x, 0, larger) + theirs)


def test_helpers_that_ask_for_dtypes_and_parameters_of_any_name():
    x, out = np.sin(np.arange(64) / 9).astype("float16"), np.zeros(64, "float32")
    x[50] = np.nan
    running_peak[(1,)](kernel=x, run=out, theirs=2)
    np.testing.assert_array_equal(out, np.maximum.accumulate(x.astype("float32")) + 2)


@triton.jit
def double_block(desc):
    desc.store([0, 0], desc.load([0, 0]) * 2)


@pytest.mark.parametrize("width", [2, 16])
def test_a_compiled_kernel_takes_descriptors_again(width):
    first, second = (np.full((8, 16), value, "float32") for value in (1, 3))
    compiled = double_block[(1,)](gluon_runtime.TensorDescriptor(first, [8, 16], [16, 1], [8, width], None))
    for _ in range(3):
        compiled[1, 1, 1](gluon_runtime.TensorDescriptor(second, [8, 16], [16, 1], [8, width], None))
    assert (second[:, :width] == 24).all() and (second[:, width:] == 3).all() and first.max() == 2


def test_a_placeholder_takes_a_generated_kernels_parameters():
    @triton.jit
    def made():
        pass

    made._unsafe_update_src("def made(out, MODE: tl.constexpr, N: tl.constexpr = 5):\n    tl.store(out, N * len(MODE))")
    made[(1,)](out := np.zeros(1, "int32"), "two")
    assert out[0] == 15


@triton.constexpr_function
def kind_of(value):
    return 1 if isinstance(value, tl.tensor) else 2 if isinstance(value, (str, tl.tensor_descriptor)) else 0


@triton.jit
def kinds(x):
    desc = tl.make_tensor_descriptor(x, [1, 16], [16, 1], [1, 16])
    tl.store(x, kind_of(x) * 100 + kind_of(desc) * 10 + kind_of(7))


def test_a_constexpr_function_knows_the_classes_of_values():
    kinds[(1,)](x := np.zeros(16, "int32"))
    assert x[0] == 120
