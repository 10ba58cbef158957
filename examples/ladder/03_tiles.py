"""A tile's indices start as vectors. Each has a slice of the tile's layout, so that broadcasting moves no data."""

import numpy as np

import gluon
import gluon.language as gl

# A thread holds 4 elements of a row, a warp 4 rows of 32, and the 4 warps lie one under another.
TILE = gl.BlockedLayout([1, 4], [4, 8], [4, 1], order=[1, 0])


@gluon.jit
def add_bias_kernel(x, bias, rows, columns):
    row = gl.program_id(0) * 16 + gl.arange(0, 16, gl.SliceLayout(1, TILE))  # TILE without its dimension 1
    column = gl.program_id(1) * 32 + gl.arange(0, 32, gl.SliceLayout(0, TILE))
    pointers = x + row[:, None] * columns + column[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    gl.store(pointers, gl.load(pointers, inside) + gl.load(bias + column, column < columns)[None, :], inside)


def main():
    x, bias = np.arange(20 * 50, dtype="float32").reshape(20, 50), np.arange(50, dtype="float32")
    expected = x + bias
    add_bias_kernel[(gluon.cdiv(20, 16), gluon.cdiv(50, 32))](x, bias, 20, 50)
    np.testing.assert_array_equal(x, expected)
    TILE.show([16, 32])


if __name__ == "__main__":
    main()
