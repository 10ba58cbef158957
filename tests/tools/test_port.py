"""`gluon port`. The kernels that people ship are ported in tests/automatic/test_shipped.py."""

import importlib.util
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import gluon
import gluon.language as gl
from gluon.testing.programs import generate
from gluon.tools.cli import main
from gluon.tools.port import port
from support import shipped, unusual
from support.porting import porting

SQUARES = ["*i32:16", "*i32:16", "i32"]

TRITON_FILE = '''
import triton
import triton.language as tl
from activations import squash as activation

print("importing")
SHIFT = tl.constexpr(0.5)  # added to every sum


def clear(named):
    named["c"][:] = 0


# Rows of A times columns of B.
@triton.autotune(
    configs=[
        triton.Config({"M": 32, "K": 16}, num_warps=2, num_stages=2),
        triton.Config({"M": 64, "K": 32}, num_warps=4, num_stages=4, pre_hook=clear),
    ],
    key=["k"],
)
@triton.heuristics({"EVEN": lambda args: args["k"] % args["K"] == 0, "N": lambda args: triton.cdiv(args["M"], 2)})
@triton.jit(do_not_specialize=["alpha"])
def matmul(a_ptr, b_ptr, c, k,  # the depth
           alpha, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, EVEN: tl.constexpr):
    """One tile."""
    rows = tl.arange(0, M)
    columns = tl.arange(0, N)
    steps = tl.arange(0, K)

    # Both advance along K.
    a_ptrs = a_ptr + rows[:, None] * k + steps[None, :]
    b_ptrs = b_ptr + steps[:, None] * N + columns[None, :]
    acc = tl.zeros((M, N), dtype=tl.float32)
    for start in range(0, k, K):
        if EVEN:
            a = tl.load(a_ptrs)
        else:
            a = tl.load(a_ptrs, mask=steps[None, :] < k - start, other=0.0)
        acc += tl.dot(a, tl.load(b_ptrs))  # in fp32
        a_ptrs += K
        b_ptrs += K * N
    tl.store(c + rows[:, None] * N + columns[None, :],
             activation(acc * alpha + SHIFT))
'''
ACTIVATIONS = """
import triton
from triton import language

SHIFT = language.constexpr(2.0)


@triton.jit
def squash(x):
    return language.extra.libdevice.tanh(x / SHIFT)
"""


def run_port(folder, *arguments, with_triton=False):
    (folder / "kernels.py").write_text(TRITON_FILE)
    (folder / "activations.py").write_text(ACTIVATIONS)
    code = (
        "import sys; "
        + "sys.modules['triton'] = None; " * (not with_triton)
        + "from gluon.tools.cli import main; main()"
    )
    command = [
        sys.executable,
        "-c",
        code,
        "port",
        "kernels.py:matmul",
        "-s",
        "*fp16:16, *fp16:16, *fp32:16, i32:16, fp32",
    ]
    environment = os.environ | {"GLUON_DEVICE": "emu"}
    return subprocess.run(
        [*command, *arguments], cwd=folder, env=environment, capture_output=True, text=True, check=False
    )


