import pytest

import gluon
import gluon.language as gl
from gluon.ir import ops
from gluon.ir.ops import constant_of
from gluon.ir.text import parse_module
from gluon.passes import CLEANUP
from support.planning import BACKEND, cleaned, find

LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
WIDE = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
PLANE = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))


def stored(module):
    return [constant_of(op["value"]) for op in find(module, ops.store)]


def test_constants_wrap_and_pass_through_loops_and_branches():
    @gluon.jit
    def kernel(x, n):
        big, one = gl.to_tensor(2**31 - 1), gl.to_tensor(1)
        for _ in range(n):
            if one != 1:
                one += 1
        gl.store(x, big + one)
        gl.store(x, -7 * one // 2)

    module = cleaned(kernel, "*i32", "i32")
    assert stored(module) == [-(2**31), -3]
    assert not find(module, ops.for_)


def test_undefined_cases_are_not_folded():
    @gluon.jit
    def kernel(x):
        one = gl.to_tensor(1)
        gl.store(x, one // (one - 1))
        gl.store(x, one << (one * 32))
        gl.store(x, (one << 31) // -one)

    assert stored(cleaned(kernel, "*i32")) == [None] * 3


def test_only_natural_numbers_are_divided_by_shifts():
    @gluon.jit
    def kernel(x, n):
        slot = 0
        for step in range(n):
            slot = (slot + 1) % 4
            gl.store(x + step % 4 + slot, step // 4 + n % 4)

    module = cleaned(kernel, "*i32", "i32")
    assert [len(find(module, kind)) for kind in (ops.andi, ops.shrui, ops.remsi, ops.divsi)] == [2, 1, 1, 0]


def test_equal_counters_merge_and_unchanged_or_unused_ones_go():
    @gluon.jit
    def kernel(x, n):
        a, b, c, same, unused = 0, 0, 0, n, 0
        for _ in range(n):
            for _ in range(n):
                same = same + 0
            a, b, c, unused = a + 1, b + 1, c + 2, unused + a
            if a == 3:
                a = 0
            if b == 3:
                b = 0
            gl.store(x + a + b, c + same)

    (loop,) = find(cleaned(kernel, "*i32", "i32"), ops.for_)
    assert len(loop.results) == 2


def test_effects_and_tags_keep_operations_apart():
    @gluon.jit
    def kernel(x, n):
        gl.load(x)
        gl.load(x, volatile=True)
        for pure in gl.static_range(2):
            for _ in gl.static_range(2):
                gl.store(x, gl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], gl.int32, pure == 1, 1))
        gl.store(x, gl.multiple_of(n * 3, 4) + n * 3 + 3 * n)

    module = cleaned(kernel, "*i32", "i32")
    assert [len(find(module, kind)) for kind in (ops.load, ops.inline_asm, ops.muli)] == [1, 3, 2]


def test_a_select_of_tiles_joins_the_branch_on_its_condition():
    @gluon.jit
    def kernel(x, n):
        i = gl.arange(0, 128, LINE)
        flag = n > 0
        chosen = i if flag else -i
        if flag:
            gl.store(x, 1)
        gl.store(x + i, chosen)

    assert not find(cleaned(kernel, "*i32", "i32"), ops.select)


@gluon.jit
def put(x, unused, value):
    gl.store(x, value)


def test_unused_and_constant_captures_go():
    @gluon.jit
    def kernel(x, n):
        gl.warp_specialize([(put, (x, n, n)), (put, (x + 1, n, gl.to_tensor(5)))], [1], [24])

    (region,) = find(cleaned(kernel, "*i32", "i32"), ops.warp_specialize)
    assert len(region.operands) == 1


@gluon.jit(noinline=True)
def scalar_helper(x):
    gl.store(x, 1)


@gluon.jit(noinline=True)
def reducing_helper(x):
    gl.store(x, gl.sum(gl.load(x + gl.arange(0, 128, LINE)), 0))


def test_a_call_stays_only_if_it_needs_nothing_of_the_kernel():
    @gluon.jit
    def kernel(x):
        reducing_helper(x)
        gl.warp_specialize([(scalar_helper, (x,)), (scalar_helper, (x,))], [4], [24])

    module = cleaned(kernel, "*i32")
    (region,) = find(module, ops.warp_specialize)
    assert len(module.functions) == 2
    assert find(module, ops.call) == region.regions[0].ops[:1]


def test_recursion_is_an_error():
    text = """
        module attributes {"ttg.num-warps" = 4 : i32, ttg.target = "cuda:90", "ttg.threads-per-warp" = 32 : i32} {
          tt.func public @f() {
            tt.call @f() : () -> ()
            tt.return
          }
        }"""
    module = parse_module(text, "recursive.ttgir", lambda name: BACKEND.target)
    with pytest.raises(gluon.CompilationError, match="recursion"):
        CLEANUP[0][1](module, BACKEND.target)


def layouts_of(module):
    return [op["ptr"].type.layout for op in find(module, ops.store)]


def test_auto_layouts_spread_both_ways_through_control_flow():
    @gluon.jit
    def kernel(x, n):
        rows, cols = gl.arange(0, 16, gl.AutoLayout()), gl.arange(0, 32, gl.AutoLayout())
        offsets = rows[:, None] * 32 + cols[None, :]
        total = gl.zeros([16, 32], gl.int32, gl.AutoLayout())
        for step in range(n):
            if step > 1:
                total += gl.load(x + offsets)
        gl.store(x + rows, gl.sum(total, 1))
        gl.store(x + offsets.permute([1, 0]).reshape([512]), 0)
        gl.set_auto_layout(total, PLANE)

    module = cleaned(kernel, "*i32", "i32")
    assert find(module, ops.load)[0].result.type.layout == PLANE.value
    assert layouts_of(module)[0] == gl.SliceLayout(1, PLANE.value)
    assert not find(module, ops.set_auto_layout)


def test_auto_layouts_go_back_through_join_and_split():
    @gluon.jit
    def kernel(x):
        i = gl.arange(0, 128, gl.AutoLayout())
        low, high = gl.split(gl.join(i, -i) * 2)
        gl.store(x + gl.set_auto_layout(low, LINE), gl.set_auto_layout(high, LINE))

    assert find(cleaned(kernel, "*i32"), ops.make_range)[0].result.type.linear == LINE.value.linear([128])


@gluon.jit
def two_layouts(x, SECOND: gl.constexpr):
    i = gl.load(x + gl.arange(0, 512, gl.AutoLayout()))
    gl.store(x + gl.set_auto_layout(i, WIDE), 0)
    gl.store(x + gl.set_auto_layout(i, SECOND), 1)


def test_two_spellings_of_one_layout_agree():
    other = gl.SliceLayout(0, gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0]))
    assert layouts_of(cleaned(two_layouts, "*i32", other)) == [WIDE.value, other]


def test_conflicting_and_missing_layouts_are_errors_at_their_line():
    @gluon.jit
    def open_kernel(x):
        gl.store(x + gl.arange(0, 128, gl.AutoLayout()), 0)

    with pytest.raises(gluon.CompilationError, match=r"(?s)conflicting layouts.*set_auto_layout\(i, SECOND\)"):
        cleaned(two_layouts, "*i32", LINE.value)
    with pytest.raises(gluon.CompilationError, match=r"(?s)cannot infer a layout.*gl.arange"):
        cleaned(open_kernel, "*i32")


@gluon.jit
def coalesced_copy(x, row_stride, col_stride):
    rows, cols = gl.arange(0, 64, gl.CoalescedLayout()), gl.arange(0, 128, gl.CoalescedLayout())
    gl.store(x + rows[:, None] * row_stride + cols[None, :] * col_stride, 0)


@pytest.mark.parametrize(
    "strides, want",
    [
        (("i32:16", 1), gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])),
        ((1, "i32:16"), gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])),
        (("i32", 1), gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0])),
    ],
)
def test_coalesced_layouts_follow_the_addresses(strides, want):
    assert layouts_of(cleaned(coalesced_copy, "*fp16:16", *strides)) == [want]
