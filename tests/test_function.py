"""`kernel[grid](...)`: binding, specializing and the cache in memory."""

import pickle
import subprocess
import sys
import threading
from collections import namedtuple

import numpy as np
import pytest

import gluon
import gluon.language as gl
from support.launch_kernels import OnlyDLPack, axpy, describe, double_tiles, fresh, indices, put

OFFSET = gl.constexpr(1)


@pytest.fixture(autouse=True)
def emulator():
    with gluon.device("emu:sm_90"):
        yield


@pytest.fixture
def x():
    whole = np.arange(208, dtype="float32")
    return whole[-whole.ctypes.data % 16 // 4 :][:200]


def params(kernel):
    return [(param.name, param.dtype, param.divisibility) for param in kernel.metadata.params]


def test_keywords_defaults_and_a_grid_function(x):
    out = np.zeros_like(x)
    axpy[lambda args: (gluon.cdiv(args["n"], args["BLOCK"]),)](x, n=200, out=out, y=OnlyDLPack(x), a=np.float32(2))
    assert (out == 3 * x).all()


def test_what_is_specialized(x):
    warm = axpy.warmup
    assert params(warm(x, x[1:], x, 32))[:4] == [
        ("x", "fp32", 16),
        ("y", "fp32", 1),
        ("out", "fp32", 16),
        ("n", "i32", 16),
    ]
    assert warm(x, x, x, 32) is warm(x[4:], x, x, np.int64(48), 2.0) is warm(np.float32, x, x, 0)
    assert len({id(warm(x, x, x, n)) for n in (1, 3, 16, 2**31)}) == 4
    assert "n" not in [name for name, _, _ in params(warm(x, x, x, 1))]


def test_specialization_can_be_turned_off(x):
    never, aligned = fresh(axpy, do_not_specialize=["n", 0]), fresh(axpy, do_not_specialize_on_alignment=["n"])
    assert never.warmup(x, x, x, 1) is never.warmup(x[1:], x, x, 16)
    assert aligned.warmup(x, x, x, 3) is aligned.warmup(x, x, x, 16) is not aligned.warmup(x, x, x, 1)
    with pytest.raises(gluon.CompilationError, match="'m', which is not a parameter"):
        fresh(axpy, do_not_specialize=["m"])


@pytest.mark.parametrize(
    "value, dtype", [(-7, "int32"), (2**31, "int64"), (2**64 - 1, "uint64"), (0.1, "float32"), (True, "bool")]
)
def test_scalars_take_the_first_type_that_holds_them(value, dtype):
    out = np.zeros(1, dtype)
    kernel = put[(1,)](out, value)
    assert out[0] == np.array(value, dtype) and params(kernel)[1][1] == gluon.array_info(out).dtype


def test_annotations_fix_types():
    @gluon.jit
    def kernel(out: gl.pointer_type(gl.float64), exact: "gl.float64", small: gl.uint8):
        gl.store(out, exact + small)

    out = np.zeros(1)
    kernel[(1,)](out, 0.1, 1)
    assert out[0] == 1.1
    for args, words in [
        ((out, 0.1, 256), "256 does not fit in u8"),
        ((out.view("int64"), 0.1, 1), "dtype fp64, not i64"),
    ]:
        with pytest.raises(gluon.LaunchError, match=words):
            kernel[(1,)](*args)


def test_tuples_functions_and_none(x):
    @gluon.jit
    def negate(value):
        return -value

    @gluon.jit
    def kernel(job, transform, bias):
        value = transform(gl.load(job.arrays[0] + job.strides[0] + job.strides[1]))
        if bias is not None:
            value += gl.load(bias)
        gl.store(job.arrays[1], value)

    job = namedtuple("Job", "arrays strides")((x, np.zeros(1, "float32")), (1, 6))
    kernel[(1,)](job, negate, None)
    assert job.arrays[1][0] == -x[7]
    kernel[(1,)](job, negate, x[9:])
    assert job.arrays[1][0] == x[9] - x[7]


def test_an_option_that_is_a_parameter_is_both():
    @gluon.jit
    def kernel(out, num_warps: gl.constexpr):
        gl.store(out, 10 * num_warps + gl.num_warps())

    out = np.zeros(1, "int32")
    assert kernel[(1,)](out, num_warps=2).metadata.num_warps == 2 and out[0] == 22


def test_a_rebound_global_recompiles(monkeypatch):
    @gluon.jit
    def kernel(out):
        gl.store(out, OFFSET)

    out = np.zeros(1, "int32")
    assert kernel[(1,)](out) is kernel[(1,)](out) and out[0] == 1
    monkeypatch.setitem(globals(), "OFFSET", gl.constexpr(2))
    kernel[(1,)](out)
    assert out[0] == 2


def test_equal_constexprs_of_different_types_compile_apart():
    @gluon.jit
    def kernel(out, VALUE: gl.constexpr):
        gl.store(out, VALUE)

    out = np.ones(1, "float32")
    for value in (0.0, -0.0):
        kernel[(1,)](out, value)
        assert np.signbit(out[0]) == np.signbit(value)


def test_descriptors_of_views():
    source = np.arange(40 * 72, dtype="float32").reshape(40, 72)
    out = np.zeros((48, 80), "float32")
    double_tiles[(2, 2)](describe(source), describe(out[:40, :72]))
    assert (out[:40, :72] == 2 * source).all() and out.sum(dtype=float) == 2 * source.sum(dtype=float)
    for view in (source[:, 1:], source.ravel()[:70].reshape(10, 7)):
        with pytest.raises(gluon.LaunchError, match="aligned to 16 bytes"):
            describe(view)


@pytest.mark.parametrize(
    "launch, words",
    [
        (lambda x: axpy[(1,)](x, x), "missing the arguments 'out', 'n'"),
        (lambda x: axpy[(1,)](*[x] * 8), "takes 7 arguments .* but 8 were given"),
        (lambda x: axpy[(1,)](x, x, x, 4, x=x), "'x' twice"),
        (lambda x: axpy[(1,)](x, x, x, 4, BLOK=4), "unknown keyword 'BLOK'"),
        (lambda x: axpy[(1,)](x, x, x, 4, BLOCK=x), "'BLOCK': it is a constexpr"),
        (lambda x: axpy[(1,)](x.astype("complex64"), x, x, 4), "'x': .*dtype complex64"),
        (lambda x: axpy[(1,)]([1.0], x, x, 4), "'x': a kernel cannot take a list"),
        (lambda x: axpy[(1,)](x, x, x, "4"), "'n': a kernel cannot take a str"),
        (lambda x: axpy[(1,)]({}, x, x, 4), "'x': a kernel cannot take a dict"),
        (lambda x: axpy[(1,)](x, x, x, 2**64), "'n': .* 64 bits"),
        (lambda x: axpy[4](x, x, x, 4), r"grid .* write \(4,\)"),
        (lambda x: axpy[(200 / 128,)](x, x, x, 4), "grid's extents must be integers"),
        (lambda x: axpy[lambda args: None](x, x, x, 4), "grid"),
        (lambda x: axpy[(1, 65536)](x, x, x, 4), "axis 1 of the grid"),
        (lambda x: axpy(x, x, x, 4), r"axpy\[grid\]"),
    ],
)
def test_bad_launches_name_the_cause(x, launch, words):
    with pytest.raises(gluon.LaunchError, match=words):
        launch(x)


def test_a_bad_option_points_at_the_kernel(x):
    with pytest.raises(gluon.CompilationError, match=r"(?s)num_warps must be a power of two.*def axpy"):
        axpy[(1,)](x, x, x, 4, num_warps=3)


def test_an_empty_grid_runs_nothing(x):
    out = np.zeros_like(x)
    axpy[(0,)](x, x, out, 200)
    assert not out.any()


def test_threads_share_one_compilation(x):
    kernel, results = fresh(axpy), []

    def work():
        out = np.zeros_like(x)
        with gluon.device("emu:sm_80"):
            results.append((kernel[(2,)](x, x, out, 200), (out == 2 * x).all()))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [(results[0][0], True)] * 4


def test_kernels_pickle_by_name():
    assert pickle.loads(pickle.dumps(indices)) is indices


def test_importing_loads_no_toolchain_and_patches_nothing():
    script = """
import sys
finders = list(sys.meta_path)
import gluon, gluon.language
gluon.jit, gluon.device, gluon.autotune, gluon.nvidia.hopper.TensorDescriptor, gluon.amd.gfx1250, gluon.compat
assert not {"llvmlite", "cuda.bindings", "numpy", "triton", "torch", "rich"} & sys.modules.keys()
assert sys.meta_path == finders
assert all(hasattr(gluon, name) for name in gluon.__all__)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.slow
def test_torch_compile_breaks_its_graph_at_a_launch():
    torch = pytest.importorskip("torch")

    def function(x):
        y = x + 1
        fresh_axpy[(1,)](y, y, y, 100)
        return y * 3

    fresh_axpy = fresh(axpy)
    assert (torch.compile(function, backend="eager")(torch.ones(100)) == 12).all()


def test_cpu_tensors_of_torch_and_jax():
    for library in (pytest.importorskip("torch"), pytest.importorskip("jax").numpy):
        x = library.arange(200, dtype=library.float32)
        out = gluon.empty_like(x)
        axpy[(2,)](x, x, out, 200)
        assert type(out) is type(x) and (out == 2 * x).all()
