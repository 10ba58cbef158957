import math
import struct
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from gluon import layouts
from gluon.core import dtypes
from gluon.core.location import UNKNOWN, Location
from gluon.ir import ops
from gluon.ir.declare import KINDS
from gluon.ir.syntax import Syntax
from gluon.ir.text import print_module
from gluon.ir.text.forms import Form
from gluon.ir.text.literals import float_from_bits
from gluon.ir.text.reader import Reader
from gluon.ir.text.speller import Speller
from support.ttgir import SAMPLES, assert_fixed_point, kernel, parse

BLOCKED = layouts.BlockedLayout([1, 2], [4, 8], [4, 1], [1, 0])
MMA = layouts.NVMMADistributedLayout([2, 0], [2, 2], [16, 8])


def one_constant(type="i32", value="1"):
    module = parse(kernel(f"%c = arith.constant {value} : {type}\ntt.return"))
    return module, module.entry.body.ops[0]


def first_op_again(module):
    assert_fixed_point(text := print_module(module))
    return parse(text).entry.body.ops[0]


def test_the_text_of_a_small_kernel():
    body = """
        %i = tt.make_range {start = 0 : i32, end = 128 : i32} : tensor<128xi32, #mine> loc("a.py":3:8)
        %0 = tt.load %p cacheModifier = cg {isVolatile = false} : !tt.ptr<i32>
            loc("i"(callsite("b.py":1:2 at "a.py":3:8)))
        tt.return loc(unknown)"""
    layout = "#ttg.blocked<{sizePerThread = [1], threadsPerWarp = [32], warpsPerCTA = [4], order = [0]}>"
    module = parse(kernel(body, "%p: !tt.ptr<i32> {tt.divisibility = 16}", f"#mine = {layout}\n"))
    assert print_module(module).splitlines() == [
        f"#blocked = {layout}",
        'module attributes {"ttg.num-ctas" = 1 : i32, "ttg.num-warps" = 4 : i32, ttg.target = "cuda:90", '
        '"ttg.threads-per-warp" = 32 : i32} {',
        "  tt.func public @k(%p: !tt.ptr<i32> {tt.divisibility = 16 : i32}) attributes {noinline = false} {",
        "    %i = tt.make_range {end = 128 : i32, start = 0 : i32} : tensor<128xi32, #blocked> loc(#loc)",
        "    %i.1 = tt.load %p cacheModifier = cg : !tt.ptr<i32> loc(#loc1)",
        "    tt.return loc(unknown)",
        "  } loc(#loc2)",
        "}",
        '#loc = loc("a.py":3:8)',
        '#loc1 = loc(callsite("b.py":1:2 at #loc))',
        '#loc2 = loc("kernel.ttgir":3:0)',
    ]
    assert "loc" not in print_module(module, locations=False).replace("blocked", "")


@pytest.mark.parametrize("name", SAMPLES)
def test_both_forms_are_fixed_points(name):
    module = parse(SAMPLES[name])
    assert_fixed_point(text := print_module(module))
    assert print_module(parse(print_module(module, generic=True))) == text


@pytest.mark.parametrize("name", ["x", "größe", "变量", "a.b", "a.1", "1st", "a$b", "a$24$", "a.b[0]", "a b", ""])
def test_names_survive(name):
    module, op = one_constant()
    op.result.name = module.entry.body.args[0].name = name
    assert first_op_again(module).result.name == name


@pytest.mark.parametrize(
    "location",
    [
        UNKNOWN,
        Location('C:\\my "files"\\é.py', 7, 2),
        Location("a.py", 1, 0, "inner", Location("b.py", 2, 3, "<lambda>", Location("c.py", 4, 5, "outer"))),
        Location("a.py", 1, 0, "f", UNKNOWN),
    ],
)
def test_locations_survive(location):
    module, op = one_constant()
    op.location = location
    assert first_op_again(module).location == location


def test_tags_survive():
    module, op = one_constant()
    op.tags = {
        "tt.contiguity": (4, 1),
        "glx.text": 'a "b"\n\\ //{',
        "glx.big": 1 << 40,
        "glx.mixed": (True, None, -1.5e300, ("a", (1, 2), ()), {"k": dtypes.float16}),
        "glx.layout": BLOCKED,
        "glx.where": Location("a.py", 1, 2, "f"),
        "glx.needs quotes": False,
    }
    assert first_op_again(module).tags == op.tags


