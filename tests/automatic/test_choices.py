"""What the compiler chooses, what it leaves alone, and what it refuses."""

import numpy as np
import pytest

import gluon
import gluon.compat.modules.language as tl
import gluon.language as gl
from support import shipped
from support.shipped import jit, normal, tile

HALVES, FLOATS = "*fp16:16", "*fp32:16"


def moves(compiled):
    """The source lines of the conversions that go through shared memory."""
    return [each["line"] for each in compiled.report()["conversions"] if "shared" in each["path"]]


def products(compiled):
    return [each["choice"] for each in compiled.report()["choices"] if " with A " in each["choice"]]


def attention(target, **options):
    signature, options = [HALVES] * 4 + ["i32:16"], {"num_stages": 1} | options
    return gluon.compile(shipped.attention_kernel, signature, {"D": 32, "M": 128, "N": 32}, target, **options)


def test_a_transpose_is_coalesced_on_both_sides():
    compiled = gluon.compile(shipped.transpose_kernel, [FLOATS, FLOATS, "i32:16", "i32:16"], {"BLOCK": 64}, "sm_90")
    assert [each["bits"] for each in compiled.report()["accesses"]] == [128, 128] and len(moves(compiled)) == 1
    assert "chosen: load in BlockedLayout" in str(compiled.report())


@shipped.jit
def scatter(x, places, out):
    at = gl.arange(0, 1024)
    gl.atomic_add(out + gl.load(places + at), gl.load(x + at).to(gl.float32), sem="relaxed")


def test_a_scatter_gives_neighbours_to_neighbouring_lanes():
    compiled = gluon.compile(scatter, [HALVES, "*i32:16", FLOATS], target="sm_90")
    assert "size_per_thread=[1]" in compiled.report()["choices"][-1]["choice"]


def test_a_matmul_converts_no_index_in_its_loop():
    signature = [HALVES, HALVES, FLOATS, FLOATS, *["i32:16"] * 4, 1]
    compiled = gluon.compile(shipped.matmul_kernel, signature, {"M": 64, "N": 64, "K": 32}, "sm_90")
    ttgir = compiled.asm["ttgir"]
    assert "convert_layout" not in ttgir[: ttgir.index("scf.yield")] and ttgir.count("arith.addf") == 1  # the bias
    assert ttgir.count("convert_layout") == 1 and compiled.report()["accesses"][-1]["bits"] == 128  # whole lines
    assert [each["bits"] for each in compiled.report()["accesses"]][:2] == [128, 128]
    assert products(compiled)[0].startswith("wgmma with A in shared memory and B in shared memory")


@pytest.mark.parametrize(
    ("target", "instruction", "count"), [("sm_80", "mma_v2", 3), ("sm_90", "wgmma", 0), ("gfx942", "mfma", 3)]
)
def test_chained_products_keep_their_operand_in_registers(target, instruction, count):
    """Only the queries, keys and values reach the instruction through a conversion, and the result may leave by one."""
    compiled = attention(target)
    assert products(compiled)[1].startswith(f"{instruction} with A in registers")
    last = shipped.attention_kernel.tree.end_lineno
    assert len([line for line in moves(compiled) if line != last]) == count


def test_an_accumulator_stays_in_tensor_memory():
    signature = [HALVES, HALVES, FLOATS, FLOATS, *["i32:16"] * 4, 1]
    compiled = gluon.compile(shipped.matmul_kernel, signature, {"M": 128, "N": 32, "K": 32}, "sm_100")
    before, _, rest = compiled.asm["ttgir"].partition("scf.for")
    assert "tmem_alloc" in before and "async_copy" in before and "tmem_load" in rest.rpartition("scf.yield")[2]


@pytest.mark.slow
def test_nothing_spills_while_registers_are_left():
    signature = [HALVES] * 3 + [FLOATS, "i32:16"]
    assert not gluon.compile(shipped.attention_kernel, signature, {"D": 32, "M": 64, "N": 64}, "sm_100").n_spills


def test_amd_options_steer_the_instruction():
    assert "v_mfma_f32_32x32x8" in attention("gfx942").asm["amdgcn"]
    assert "v_mfma_f32_16x16x16" in attention("gfx942", matrix_instr_nonkdim=16).asm["amdgcn"]
    compiled = gluon.compile(product, [HALVES, HALVES, FLOATS], {"M": 32, "N": 32, "K": 32}, "gfx942", kpack=2)
    assert "kWidth = 8" in compiled.asm["ttgir"]


