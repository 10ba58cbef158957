"""A kernel without layouts may come back to what it has written, with no barrier."""

import numpy as np
import pytest

import gluon
import gluon.language as gl


@gluon.jit
def square(SIZE: gl.constexpr):
    return gl.arange(0, SIZE)[:, None] * SIZE + gl.arange(0, SIZE)[None, :]


@gluon.jit(choose_layouts=True)
def accumulated(a, c, n, SIZE: gl.constexpr):
    gl.store(c + square(SIZE), 0.0)
    for _ in range(n):
        x = gl.load(a + square(SIZE))
        gl.store(c + square(SIZE), gl.load(c + square(SIZE)) + gl.dot(x, x))


@gluon.jit(choose_layouts=True)
def multiplied_again(a, c, n, SIZE: gl.constexpr):
    x = gl.load(a + square(SIZE))
    gl.store(c + square(SIZE), gl.dot(x, x))
    gl.store(c + square(SIZE), gl.dot(gl.load(c + square(SIZE)).to(gl.float16), x))


@gluon.jit(choose_layouts=True)
def in_two_passes(a, c, n, SIZE: gl.constexpr):
    at = gl.arange(0, 1024)
    for start in range(0, SIZE * SIZE, 1024):
        gl.store(c + start + at, gl.load(a + start + at) * n)
    for start in range(0, SIZE * SIZE, 1024):
        gl.store(c + start + at, gl.load(c + start + at) + 1)


CASES = {
    "accumulated": (accumulated, lambda a: 3 * a @ a),
    "multiplied again": (multiplied_again, lambda a: a @ a @ a),
    "two passes": (in_two_passes, lambda a: 3 * a + 1),
}


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("case", CASES)
def test_a_thread_reads_back_what_it_wrote(case, size):
    kernel, wanted = CASES[case]
    a, c = np.random.default_rng(0).integers(-2, 3, (size, size)), np.full((size, size), 9, "float32")
    kernel[(1,)](a.astype("float16"), c, 3, size)
    np.testing.assert_array_equal(c, wanted(a))