@pytest.mark.target("sm_90")
@pytest.mark.parametrize("with_triton", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_file_of_tritons_becomes_one_that_runs_without_it(tmp_path, with_triton):
    if with_triton and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    done = run_port(tmp_path, "-t", "sm_90", "-c", "M=64", "-c", "EVEN=True", with_triton=with_triton)
    assert done.returncode == 0 and done.stderr == "importing\n", done.stderr
    text = done.stdout
    for kept in (
        "# Rows of A times columns of B.",
        "k,  # the depth",
        '"""One tile."""',
        "\n\n    # Both advance",
        "# in fp32",
    ):
        assert kept in text
    for kept in ("SHIFT = gl.constexpr(0.5)  # added to every sum", "for start in range(0, k, K):", "        else:\n"):
        assert kept in text
    assert 'gluon.Config({"M": 64, "K": 32}, num_stages=4, pre_hook=clear)' in text and "warpgroup_mma(" in text
    assert "MMA_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout(" in text and "rows_c = gl.arange(" in text
    assert not any(word in text for word in ("triton", "tl.", "choose_layouts", "AutoLayout", "gl.dot"))
    (path := tmp_path / "ported.py").write_text(text)
    a, b, c = shipped.normal(64, 96, dtype="float16"), shipped.normal(96, 32, dtype="float16"), shipped.normal(64, 32)
    runpy.run_path(str(path))["matmul"][(1,)](a, b, c, 96, 0.25)
    np.testing.assert_allclose(c, np.tanh((np.matmul(*shipped.wide(a, b)) / 4 + 0.5) / 2), atol=1e-5)


def test_a_heuristic_that_needs_an_argument_asks_for_its_value(tmp_path):
    done = run_port(tmp_path, "-t", "gfx942")
    assert done.returncode == 1 and not done.stdout
    assert "it needs the argument 'k'" in done.stderr and "-c EVEN=..." in done.stderr


def test_the_command_writes_a_file_but_not_over_its_input(tmp_path, monkeypatch):
    monkeypatch.setattr(gluon.compat, "install", lambda: None)
    monkeypatch.setattr(sys, "path", sys.path[:])
    arguments = ["port", f"{unusual.__file__}:helpers", "-s", ", ".join(SQUARES), "-t", "gfx942", "-w", "2", "-o"]
    assert "cannot replace the file" in CliRunner().invoke(main, [*arguments, unusual.__file__]).output
    assert CliRunner().invoke(main, [*arguments, str(tmp_path / "new.py")]).output == ""
    compiled = gluon.compile(runpy.run_path(str(tmp_path / "new.py"))["helpers"], SQUARES, target="gfx942")
    assert compiled.options.num_warps == 2 and not compiled.options.choose_layouts


def on(target, name, is_quick):
    return pytest.param(
        name, marks=[pytest.mark.target(target), *[pytest.mark.slow] * (not is_quick)], id=f"{target}-{name}"
    )


QUICK = ("branches", "unrolled", "tuples", "leftovers", "products")
OTHERS = ("gfx942", "sm_100", "gfx1100", "sm_80")


@pytest.mark.parametrize(
    "name",
    [on("sm_90", name, name in QUICK) for name in unusual.KERNELS]
    + [on(OTHERS[index % 4], name, False) for index, name in enumerate(QUICK)],
)
def test_the_port_of_an_unusual_kernel_gives_the_same(name):
    x, (wanted, got) = np.random.default_rng(0).integers(0, 100, (32, 32), "int32"), np.zeros((2, 32, 32), "int32")
    unusual.KERNELS[name][(1,)](x, wanted, 2)
    with porting() as pairs:
        unusual.KERNELS[name][(1,)](x, got, 2)
    assert pairs and wanted.any()
    np.testing.assert_array_equal(got, wanted)


FAMILIES = ("sm_80", "sm_90", "sm_100", "gfx942", "gfx1100", "gfx1250")


@pytest.mark.parametrize("seed", [on(FAMILIES[seed % 6], seed, seed < 3) for seed in range(18)])
def test_the_port_of_a_random_program_is_right(seed):
    with porting() as pairs:
        assert generate(seed, gluon.device_of().target, layouts=False).judge() == ("ok", "")
    assert pairs


@gluon.jit(choose_layouts=True)
def gram(x, out):
    block = x.load([0, 0])
    out.store([0, 0], gl.dot(block, block.T))


def test_calls_that_come_out_alike_share_a_function_and_loops_stay_rolled():
    signature = ["*fp16:16"] * 4 + ["*fp32:16", "i32:16"]
    text = port(shipped.causal_attention_kernel, signature, {"D": 32, "M": 64, "N": 32}, "sm_90").source
    assert text.count("def attend") == 1 and text.count("query_shared") == 3 and "convert_layout(acc" not in text
    assert port(unusual.unrolled, SQUARES, target="sm_90").source.count("gl.static_range(4):") == 1


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_descriptors_of_the_host_are_spelled_as_in_triton(target):
    signature = ["tensordesc<fp16[64, 32]>", "tensordesc<fp32[64, 64]>"]
    ported = port(gram, signature, target=target)
    stages = [gluon.compile(each, signature, target=target).asm for each in (gram, ported.kernel)]
    words = ("cp.async.bulk", "wgmma.mma_async") if target == "sm_90" else ("v_mfma",)
    counts = [[code["ptx" if target == "sm_90" else "amdgcn"].count(word) for word in words] for code in stages]
    assert counts[0] == counts[1] and all(counts[0])


@pytest.mark.parametrize(
    "target, builtin",
    [("sm_100", "tcgen05_mma_scaled("), ("sm_120", "mma_v2_scaled("), ("gfx950", "cdna4.mfma_scaled(")],
)
def test_scaled_products_are_spelled_out(target, builtin):
    ported = port(shipped.microscaled_kernel, ["*u8:16"] * 4 + ["*fp32:16"], {"SIZE": 128}, target)
    assert builtin in ported.source and "gl.static_assert(SIZE == 128" in ported.source


def test_a_branch_that_would_leave_a_copy_behind_cannot_be_turned_on():
    kernel = port(unusual.leftovers, SQUARES, target="sm_90").kernel
    with pytest.raises(gluon.CompilationError, match="port the kernel again"):
        gluon.compile(kernel, SQUARES, {"EVEN": False}, "sm_90")


def test_other_block_sizes_work_where_the_layouts_allow():
    kernel = port(shipped.swiglu_kernel, ["*fp32:16"] * 3 + ["i32"], {"BLOCK": 512}, "sm_90").kernel
    x, out = shipped.normal(300), np.zeros(300, "float32")
    with gluon.device("emu:sm_90"):
        kernel[(3,)](x, x, out, 300, 128)
    np.testing.assert_allclose(out, x * x / (1 + np.exp(-x)), atol=1e-5)


@gluon.jit(choose_layouts=True)
def refused(x, n, WHICH: gl.constexpr):
    r = gl.arange(0, 32)
    if WHICH == "in the test of a loop":
        while (n := n - 1) > 0:
            r += r
    elif WHICH == "a comprehension whose elements":
        a = gl.load(x + r[:, None] * 32 + r)
        r = [each.sum(0) + gl.load(x + r) for each in (a + 1, a.T)][1]
    else:
        r = r.no_such_method()
    gl.store(x + gl.arange(0, 32), r)


@pytest.mark.parametrize(
    "words, line",
    [("in the test of a loop", "while"), ("a comprehension whose elements", "for each"), ("no attr", "such")],
)
def test_what_cannot_be_ported_is_an_error_at_its_line(words, line):
    with pytest.raises(gluon.CompilationError, match=words) as raised:
        port(refused, ["*i32:16", "i32"], {"WHICH": words}, "sm_90")
    assert line in raised.value.location.source


def test_only_kernels_are_ported():
    with pytest.raises(gluon.CompilationError, match="it is not a kernel"):
        port(print)
