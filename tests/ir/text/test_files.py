"""Files compile and launch like functions, with the operations that only Triton writes among theirs."""

import itertools

import numpy as np
import pytest

import gluon
from support.ttgir import kernel

pytestmark = pytest.mark.target("sm_90")
ALIASES = """
#blocked = #ttg.blocked<{sizePerThread = [1], threadsPerWarp = [32], warpsPerCTA = [4], order = [0]}>
!i = tensor<128xi32, #blocked>
!p = tensor<128x!tt.ptr<i32>, #blocked>
"""
LOAD_BOTH = """
%range = tt.make_range {end = 128 : i32, start = 0 : i32} : !i
%x0 = tt.splat %x : !tt.ptr<i32> -> !p
%y0 = tt.splat %y : !tt.ptr<i32> -> !p
%xs = tt.addptr %x0, %range : !p, !i
%ys = tt.addptr %y0, %range : !p, !i
%a = tt.load %xs : !p
%b = tt.load %ys : !p
"""


@pytest.fixture
def compile_text(tmp_path):
    def compile(body, arguments="%x: !tt.ptr<i32>, %y: !tt.ptr<i32>", aliases=ALIASES):
        (path := tmp_path / "k.ttgir").write_text(kernel(body, arguments, aliases))
        return gluon.compile(path)

    return compile


def test_ceiling_division(compile_text):
    pairs = list(itertools.product([0, 1, 6, 7, -6, -7, 2**31 - 1, 1 - 2**31], [1, 2, 3, 7, -1, -2, -3, -7] * 2))
    x, y = np.array(pairs, np.int32).T.copy()
    compile_text(LOAD_BOTH + "%q = arith.ceildivsi %a, %b : !i\ntt.store %xs, %q : !p\ntt.return")[(1,)](x, y)
    assert x.tolist() == [-(-a // b) for a, b in pairs]


def test_concatenation_and_bitcast(compile_text):
    body = """
        %same = arith.bitcast %a : !i to !i
        %both = tt.cat %same, %b : !i -> tensor<256xi32, #blocked>
        ttg.local_barrier
        %long = tt.make_range {end = 256 : i32, start = 0 : i32} : tensor<256xi32, #blocked>
        %o0 = tt.splat %out : !tt.ptr<i32> -> tensor<256x!tt.ptr<i32>, #blocked>
        %os = tt.addptr %o0, %long : tensor<256x!tt.ptr<i32>, #blocked>, tensor<256xi32, #blocked>
        tt.store %os, %both : tensor<256x!tt.ptr<i32>, #blocked>
        tt.return"""
    (x, y), out = np.arange(256, dtype=np.int32).reshape(2, 128), np.zeros(256, np.int32)
    compile_text(LOAD_BOTH + body, "%x: !tt.ptr<i32>, %y: !tt.ptr<i32>, %out: !tt.ptr<i32>")[(1,)](x, y, out)
    assert sorted(out) == list(range(256))


def test_an_early_return(compile_text):
    body = """
        %id = tt.get_program_id x : i32
        %beyond = arith.cmpi sge, %id, %n : i32
        cf.cond_br %beyond, ^leave, ^stay
      ^leave:
        tt.return
      ^stay:
        %at = tt.addptr %x, %id : !tt.ptr<i32>, i32
        tt.store %at, %n : !tt.ptr<i32>
        tt.return"""
    x = np.zeros(5, np.uint32)  # the text's integers have no sign
    compile_text(body, "%x: !tt.ptr<i32>, %n: i32")[(5,)](x, 3)
    assert x.tolist() == [3, 3, 3, 0, 0]


@pytest.mark.emulator
def test_a_fault_quotes_the_line_of_the_file(compile_text):
    compiled = compile_text(LOAD_BOTH + "tt.store %xs, %b : !p\ntt.return")
    with pytest.raises(gluon.KernelFault, match=r"(?s)k.ttgir:14.*%b = tt.load %ys"):
        compiled[(1,)](np.zeros(128, np.int32), np.zeros(100, np.int32))


def test_a_tensor_map_from_elsewhere_is_refused(compile_text):
    layout = "#ttg.nvmma_shared<{swizzlingByteWidth = 0, transposed = false, elementBitWidth = 32}>"
    body = f"%d = ttng.reinterpret_tensor_descriptor %x : !tt.ptr<i8> to !tt.tensordesc<tensor<8x8xf32, {layout}>>"
    with pytest.raises(gluon.CompilationError, match="(?s)created earlier in the same block.*k.ttgir:3:6"):
        compile_text(body + "\ntt.return", "%x: !tt.ptr<i8>", "")


def test_a_reinterpreted_view_must_fit_its_buffer(compile_text):
    layout = "#ttg.swizzled_shared<{vec = 1, perPhase = 1, maxPhase = 1, order = [0]}>"
    small, large = (f"!ttg.memdesc<{size}xi32, {layout}, #ttg.shared_memory, mutable>" for size in (128, 256))
    with pytest.raises(gluon.CompilationError, match="1024 bytes, exceeds the buffer's 512"):
        compile_text(
            f"%a = ttg.local_alloc : () -> {small}\n%b = ttg.memdesc_reinterpret %a : {small} -> {large}\ntt.return"
        )
