"""What AMD's chips get in a matmul's loop."""

import numpy as np
import pytest

import gluon.language as gl
from support.shipped import jit, normal

pytestmark = pytest.mark.target("gfx942")


@jit
def matmul(a, b, c, k, a_m, a_k, b_k, b_n, SIZE: gl.constexpr):
    at, steps, acc = gl.arange(0, SIZE), gl.arange(0, 64), gl.zeros([SIZE, SIZE], gl.float32)
    left = a + at[:, None] * a_m + steps * a_k
    for start in range(0, k, 64):
        right = gl.load(b + (start + steps)[:, None] * b_k + at * b_n, start + steps[:, None] < k, 0.0)
        acc += gl.dot(gl.load(left, start + steps < k, 0.0), right)
        left += 64 * a_k
    gl.store(c + at[:, None] * SIZE + at, acc)


def multiplied(a, b, k, **options):
    c = np.ones((len(a), len(a)), "float32")
    compiled = matmul[(1,)](a, b, c, k, *(stride // 2 for stride in a.strides + b.strides), len(a), **options)
    np.testing.assert_array_equal(c, a[:, :k].astype("float32") @ b[:k])
    return compiled


def test_masked_loads_take_buffers_whatever_the_sign_of_their_strides():
    a, b = normal(32, 144, dtype="float16").round(), normal(144, 32, dtype="float16").round()
    for left, right in (a, b), (a[::-1], b[::-1]):
        assert "global_load" not in multiplied(left, right, 144).asm["amdgcn"]


@pytest.mark.parametrize("k", [0, 208])
def test_eight_waves_take_turns_with_one_buffer(k):
    a, b = normal(128, 208, dtype="float16").round(), normal(208, 128, dtype="float16").round()
    compiled = multiplied(a, b, k, num_warps=8)
    assert "in turns" in str(compiled.report())
    assert "lagging" not in str(compiled.report())  # no barrier is doubled