@jit
def product(a, b, c, M: gl.constexpr, N: gl.constexpr, K: gl.constexpr, TO: gl.constexpr = None):
    rows, columns, steps = gl.arange(0, M), gl.arange(0, N), gl.arange(0, K)
    left, right = gl.load(tile(a, rows, steps, K)), gl.load(tile(b, steps, columns, N))
    if TO is not None:
        left, right = left.to(TO), right.to(TO)
    gl.store(tile(c, rows, columns, N), gl.dot(left, right))


def on(target, slow=True):
    return pytest.param(target, marks=[pytest.mark.target(target), *[pytest.mark.slow] * slow])


TARGETS = [
    on("sm_90", slow=False),
    *map(on, ("sm_80", "sm_100", "gfx908", "gfx942", "gfx950", "gfx1100", "gfx1200", "gfx1250")),
]
PRODUCTS = [
    (gl.bfloat16, 64, 8, 16, 4),
    (gl.float16, 64, 32, 32, 8),
    (gl.float16, 1, 16, 4, 4),
    (gl.float16, 48, 24, 48, 2),
    (gl.float16, 5, 4, 7, 1),
    (gl.float32, 64, 16, 8, 4),
    (gl.float64, 16, 16, 16, 4),
    (gl.float8e5, 64, 32, 64, 4),
    (gl.int8, 16, 32, 16, 4),
]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "m", "n", "k", "num_warps"), PRODUCTS, ids=str)
def test_products_of_every_dtype_and_of_odd_shapes(target, dtype, m, n, k, num_warps):
    a, b = (normal(*shape).round() for shape in ((m, k), (k, n)))
    c = np.zeros((m, n), "float32")
    product[(1,)](a, b, c, m, n, k, dtype, num_warps=num_warps)
    np.testing.assert_array_equal(c, a @ b)


@jit
def summed(a, b, c, steps, PRECISION: gl.constexpr):
    at, acc = gl.arange(0, 64), gl.zeros([64, 64], c.dtype.element_ty)
    for _ in range(steps):
        gl.multiple_of(a, 16)
        acc = gl.dot(gl.load(tile(a, at, at, 64)), gl.load(tile(b, at, at, 64)), acc, PRECISION)
    gl.store(tile(c, at, at, 64), acc)


@pytest.mark.parametrize("target", TARGETS[:3])
def test_tf32x3_is_nearly_as_exact_as_fp32(target):
    (a, b), c = normal(2, 64, 64), np.zeros((64, 64), "float32")
    a[3, 5] = np.inf
    compiled = summed[(1,)](a, b, c, 2, "tf32x3")
    rows = slice(4 * (gluon.device_of().target == "sm_80"), None)
    np.testing.assert_allclose(c[rows], 2 * (a.astype("float64") @ b)[rows], rtol=0, atol=1e-4)
    assert products(compiled)[0].startswith({"sm_80": "mma_v2", "sm_90": "wgmma"}.get(compiled.metadata.target, "tcg"))


@pytest.mark.parametrize("target", TARGETS[:4])
def test_an_accumulator_of_fp16_and_a_promise_in_the_loop(target):
    (a, b), c = normal(2, 64, 64, dtype="float16").round(), np.zeros((64, 64), "float16")
    unaligned = gluon.jit(summed.fn, choose_layouts=True, do_not_specialize_on_alignment=["a"])
    compiled = unaligned[(1,)](a, b, c, 2, None)
    np.testing.assert_array_equal(c, 2 * (a @ b))
    assert "size_per_thread=[1, 8]" in compiled.report()["choices"][0]["choice"]  # the load of A


@gluon.jit(noinline=True)
def flip_in_place(x, out):
    at = gl.arange(0, 64)
    gl.store(tile(out, at, at, 64), gl.load(tile(x, at, at, 64)).T)


@jit
def conflicts(x, out, n):
    """Each of these needs one tile in two layouts."""
    at = gl.arange(0, 64)
    square, line = gl.load(tile(x, at, at, 64)), gl.load(x + at)
    for step in range(n):
        square, line = square.T + line[:, None] - line[None, :], gl.max(square, 0) - gl.min(square, 1)
        if step == 1:
            square = gl.cat(square[32:], square[:32])
    while gl.sum(line) > 64:
        line = gl.floor(line / 2)
    gl.store(tile(out, at, at, 64), square + line)
    flip_in_place(x, out + 64 * 64)


