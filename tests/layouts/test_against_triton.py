"""Our layouts against Triton's answers to the same questions."""

import itertools
from math import prod

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from gluon import layouts as L
from gluon import testing
from gluon.core.dtypes import float16, float32, int8
from gluon.core.errors import CompilationError
from gluon.layouts import infer, views
from gluon.layouts.tensor_memory import VARIANTS
from support.layout_checks import DTYPES, TARGETS, seeded
from support.layout_oracle import LayoutOracle

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def triton():
    pytest.importorskip("triton")
    oracle = LayoutOracle()
    yield oracle
    oracle.close()


def layout_from(answer):
    assume(answer is not None)
    return L.parse_layout(answer)


def draw_tensor(data, target="sm_90", max_ctas=4, **limits):
    shape = list(data.draw(testing.shapes(max_elements=1 << 15, **limits)))
    warps = data.draw(st.sampled_from([4, 1, 2, 8, 16]))
    ctas = data.draw(st.sampled_from([1, min(2, max_ctas), max_ctas])) if target == "sm_90" else 1
    return data.draw(testing.distributed_layouts(shape, target, warps, ctas)), shape


@pytest.mark.parametrize("target", TARGETS)
@seeded(200)
@given(data=st.data())
def test_register_layouts(triton, target, data):
    layout, shape = draw_tensor(data, target, max_rank=4)
    if data.draw(st.booleans()):  # not the shape that it was made for
        shape = list(data.draw(testing.shapes(len(shape), len(shape), max_elements=1 << 15)))
    assert L.to_linear_layout(layout, shape) == layout_from(triton.ask(f"linear({layout}, {shape})"))


@pytest.mark.parametrize("instruction", [[4, 64, 64], [64, 4, 64], [16, 16, 4], [32, 32, 64]])
def test_rarer_mfma_layouts(triton, instruction):
    for transposed, tiles, shape in itertools.product([True, False], [[1, 1], [2, 4]], [[512, 512], [16, 8]]):
        mma = L.AMDMFMALayout(3, instruction, transposed, [2, 2], 64 if instruction[2] == 4 else 32, tiles)
        for layout in (mma, L.DotOperandLayout(0, mma, 4), L.DotOperandLayout(1, mma, 8)):
            if answer := triton.ask(f"linear({layout}, {shape})"):
                assert L.to_linear_layout(layout, shape) == L.parse_layout(answer), (layout, shape)
            else:
                assert layout is mma and instruction[1] == 4 and not transposed


@seeded(200)
@given(data=st.data())
def test_shared_layouts(triton, data):
    shape, dtype = list(data.draw(testing.shapes(2, 4, max_elements=1 << 18))), data.draw(DTYPES)
    layout = data.draw(testing.shared_layouts(shape, dtype, num_ctas=data.draw(st.sampled_from([1, 2, 4]))))
    if getattr(layout, "transposed", False):  # there Triton's layout is not the transpose that its permute claims
        assume(layout.swizzle_byte_width and shape[1] <= 256)
    flat = [prod(shape)]
    theirs = layout_from(triton.ask(f"shared({layout}, {shape}, {dtype}).reshape({flat}, **inside).type.layout"))
    ours, _ = views.reshaped(layout, shape, shape, flat)
    assert theirs.linear(flat) == ours.linear(flat) == layout.linear(shape).reshape(flat)
    assert (theirs.alignment, theirs.padding(flat)) == (ours.alignment, ours.padding(flat))


@pytest.mark.parametrize("width, shape", [(128, [8, 128]), (128, [512, 64]), (64, [16, 64])])
def test_fp4_padded(triton, width, shape):
    layout, flat = L.NVMMASharedLayout(width, 8, fp4_padded=True), [prod(shape)]
    theirs = L.parse_layout(triton.ask(f"shared({layout}, {shape}, int8).reshape({flat}, **inside).type.layout"))
    assert theirs.linear(flat) == layout.linear(shape).reshape(flat)


@seeded(200)
@given(data=st.data())
def test_permuted_views(triton, data):
    shape, dtype = list(data.draw(testing.shapes(2, 3))), data.draw(DTYPES)
    layout, order = data.draw(testing.shared_layouts(shape, dtype)), data.draw(st.permutations(range(len(shape))))
    theirs = layout_from(triton.ask(f"shared({layout}, {shape}, {dtype}).permute({order}, **inside).type.layout"))
    assert views.permuted(layout, shape, shape, order)[0] == theirs


@seeded(200)
@given(shape=testing.shapes(1, 4, max_elements=1 << 14), dtype=DTYPES, transposed=st.booleans(), fp4=st.booleans())
def test_default_swizzle(triton, shape, dtype, transposed, fp4):
    call = f"NVMMASharedLayout.get_default_for({list(shape)}, {dtype}, {transposed}, {fp4 and dtype is int8})"
    assert L.NVMMASharedLayout.get_default_for(shape, dtype, transposed, fp4 and dtype is int8) == L.parse_layout(
        triton.ask(call)
    )


