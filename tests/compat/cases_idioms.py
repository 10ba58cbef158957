"""What files for Triton's Gluon do besides defining kernels. `gluon run -m pytest` runs these, with Triton or not."""

import math
import pickle

import numpy as np
import pytest
import triton
import triton.experimental.gluon as gluon
import triton.experimental.gluon.language as gl
import triton.language as tl
import triton.language.extra.cuda.libdevice as libdevice
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError
from triton.experimental.gluon._runtime import GluonASTSource, GluonJITFunction
from triton.experimental.gluon.language import _core
from triton.experimental.gluon.language._layouts import DistributedLayout
from triton.language.core import _aggregate
from triton.language.extra.cuda import gdc_wait
from triton.runtime.driver import driver
from triton.runtime.errors import OutOfResources

LINE = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def apply(x, FUNCTION: tl.constexpr):
    pointers = x + gl.arange(0, 512, LINE)
    tl.store(pointers, FUNCTION(tl.load(pointers)))


def applied(function, x, dtype="float32", **options):
    x = np.broadcast_to(x, 512).astype(dtype)
    apply[(1,)](x, function, **options)
    return x


def test_private_modules():
    assert isinstance(LINE.value, DistributedLayout) and isinstance(apply, GluonJITFunction)
    assert _core.load is gl.load and gl._standard.zeros is gl.zeros


def test_both_spellings_of_a_dtype_are_equal():
    @gluon.constexpr_function
    def wider(dtype):
        return {tl.float16: tl.float32}[dtype] if dtype in (tl.float16, tl.bfloat16) else None

    @triton.jit
    def through_wider(x):
        return x.to(wider(x.dtype)) * 1e5 / 1e5

    assert tl.float16 == gl.float16 and gl.float16 == tl.float16 and gl.float16 != tl.float32
    assert (applied(through_wider, 2, "float16") == 2).all()


def test_an_aggregate_that_is_written_for_triton():
    @_aggregate
    class Scaled:
        x: tl.tensor
        factor: tl.constexpr

        @triton.constexpr_function
        def __init__(self, x, factor):
            self.x, self.factor = x, tl.constexpr(factor)

        @triton.jit
        def value(self):
            return self.x * self.factor

    @gluon.jit
    def triple(x):
        return Scaled(x, 3).value()

    assert (applied(triple, 1) == 3).all()


def test_loops_scans_and_the_extra_libraries():
    @triton.jit
    def plus(a, b):
        return a + b

    @triton.jit
    def mixture(x):
        gdc_wait()
        count = 0
        while tl.condition(count < tl.extra.cuda.num_threads(), disable_licm=True):
            count += 50
        bits = x.to(tl.core.get_int_dtype(32, signed=True), bitcast=True) >> 23
        return tl.associative_scan(x, 0, plus) + libdevice.tanh(x) + count + bits

    np.testing.assert_allclose(applied(mixture, 1, launch_pdl=True), np.arange(1, 513) + math.tanh(1) + 150 + 127, 1e-6)


def test_random_numbers():
    @triton.jit
    def first_word(counter):
        return tl.randint(0, counter)

    @triton.jit
    def normal(x):
        return tl.randn(7, x.to(tl.int32))

    assert applied(first_word, 0, "uint32")[0] == 0x6627E8D5  # Philox's published answer for a zero key and counter
    sample = applied(normal, np.arange(512))
    assert abs(sample.mean()) < 0.15 and abs(sample.std() - 1) < 0.1


def test_the_target_is_the_one_being_compiled_for():
    @gluon.constexpr_function
    def is_blackwell():
        return tl.target_info.cuda_capability_geq(10)

    @gluon.jit
    def kernel(x, N: gl.constexpr):
        tl.static_assert(is_blackwell())
        gl.store(x + gl.arange(0, N, LINE), 1)

    source = GluonASTSource(kernel, {"x": "*fp32", "N": "constexpr"}, {"N": 512}, {(0,): [["tt.divisibility", 16]]})
    compiled = triton.compile(source, target=GPUTarget("cuda", 100, 32), options={"num_warps": 4})
    compiled._init_handles()
    assert "st.global.v4" in compiled.asm["ptx"] and driver.active.get_current_target().arch == 90
    assert driver.active.utils.get_device_properties(0)["max_num_regs"] == 65536


@pytest.mark.parametrize("kind", [CompilationError, OutOfResources])
def test_handlers_of_tritons_errors_catch_ours(kind):
    @gluon.jit
    def huge(x):
        buffer = gl.allocate_shared_memory(gl.float32, [1024, 512], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        return buffer.index(gl.program_id(0)).load(LINE)

    with pytest.raises(kind, match="shared memory") as caught:
        applied(huge, 0)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_reinterpreting_a_tensor():
    torch = pytest.importorskip("torch")
    ones = torch.full((512,), 0x3C, dtype=torch.uint8)
    apply[(1,)](triton.reinterpret(ones, tl.float8e5), gluon.jit(doubled))
    assert (ones == 0x40).all()


def doubled(x):
    return x.to(tl.float32) * 2


def test_a_benchmark_report(capsys, tmp_path):
    table = triton.testing.Benchmark(["m", "n"], [2, (3, 4)], "side", [1, 10], ["One", "Ten"], "areas", {"base": 100})
    report = triton.testing.perf_report(table)(lambda m, n, side, base: (base + m * n * side, 0, 0))
    assert triton.testing.do_bench_cudagraph(lambda: None, rep=1) >= 0
    if "gluon" in type(report).__module__:  # Triton's own needs pandas
        report.run(print_data=True, save_path=str(tmp_path))
        assert "220" in capsys.readouterr().out
        assert (tmp_path / "areas.csv").read_text().split() == ["m,n,One,Ten", "2,2,104,140", "3,4,112,220"]