@pytest.mark.parametrize("target", TARGETS[:1] + TARGETS[3:4])
def test_conflicts_become_conversions(target):
    x, out = (normal(64, 64) * 4).round(), np.zeros((2, 64, 64), "float32")
    conflicts[(1,)](x, out, 3)
    square, line = x, x[0]
    for step in range(3):
        square, line = square.T + line[:, None] - line, square.max(0) - square.min(1)
        square = np.roll(square, 32, 0) if step == 1 else square
    while line.sum() > 64:
        line = np.floor(line / 2)
    np.testing.assert_array_equal(out, [square + line, x.T])


@jit
def partly(a, c, OWN: gl.constexpr):
    rows, columns = gl.arange(0, 32, gl.SliceLayout(1, OWN)), gl.arange(0, 32, gl.SliceLayout(0, OWN))
    given, at = gl.load(a + rows[:, None] * 32 + columns[None, :]), gl.arange(0, 32)
    staged = gl.allocate_shared_memory(gl.float16, [32, 32], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]), given)
    total = gl.dot(given, staged.load(gl.AutoLayout()), given.to(gl.float32))
    gl.static_assert(total.type.layout == OWN)
    gl.store(tile(c, at, at, 32), total + gl.load(a + at))


def test_given_layouts_stay():
    a, c = normal(32, 32, dtype="float16").round(), np.zeros((32, 32), "float32")
    own = gl.BlockedLayout([1, 1], [gluon.device_of().warp_size, 1], [1, 4], [0, 1])
    compiled = partly[(1,)](a, c, own)
    np.testing.assert_array_equal(c, a @ a + a + a[0])
    assert compiled.report()["accesses"][0]["bits"] == 16


@jit
def described(x, rows, out):
    source = tl.make_tensor_descriptor(x, [10, 24], [24, 1], [1, 32], padding_option="nan")
    picked = source.gather(tl.load(rows + tl.arange(0, 8)), 0)
    target = tl.make_tensor_descriptor(out, [16, 32], [32, 1], [8, 32])
    target.store([0, 0], picked)
    target.atomic_add([12, -8], tl.full(target.block_shape, 1, target.dtype))


def test_descriptors_pad_and_clip():
    x, rows, out = normal(10, 24), np.array([9, 0, 10, -1, 3, 3, 2, 1], "int32"), np.zeros((16, 32), "float32")
    described[(1,)](x, rows, out)
    wanted = np.zeros_like(out)
    wanted[:8], wanted[12:, :24] = np.pad(x, ((0, 2), (0, 8)), constant_values=np.nan)[rows], 1
    np.testing.assert_array_equal(out, wanted)


@jit
def mistaken(x, WHICH: gl.constexpr):
    a = gl.zeros([16, 16], gl.float16)
    block = tl.make_block_ptr(x, [16], [1], [0], [16], [0])
    if WHICH == "one dtype":
        gl.dot(a, a.to(gl.float32))
    elif WHICH == "K dimensions differ":
        gl.dot(a, a[:8])
    elif WHICH == "accumulator of fp32":
        gl.dot(a, a, a.to(gl.int32))
    elif WHICH == "input_precision must be":
        gl.dot(a, a, input_precision="best")
    elif WHICH == "cannot evenly divide":
        gl.store(x, gl.sum(gl.dot(a[:5], a[:, :3])))
    elif WHICH == "takes no `mask`":
        tl.load(block, True)
    elif WHICH == "block has the shape":
        tl.store(block, a)
    elif WHICH == "scales must be bytes":
        tl.dot_scaled(a, a, "fp16", a, None, "fp16")


@pytest.mark.parametrize("message", [line.split('"')[1] for line in mistaken.src.splitlines() if "WHICH ==" in line])
def test_mistakes_are_reported_at_their_line(message):
    with pytest.raises(gluon.CompilationError, match=message) as caught:
        gluon.compile(mistaken, [HALVES], {"WHICH": message}, "sm_90")
    assert caught.value.location.file == __file__


def test_only_kernels_that_ask_get_layouts():
    @gluon.jit
    def explicit(x):
        gl.dot(gl.zeros([16, 16], gl.float16), gl.zeros([16, 16], gl.float16))

    with pytest.raises(gluon.CompilationError, match="choose_layouts=True"):
        gluon.compile(explicit, [HALVES], target="sm_90")
    with pytest.warns(gluon.CompilationWarning, match="num_ctas=2 has no effect"):
        assert attention("sm_90", num_ctas=2).metadata.num_ctas == 1