@pytest.mark.parametrize("op", ["permute", "reshape", "join", "split", "fp4"])
@seeded(200)
@given(data=st.data())
def test_result_layouts(triton, op, data):
    layout, shape = draw_tensor(data, max_ctas=1 if op == "fp4" else 4)  # Triton unpacks fp4 into another CTA
    if op == "split":
        layout, shape = infer.joined(layout, shape), [*shape, 2]
    x, axis = f"tensor({layout}, {shape})", data.draw(st.integers(0, len(shape) - 1))
    order = data.draw(st.permutations(range(len(shape))))
    other = data.draw(st.sampled_from([[shape[dim] for dim in order], [prod(shape)], [*shape, 1]]))
    question, ours, result = {
        "permute": lambda: (
            f"{x}.permute({order}, **inside)",
            infer.permuted(layout, shape, order),
            [shape[d] for d in order],
        ),
        "reshape": lambda: (f"{x}.reshape({other}, **inside)", infer.reshaped(layout, shape, other), other),
        "join": lambda: (f"gl.join({x}, {x}, **inside)", infer.joined(layout, shape), [*shape, 2]),
        "split": lambda: (f"gl.split({x}, **inside)[0]", infer.split(layout, shape), shape[:-1]),
        "fp4": lambda: (
            f"gl.fp4_to_fp({x}, fp16, {axis}, **inside)",
            infer.fp4_unpacked(layout, shape, axis),
            [extent << (dim == axis) for dim, extent in enumerate(shape)],
        ),
    }[op]()
    theirs = layout_from(triton.ask(f"{question}.type.layout"))
    assert L.equivalent(ours, theirs, result) if op == "fp4" else ours.linear(result) == theirs.linear(result)
    if op in ("permute", "join", "split"):
        assert ours == theirs


@seeded(200)
@given(data=st.data())
def test_bank_conflicts(triton, data):
    shape, dtype = list(data.draw(testing.shapes(2, 2, 8, 1 << 14))), data.draw(DTYPES)
    registers, shared = data.draw(testing.distributed_layouts(shape)), data.draw(testing.shared_layouts(shape, dtype))
    assume(not getattr(shared, "transposed", False) or (shared.swizzle_byte_width and shape[1] <= 256))
    theirs = triton.ask(f"int(bank_conflicts({registers}, {shared}, {shape}, {dtype}))")
    assume(theirs is not None)
    assert L.bank_conflicts(registers, shared, shape, dtype) == int(theirs)


def tmem_cases():
    for (dtype, stride), m, warps in itertools.product(
        [(float32, 1), (float16, 1), (float16, 2), (int8, 1), (int8, 4)], [64, 128], [4, 8, 16, 32]
    ):
        for rows, columns, n in [
            (m, 1, 1),
            (m, 2, 2),
            (m, 4, 4),
            (m, 16, 16),
            (m, 64, 32),
            (2 * m, 64, 64),
            (256, 8, 4),
        ]:
            yield dtype, [rows, columns], L.TensorMemoryLayout((m, n), stride), warps, []
        for two_ctas in (False, True):
            yield dtype, [2 * m, 64], L.TensorMemoryLayout((m, 64), stride, (2, 1), two_ctas), warps, [[1, 0]]
        yield dtype, [2 * m, 64], L.TensorMemoryLayout((m, 32), stride, (2, 2)), warps, [[0, 1], [1, 0]]
    for shape, warps in itertools.product(itertools.product([16, 32, 64, 128, 256], [1, 2, 4, 8, 16]), [4, 8]):
        yield int8, list(shape), L.TensorMemoryScalesLayout(), warps, []


@pytest.mark.parametrize("variant", VARIANTS)
def test_tensor_memory_register_layouts(triton, variant):
    wrong, answered = [], 0
    for dtype, shape, layout, warps, cga in tmem_cases():
        question = f"get_tmem_reg_layout({dtype}, {shape}, {layout}, {warps}, {variant!r}, {cga})"
        if answer := triton.ask(question):
            answered += 1
            try:
                ours = repr(L.get_tmem_reg_layout(dtype, shape, layout, warps, variant, cga))
            except CompilationError as error:
                ours = error.cause
            if ours != answer:
                wrong.append((question, ours, answer))
    assert answered > 100 and not wrong


@pytest.mark.parametrize("kind", ["mfma", "wmma"])
def test_scale_layouts(triton, kind):
    for index, warps, tiles, size, shape in itertools.product(
        [0, 1], [[2, 2], [1, 4]], [[1, 1], [2, 2]], [16, 32], [[256, 16], [64, 4], [16, 2], [32, 1]]
    ):
        if kind == "mfma":
            mma = L.AMDMFMALayout(4, [size, size, 2048 // size], True, warps, 32, tiles)
        else:
            mma = L.AMDWMMALayout(3, True, warps, [16, 16, 2048 // size], tiles)
        operand, name = L.DotOperandLayout(index, mma, 16), f"get_{kind}_scale_layout"
        assert repr(getattr(L, name)(operand, shape)) == triton.ask(f"{name}({operand}, {shape})"), (operand, shape)