@pytest.mark.parametrize("type", ["f16", "bf16", "f32", "f64", "f8E5M2"])
@pytest.mark.parametrize("value", [0.1, -0.0, 1e22, 5e-324, math.inf, -math.inf, math.nan, -math.nan])
def test_floats_keep_their_bits(type, value):
    module, op = one_constant(type, "1.0")
    op.attrs["value"] = value
    assert struct.pack("d", first_op_again(module).attrs["value"]) == struct.pack("d", value)


@pytest.mark.parametrize(
    ("dtype", "numpy_type"),
    [
        (dtypes.float8e4nv, ml_dtypes.float8_e4m3fn),
        (dtypes.float8e4b8, ml_dtypes.float8_e4m3fnuz),
        (dtypes.float8e5, ml_dtypes.float8_e5m2),
        (dtypes.float8e5b16, ml_dtypes.float8_e5m2fnuz),
    ],
)
def test_hexadecimal_floats(dtype, numpy_type):
    expected = np.arange(256, dtype=np.uint8).view(numpy_type).astype(np.float32)
    np.testing.assert_array_equal([float_from_bits(bits, dtype) for bits in range(256)], expected)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        (layouts.AutoLayout(), "gluon.auto_encoding"),
        (layouts.CoalescedLayout(), "gluon.coalesced_encoding"),
        (layouts.BlockedLayout([1], [32], [4], [0], [[1], [0]]), "ttg.blocked"),
        (layouts.SliceLayout(0, layouts.DotOperandLayout(1, MMA, 2)), "ttg.slice"),
        (layouts.DotOperandLayout(0, BLOCKED, 0), "ttg.dot_op"),
        (layouts.to_linear_layout(MMA, [64, 64]), "ttg.linear"),
        (layouts.MBarrierLayout([[0]]), "ttg.swizzled_shared"),
        (layouts.PaddedSharedLayout([[2, 2]], [[2], [1]], [[4]], [8]), "ttg.padded_shared"),
        (layouts.SharedLinearLayout([[2], [1]], [[4]], 32), "ttg.shared_linear"),
        (layouts.SharedViewLayout([1, 6], [4], 8), "glx.shared_view"),
        (layouts.NVMMASharedLayout(64, 8, 3, True, True), "ttg.nvmma_shared"),
        (layouts.NVMMASharedLayout(64, 8, 3, cga_layout=[[1, 0, 0]]), "ttg.nvmma_shared"),
        (layouts.NVMMASharedLayout(128, 16, ragged=True), "glx.NVMMASharedLayout"),
        (layouts.TensorMemoryLayout((128, 64), 2, (2, 1), True), "ttng.tensor_memory_encoding"),
        (layouts.TensorMemoryLayout((128, 64), 1, cga_layout=[[0, 0]]), "glx.TensorMemoryLayout"),
        (layouts.TensorMemoryScalesLayout(), "ttng.tensor_memory_scales_encoding"),
        (layouts.AMDMFMALayout(3, [16, 16, 4], False, [2, 2], 64, [2, 2]), "ttg.amd_mfma"),
        (layouts.AMDWMMALayout(3, False, [2, 2], [16, 16, 32], [2, 2], [[1, 0]]), "ttg.amd_wmma"),
        (layouts.AMDWMMALayout(2, True, warp_bases=[[1, 0], [0, 1]]), "glx.AMDWMMALayout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layouts_survive(layout, name):
    speller = Speller(locations=False)
    use = speller.layout(layout)
    definitions = {alias: text for text, alias in speller.aliases.items()}
    assert definitions.get(use, use).startswith(f"#{name}")
    reader = Reader("".join(f"{alias} = {text}\n" for alias, text in definitions.items()) + use, "layouts")
    for _ in definitions:
        reader.define_alias()
    assert reader.attribute() == layout


def test_every_declared_format_is_well_formed():
    parse(SAMPLES["hopper"])
    assert all(Form(kind).kind is kind for kind in KINDS.values())


@pytest.mark.parametrize(
    "syntax", ["$x", "attr-dict", "$x, $y attr-dict", "[[$x attr-dict", "$x attr-dict type($n)", Syntax(size="size")]
)
def test_a_faulty_format_is_refused(syntax):
    kind = SimpleNamespace(**vars(ops.absi) | {"attributes": {"n": int}, "syntax": syntax})
    with pytest.raises(ValueError, match="math.absi"):
        Form(kind)
