"""Packed inline assembly gets the elements that lay side by side, whatever layout its users want."""

import numpy as np
import pytest

import gluon
import gluon.language as gl


@gluon.jit(choose_layouts=True)
def reversed_product(x, w, out, BY_COLUMNS: gl.constexpr, TURNED: gl.constexpr):
    at = gl.arange(0, 64)
    square = at[:, None] * 64 + at[None, :]
    codes = gl.load(w + (at[:, None] + at[None, :] * 64 if BY_COLUMNS else square))
    codes = gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, 0, 0x0123;", "=r,r", [codes.T if TURNED else codes], gl.int8, is_pure=True, pack=4
    )
    gl.store(out + square, gl.dot(codes.to(gl.float16), gl.load(x + square)) + codes)


@pytest.mark.target("sm_80")
@pytest.mark.parametrize("by_columns, turned", [(False, False), (True, False), (True, True), (False, True)])
def test_a_pack_is_four_neighbours_in_memory(by_columns, turned):
    rng = np.random.default_rng(0)
    x, w = rng.integers(-3, 4, (64, 64)).astype("float16"), rng.integers(-8, 8, (64, 64), "int8")
    reversed_product[(1,)](x, w, out := np.zeros((64, 64), "float32"), by_columns, turned)
    codes = w.reshape(-1, 4)[:, ::-1].reshape(64, 64).astype("float32")
    codes = codes.T if by_columns != turned else codes
    np.testing.assert_array_equal(out, codes @ x + codes)
